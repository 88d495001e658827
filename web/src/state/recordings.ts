/** Lists the recordings of the store, and selects one by default. */

import { create } from "zustand";
import type { RecordingInfo } from "../api/generated";
import { fetchView, getErrorMessage } from "../api/http";
import { formatTimestamp } from "../lib/format";
import { createLatestOnlyQueue } from "../lib/latestOnly";
import { getDisplayedClient, isActive, useLive } from "./live";
import { useRecordingState } from "./recording";
import { openRecording, useView } from "./view";

/** The recordings of the store, which are null until the first response. */
export const useRecordings = create<{ recordings: RecordingInfo[] | null; error: string }>(() => ({
  recordings: null,
  error: "",
}));

const POLL_INTERVAL_MS = 5000;
const submitJob = createLatestOnlyQueue();

/** Reload the list of recordings. In replay, select the last one if none is selected. */
export function loadRecordings(): void {
  submitJob(async () => {
    try {
      const recordings = await fetchView("recordings", {});
      useRecordings.setState({ recordings, error: "" });
      const isReplay = useLive.getState().broker?.live === false;
      const lastRecording = recordings.at(-1);
      if (isReplay && lastRecording && !useView.getState().recording)
        useView.setState({ recording: lastRecording.id });
    } catch (error) {
      useRecordings.setState({ error: getErrorMessage(error) });
    }
  });
}

/** Keep the list of recordings current, and select a client's recording when it connects. */
export function subscribeToClients(): void {
  let knownRecordings: Set<string> | null = null;
  let lastKey = "";
  // A client is announced before its recording is stored, and `import` adds recordings without a
  // notification.
  useRecordingState.subscribe(({ displayed }, previous) => {
    if (displayed && displayed.frame.recording.id !== previous.displayed?.frame.recording.id)
      loadRecordings();
  });
  setInterval(() => document.hidden || loadRecordings(), POLL_INTERVAL_MS);
  useLive.subscribe(({ broker, epoch }) => {
    if (!broker) return;
    const key = JSON.stringify([epoch, broker.clients.map((client) => [client.recording, isActive(client)])]);
    if (key === lastKey) return;
    lastKey = key;
    loadRecordings();

    const { clients } = broker;
    const { recording, run, row, compare } = useView.getState();
    const newClient =
      knownRecordings && clients.findLast((client) => !knownRecordings?.has(client.recording));
    knownRecordings = new Set(clients.map((client) => client.recording));
    if (!recording) {
      const defaultClient =
        clients.find((client) => client.stop) ?? clients.findLast(isActive) ?? clients.at(-1);
      if (defaultClient) useView.setState({ recording: defaultClient.recording });
    } else if (newClient && !isActive(getDisplayedClient()) && !run && !row && !compare) {
      // The program was restarted, and the user is not inspecting or comparing the previous recording.
      openRecording(newClient.recording);
    }
  });
}

/** Return `label` with `rank`, unless it states that already. */
function formatLabel(label: string, rank: number | null): string {
  return rank === null || label.includes(`rank ${rank}`) ? label : `${label} (rank ${rank})`;
}

/** Return the recordings as options of a `Select`, newest first. */
export function useRecordingOptions(): [id: string, text: string][] {
  const recordings = useRecordings((state) => state.recordings) ?? [];
  const clients = useLive(({ broker }) => broker?.clients);
  const statuses = new Map(clients?.map((client) => [client.recording, client.status]));
  return recordings
    .toReversed()
    .map(({ id, label, rank, started, status }) => [
      id,
      `${formatLabel(label, rank)} · ${formatTimestamp(started)} · ${statuses.get(id) ?? status}`,
    ]);
}
