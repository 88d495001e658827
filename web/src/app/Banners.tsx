/** Banners about the state of the broker and of the displayed recording. */

import { useState } from "react";
import { useShallow } from "zustand/react/shallow";
import { formatCount, formatInteger } from "../lib/format";
import { useLive } from "../state/live";
import { useDisplayedRecording, useRecordingState } from "../state/recording";
import { dispatchCommand } from "../state/runControl";
import { openRecording, useView } from "../state/view";
import { Banner } from "../ui/Banner";
import { Button, Link } from "../ui/controls";

function OtherPausedClients() {
  const recording = useView((view) => view.recording);
  const pausedClients = useLive(
    useShallow(
      ({ broker }) => broker?.clients.filter((client) => client.stop && client.recording !== recording) ?? [],
    ),
  );
  if (!pausedClients.length) return null;
  return (
    <Banner
      severity="info"
      actions={<Button label="Show it" onClick={() => openRecording(pausedClients[0].recording)} />}
    >
      {pausedClients.length > 1
        ? `${formatCount(pausedClients.length, "other client")} are paused, first`
        : "Another client is paused:"}{" "}
      {pausedClients[0].label}
    </Banner>
  );
}

/** Show connection failures, disk and policy warnings, and other paused clients. */
export function BrokerBanners() {
  const { connection, broker } = useLive();
  const setHealthOnly = (enabled: boolean) => dispatchCommand({ type: "health_only", on: enabled });
  if (connection === "refused") {
    return (
      <Banner severity="error">The broker restarted with a new token. Open the URL that it printed.</Banner>
    );
  }
  if (connection === "blocked") {
    return (
      <Banner severity="error">
        The broker responds, but its WebSocket does not open. A proxy must forward the Upgrade, Connection and
        Host headers. Retrying…
      </Banner>
    );
  }
  if (connection === "lost") {
    return (
      <Banner severity="error">
        The connection to the broker is lost, so this page may be out of date. Reconnecting…
      </Banner>
    );
  }
  if (!broker) return null;
  return (
    <>
      {broker.down.length > 0 && (
        <Banner severity="error">
          Waiting for a service that is not responding: {broker.down.join(", ")}.
        </Banner>
      )}
      {broker.disk && (
        <Banner
          severity="error"
          actions={
            broker.policy.health_only || (
              <Button label="Keep health only" onClick={() => setHealthOnly(true)} />
            )
          }
        >
          {broker.disk}
        </Banner>
      )}
      {broker.policy.health_only && (
        <Banner
          severity="info"
          actions={<Button label="Keep values again" onClick={() => setHealthOnly(false)} />}
        >
          Only health is being recorded, without values.
        </Banner>
      )}
      {broker.warnings.map((warning) => (
        <Banner key={warning} severity="warning" closable>
          {warning}
        </Banner>
      ))}
      <OtherPausedClients />
    </>
  );
}

const INITIAL_NOTICE_COUNT = 1;
/** The text of this notice states its count. */
const SELF_COUNTING_NOTICE = "runs-missed";

/** Show the load error and the notices of the displayed recording. */
export function RecordingBanners() {
  const { notices } = useDisplayedRecording().frame;
  const connected = useLive(({ connection }) => connection === "open");
  const error = useRecordingState((state) => state.error);
  const [showAll, setShowAll] = useState(false);
  const visibleNotices = showAll ? notices : notices.slice(0, INITIAL_NOTICE_COUNT);
  return (
    <>
      {error && connected && <Banner severity="error">{error}</Banner>}
      {notices.length > 0 && (
        <Banner key={notices.length} severity="info" closable>
          {visibleNotices.map(({ code, text, count }) => (
            <p key={code}>
              {text}{" "}
              {count > 1 && code !== SELF_COUNTING_NOTICE && (
                <span className="muted">({formatInteger(count)} times) </span>
              )}
              {visibleNotices.length < notices.length && (
                <Link onClick={() => setShowAll(true)}>
                  {formatCount(notices.length - visibleNotices.length, "more notice")}
                </Link>
              )}
            </p>
          ))}
        </Banner>
      )}
    </>
  );
}
