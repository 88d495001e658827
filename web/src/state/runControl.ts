/** Run control of the displayed client. */
import type { Command, ResumeCommand } from "../api/generated";
import { getErrorMessage, sendCommand } from "../api/http";
import { showToast } from "../ui/Toasts";
import { getDisplayedClient, isActive } from "./live";
import { followLatest, seekToEntry } from "./navigation";
import { useView } from "./view";

/** Where a resumed client pauses next. */
export type ResumeOptions = Omit<ResumeCommand, "type" | "stop">;

/** Send `command` to the broker, and show a toast if it fails. */
export function dispatchCommand(command: Command): void {
  sendCommand(command).catch((error) => showToast(getErrorMessage(error)));
}

// Ignores the second click of a double click, which refers to a stop that was already resumed.
let resumedStopId = "";

/** Send the command that `buildCommand` returns for the current stop, at most once for each stop. */
async function resumeFromStop(buildCommand: (stop: string) => Command): Promise<void> {
  const stop = getDisplayedClient()?.stop?.id;
  if (!stop || stop === resumedStopId) return;
  resumedStopId = stop;
  try {
    await sendCommand(buildCommand(stop));
  } catch (error) {
    resumedStopId = "";
    throw error;
  }
  followLatest();
}

/** Run the paused client to its next tensor. */
export function stepClient(): void {
  resumeFromStop((stop) => ({ type: "step", stop })).catch((error) => showToast(getErrorMessage(error)));
}

/** Resume the paused client until `target`. The promise rejects if the broker refuses. */
export function resumeUntilCondition(target: ResumeOptions): Promise<void> {
  return resumeFromStop((stop) => ({ type: "resume", stop, ...target }));
}

/** Resume the paused client until `target`, and show a toast if the broker refuses. */
export function resumeClient(target: ResumeOptions = {}): void {
  resumeUntilCondition(target).catch((error) => showToast(getErrorMessage(error)));
}

/** Pause or detach the displayed client, according to `type`. */
export function interruptClient(type: "pause" | "detach"): void {
  const client = getDisplayedClient();
  if (!isActive(client)) return;
  dispatchCommand({ type, recording: client.recording });
  if (type === "pause") followLatest();
}

/**
 * Resume a paused client until one of the nodes `names` runs. Otherwise move the cursor to their next
 * recorded entry.
 */
export function continueToNodes(names: string[]): void {
  const select = { by: "tensor" as const, texts: names };
  const { run, row } = useView.getState();
  if (getDisplayedClient()?.stop && !run && !row) resumeClient({ to: select });
  else void seekToEntry(1, [{ select, pause: true }], [], "of the selected nodes is in the recording");
}
