import { WatchAllButtons } from "../nodes/PolicyToggles";
import { isActive, useClient, useLive } from "../state/live";
import { useRecordingState } from "../state/recording";
import { useRecordings } from "../state/recordings";
import { openRecording, useView } from "../state/view";
import { EmptyState, ErrorMessage, Link, Snippet } from "../ui/controls";

function buildSnippets(address: string): [title: string, code: string][] {
  const quotedAddress = JSON.stringify(address);
  return [
    [
      "Keras 3",
      `from tfdbg_broker.probe.keras import DebugCallback\n\nmodel.fit(x, y, callbacks=[DebugCallback(${quotedAddress})])`,
    ],
    [
      "PyTorch",
      `from tfdbg_broker.probe.torch import attach\n\nwith attach(${quotedAddress}, model=model):\n    train()`,
    ],
    [
      "TensorFlow, eager or tf.function",
      `from tfdbg_broker.probe.tensorflow import attach\n\nwith attach(${quotedAddress}):\n    train()`,
    ],
    [
      "tf.Session, with nothing to install",
      `from tensorflow.python.debug.wrappers import grpc_wrapper\n\nsess = grpc_wrapper.TensorBoardDebugWrapperSession(\n    sess, ${quotedAddress})`,
    ],
    [
      "tf.Session, faster and safer",
      `from tfdbg_broker.probe.tensorflow import DebugSession\n\nsess = DebugSession(sess, ${quotedAddress})`,
    ],
    [
      "Estimator or MonitoredSession",
      `from tensorflow.python.debug.wrappers.hooks import TensorBoardDebugHook\n\nhooks = [TensorBoardDebugHook(${quotedAddress})]`,
    ],
  ];
}

function ConnectionInstructions({
  addresses,
  lastRecordingId,
}: {
  addresses: string[];
  lastRecordingId?: string;
}) {
  return (
    <main className="waiting">
      <h2>
        <i className="status-indicator running" /> No client has connected yet
      </h2>
      <p className="muted">
        {addresses.length ? (
          <>
            The broker is listening on <code>{addresses.join(", ")}</code>. Add one of these to your program
            and start it.
          </>
        ) : (
          "The broker is still opening its debugger port."
        )}{" "}
        {lastRecordingId && (
          <Link onClick={() => openRecording(lastRecordingId)}>Open the last recording</Link>
        )}
      </p>
      <div className="snippets">
        {addresses.length > 0 &&
          buildSnippets(addresses[0]).map(([title, code]) => (
            <section key={title}>
              <h3>{title}</h3>
              <Snippet code={code} label={`the code for ${title}`} />
            </section>
          ))}
      </div>
    </main>
  );
}

/** Explain why there is no run to display yet, and what the user can do next. */
export function WaitingScreen() {
  const broker = useLive((live) => live.broker);
  const recording = useView((view) => view.recording);
  const client = useClient((displayedClient) => displayedClient);
  const recordingList = useRecordings();
  const error = useRecordingState((state) => state.error) || recordingList.error;
  if (!broker) return <EmptyState>Connecting to the broker…</EmptyState>;
  if (isActive(client)) {
    const nextStep = client.stop
      ? "It is paused before its first run. Its graph is built from what runs, so press Step or Continue."
      : "Waiting for its first run.";
    return (
      <EmptyState>
        <h2>{client.label} is connected</h2>
        {nextStep}
        {client.stop && !client.watched && <WatchAllButtons />}
      </EmptyState>
    );
  }
  if (error) {
    return (
      <EmptyState>
        <ErrorMessage>{error}</ErrorMessage>
        {recording && <Link onClick={() => location.assign(location.pathname)}>Go to the start page</Link>}
      </EmptyState>
    );
  }
  if (recording || !recordingList.recordings) return <EmptyState>Loading the recording…</EmptyState>;
  if (broker.live)
    return (
      <ConnectionInstructions
        addresses={broker.addresses}
        lastRecordingId={recordingList.recordings.at(-1)?.id}
      />
    );
  return (
    <EmptyState>
      This store has no recordings. Create one with tfdbg-broker up, or tfdbg-broker import.
    </EmptyState>
  );
}
