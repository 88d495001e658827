/** Keeps the displayed recording synchronized with the cursor and with the broker. */

import { createContext, useContext } from "react";
import { create } from "zustand";
import type { FrameResponse } from "../api/generated";
import { fetchView, getErrorMessage, takeBusyTime } from "../api/http";
import { Graph } from "../lib/graph";
import { createLatestOnlyQueue } from "../lib/latestOnly";
import { WatchList } from "../lib/snapshot";
import { getDisplayedClient, useLive } from "./live";
import { revealTensor, useView } from "./view";

/** The state of the displayed recording at the cursor. */
export interface DisplayedRecording {
  frame: FrameResponse;
  watches: WatchList;
  graph: Graph;
}

/** The most recently loaded recording, and the error of the last request. */
export const useRecordingState = create<{ displayed: DisplayedRecording | null; error: string }>(() => ({
  displayed: null,
  error: "",
}));

export const DisplayedRecordingContext = createContext<DisplayedRecording | null>(null);

/** Return the displayed recording. The caller must be inside a `DisplayedRecordingContext`. */
export function useDisplayedRecording(): DisplayedRecording {
  return useContext(DisplayedRecordingContext) as DisplayedRecording;
}

const MIN_IDLE_MS = 250;
const MAX_IDLE_MS = 5000;
// While a model runs, the page stays idle for this multiple of the time that its requests took.
const IDLE_TO_BUSY_RATIO = 6;
// Commit notifications may be dropped, and a replay of a running broker's store receives none.
const POLL_INTERVAL_MS = 2000;

const submitJob = createLatestOnlyQueue();
let idleUntil = 0;
let timer: number | undefined;
let timerDeadline = Number.POSITIVE_INFINITY;

function buildFrameQuery() {
  const { recording, run, row } = useView.getState();
  if (row) return { recording, row: Number(row) };
  if (run) return { recording, run: Number(run) };
  return { recording, row: getDisplayedClient()?.stop?.row };
}

async function loadFrame(): Promise<void> {
  const query = buildFrameQuery();
  const { recording } = query;
  if (!recording) return useRecordingState.setState({ displayed: null, error: "" });
  const lastLoaded = useRecordingState.getState().displayed;
  const previous = lastLoaded?.frame.recording.id === recording ? lastLoaded : null;
  try {
    const fetchGraph = async () => new Graph(await fetchView("graph", { recording }));
    const [frame, candidateGraph] = await Promise.all([
      fetchView("frame", { ...query, watch_offset: previous?.watches.list.length }),
      previous?.graph ?? fetchGraph(),
    ]);
    const watches = (previous?.watches ?? new WatchList([])).withAppended(frame.new_watches);
    const graph =
      candidateGraph.columns.version === frame.graph_version ? candidateGraph : await fetchGraph();
    if (useView.getState().recording !== recording) return;
    useRecordingState.setState({ displayed: { frame, watches, graph }, error: "" });
    const hasCursorMoved = previous
      ? previous.frame.row !== frame.row || previous.frame.current < 0
      : !useView.getState().node;
    if (frame.current >= 0 && hasCursorMoved) revealTensor(watches.list[frame.current].tensor);
    if (frame.recording.status === "live") scheduleRefresh(POLL_INTERVAL_MS);
  } catch (error) {
    useRecordingState.setState({ displayed: previous, error: getErrorMessage(error) });
    scheduleRefresh(POLL_INTERVAL_MS);
  }
  idleUntil =
    performance.now() + Math.min(Math.max(MIN_IDLE_MS, IDLE_TO_BUSY_RATIO * takeBusyTime()), MAX_IDLE_MS);
}

function refreshFrame(): void {
  clearTimeout(timer);
  timerDeadline = Number.POSITIVE_INFINITY;
  submitJob(loadFrame);
}

function scheduleRefresh(delayMs: number): void {
  if (document.hidden || performance.now() + delayMs >= timerDeadline) return;
  clearTimeout(timer);
  timerDeadline = performance.now() + delayMs;
  timer = setTimeout(refreshFrame, delayMs);
}

/** Schedule a refresh if `recording`, which has new data, is the displayed one. */
export function onCommitted(recording: string): void {
  if (recording === useView.getState().recording)
    scheduleRefresh(Math.max(idleUntil - performance.now(), 50));
}

/**
 * Refresh immediately when the cursor moves or the client stops. Only updates from a running model are
 * throttled.
 */
export function subscribeToCursor(): void {
  let lastCursorKey = "";
  let lastStatus = "";
  const refreshIfChanged = () => {
    const { recording, run, row } = useView.getState();
    const client = getDisplayedClient();
    const cursorKey = [recording, run, row, useLive.getState().epoch].join();
    const status = [client?.status, client?.stop?.id].join();
    // Between two steps the client runs briefly, and that state is not worth rendering.
    if (cursorKey !== lastCursorKey || (status !== lastStatus && client?.status !== "running"))
      refreshFrame();
    else if (status !== lastStatus) scheduleRefresh(MIN_IDLE_MS);
    lastCursorKey = cursorKey;
    lastStatus = status;
  };
  useView.subscribe(refreshIfChanged);
  useLive.subscribe(refreshIfChanged);
  document.addEventListener("visibilitychange", () => document.hidden || refreshFrame());
  refreshIfChanged();
}
