import { useEffect } from "react";
import type { ClientState, StopInfo } from "../api/generated";
import { useClient, useLive } from "../state/live";
import { followLatest } from "../state/navigation";
import { useRecordingState } from "../state/recording";
import { revealTensor, useView } from "../state/view";
import { Link, TruncatedName } from "../ui/controls";
import { CaveatTag } from "./StopCaveat";

const STATUS_LABELS: Record<string, string> = {
  live: "Still being recorded",
  finished: "Finished",
  failed: "Failed: the program raised an exception",
  gone: "Gone: the client disconnected unexpectedly",
  interrupted: "Interrupted: the broker stopped first",
};

function formatStopCause({ reason, condition }: StopInfo): string {
  if (reason === "condition") return `condition ${condition}`;
  return {
    start: "start",
    step: "step",
    breakpoint: "breakpoint",
    runs: "run reached",
    pause: "requested",
    disk: "disk nearly full",
  }[reason];
}

function formatStatus(client: ClientState | undefined, storedStatus: string | undefined): string {
  if (client?.stop) {
    const { run, tensor, condition } = client.stop;
    return `Paused ${tensor ? "in" : condition ? "after" : "before"} run ${run} (${formatStopCause(client.stop)})`;
  }
  if (client?.status === "running") {
    const verb = client.pausing ? "Pausing" : client.detached ? "Detached" : "Running";
    return client.run === null ? verb : `${verb}, run ${client.run}`;
  }
  return STATUS_LABELS[client?.status ?? storedStatus ?? ""] ?? "";
}

/** Show the status of the displayed client or recording, and reflect a pause in the document title. */
export function ClientStatus() {
  const client = useClient((displayedClient) => displayedClient);
  const recording = useView((view) => view.recording);
  const storedStatus = useRecordingState(({ displayed }) =>
    displayed?.frame.recording.id === recording ? displayed.frame.recording.status : undefined,
  );
  const isReplay = useLive(({ broker }) => broker?.live === false);
  const text = formatStatus(client, storedStatus);
  const tensor = client?.stop?.tensor;
  const paused = !!client?.stop;
  useEffect(() => {
    document.title = paused ? "Paused · tfdbg-broker" : "tfdbg-broker";
  }, [paused]);
  return (
    <div className="status grow" role="status" aria-label="Status">
      {isReplay && <span className="tag">Replay</span>}
      {text && <i className={`status-indicator ${client?.status ?? storedStatus}`} />}
      <span className="status-text">{text}</span>
      {tensor && (
        <Link
          className="truncate"
          onClick={() => {
            followLatest();
            revealTensor(tensor);
          }}
        >
          <TruncatedName text={tensor} />
        </Link>
      )}
      <CaveatTag />
      {client?.pending && (
        <span
          className="tag warning"
          title="A stock client applies changes to watches and breakpoints only between runs"
        >
          Pending until next run
        </span>
      )}
    </div>
  );
}
