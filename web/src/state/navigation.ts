/** Moves the time cursor through the displayed recording. */
import { create } from "zustand";
import type { Rule } from "../api/generated";
import { fetchView, getErrorMessage } from "../api/http";
import { showToast } from "../ui/Toasts";
import { useLive } from "./live";
import { getActiveRules } from "./policy";
import { useRecordingState } from "./recording";
import { setView, useView } from "./view";

/** Unpin the cursor, so that it follows the latest entry. */
export function followLatest(): void {
  setView({ run: "", row: "" });
}

/** Move the cursor to the end of `run`, clamped to the recorded runs. */
export function goToRun(run: number): void {
  const runCount = useRecordingState.getState().displayed?.frame.recording.runs ?? 0;
  if (runCount) setView({ run: String(Math.min(Math.max(run, 0), runCount - 1)), row: "" });
}

/** Move the cursor to the entry at `row`. */
export function goToRow(row: number): void {
  setView({ run: "", row: String(row) });
}

/** Move the cursor by `offset` runs. */
export function moveByRuns(offset: number): void {
  const { run } = useView.getState();
  goToRun((run ? Number(run) : (useRecordingState.getState().displayed?.frame.run ?? 0)) + offset);
}

/**
 * Return the cursor's position among the entries. At the end of a run, it is 0.5 past that run's last row.
 */
function getCursorPosition(): number | null {
  const frame = useRecordingState.getState().displayed?.frame;
  const { row } = useView.getState();
  if (!frame) return null;
  return row ? Number(row) : frame.row + (frame.current < 0 ? 0.5 : 0);
}

/** Move the cursor to the next or previous entry, according to `direction`. */
export function moveToAdjacentEntry(direction: 1 | -1): void {
  const position = getCursorPosition();
  const rowCount = useRecordingState.getState().displayed?.frame.recording.rows ?? 0;
  if (position === null) return;
  const row = direction > 0 ? Math.floor(position) + 1 : Math.ceil(position) - 1;
  if (row >= 0 && row < rowCount) goToRow(row);
  else showToast(`There is no ${direction > 0 ? "later" : "earlier"} entry in the recording.`);
}

/**
 * The condition that `seekToStop` searches for. If it is empty, the policy's breakpoints and conditions
 * apply.
 */
export const useSeekCondition = create(() => ({ condition: "" }));

/**
 * Move the cursor to the nearest entry in `direction` that matches `rules` or `conditions`. `description`
 * completes the message that is shown if there is none.
 */
export async function seekToEntry(
  direction: 1 | -1,
  rules: Rule[],
  conditions: string[],
  description: string,
): Promise<void> {
  const position = getCursorPosition();
  if (position === null) return;
  const range =
    direction > 0 ? { start: Math.floor(position) + 1 } : { stop: Math.max(Math.ceil(position), 0) };
  const { recording } = useView.getState();
  try {
    const row = await fetchView("seek", { recording, rules, conditions, ...range, last: direction < 0 });
    if (row === null) showToast(`No ${direction > 0 ? "later" : "earlier"} entry ${description}.`);
    else goToRow(row);
  } catch (error) {
    showToast(getErrorMessage(error));
  }
}

/** Move the cursor in `direction` to the seek condition, or else to where a live client would pause. */
export function seekToStop(direction: 1 | -1): void {
  const condition = useSeekCondition.getState().condition.trim();
  const policyConditions = useLive.getState().broker?.policy.conditions ?? [];
  if (condition) void seekToEntry(direction, [], [condition], `matches ${condition}`);
  else
    void seekToEntry(
      direction,
      getActiveRules(),
      policyConditions,
      "has a breakpoint or matches a condition",
    );
}
