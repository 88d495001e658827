/** Watches and breakpoints. A live broker stores them for all viewers; in replay, each tab stores its own. */

import { create } from "zustand";
import { createJSONStorage, persist } from "zustand/middleware";
import type { Rule } from "../api/generated";
import { fetchView, getErrorMessage, sendCommand } from "../api/http";
import { createLatestOnlyQueue } from "../lib/latestOnly";
import { predictPolicyFlags, type RuleEffect } from "../lib/policyFlags";
import { buildSelectors } from "../lib/selectors";
import { showToast } from "../ui/Toasts";
import { useLive } from "./live";
import { useRecordingState } from "./recording";

const useReplayRules = create(
  persist(() => ({ rules: [] as Rule[] }), {
    name: "breakpoints",
    storage: createJSONStorage(() => sessionStorage),
  }),
);

/** The `PolicyFlag` bits of each node of the displayed graph. */
export const usePolicyFlags = create<{ policyFlags: Uint8Array }>(() => ({ policyFlags: new Uint8Array() }));

/** Return the rules of the live broker, or those of this tab in replay. */
export function getActiveRules(): Rule[] {
  const { broker } = useLive.getState();
  return broker?.live ? broker.policy.rules : useReplayRules.getState().rules;
}

const submitJob = createLatestOnlyQueue();
let pendingRequestCount = 0;

function loadPolicyFlags(): void {
  submitJob(async () => {
    const { displayed } = useRecordingState.getState();
    if (!displayed) return;
    // A live broker applies its own policy, which may be newer than the last one that this page received.
    const rules = useLive.getState().broker?.live ? null : getActiveRules();
    const policyFlags = await fetchView("policy_flags", {
      recording: displayed.frame.recording.id,
      rules,
    }).catch(() => null);
    if (policyFlags && !pendingRequestCount) usePolicyFlags.setState({ policyFlags });
  });
}

/** Reload the policy flags whenever the policy, the connection or the displayed graph changes. */
export function subscribeToPolicy(): void {
  let lastRules = "";
  useLive.subscribe((live, previous) => {
    const rules = JSON.stringify(live.broker?.policy);
    if (rules !== lastRules || live.epoch !== previous.epoch) loadPolicyFlags();
    lastRules = rules;
  });
  useRecordingState.subscribe(({ displayed }, previous) => {
    if (displayed?.graph === previous.displayed?.graph) return;
    if (displayed?.frame.recording.id !== previous.displayed?.frame.recording.id)
      usePolicyFlags.setState({ policyFlags: new Uint8Array() });
    loadPolicyFlags();
  });
}

/** Append `rules` to the policy, and show a toast if the broker refuses them. */
export async function addRules(rules: Rule[]): Promise<void> {
  pendingRequestCount++;
  try {
    if (useLive.getState().broker?.live) await sendCommand({ type: "add_rules", rules });
    else useReplayRules.setState({ rules: [...getActiveRules(), ...rules] });
  } catch (error) {
    showToast(getErrorMessage(error));
  }
  pendingRequestCount--;
  loadPolicyFlags();
}

function applyEffect(nodes: readonly number[], effect: RuleEffect): void {
  const graph = useRecordingState.getState().displayed?.graph;
  if (!graph || !nodes.length) return;
  usePolicyFlags.setState(({ policyFlags }) => ({
    policyFlags: predictPolicyFlags(policyFlags, nodes, effect),
  }));
  void addRules(buildSelectors(graph.names, nodes).map((select) => ({ select, ...effect })));
}

/** Set or remove a breakpoint on `nodes`, according to `enabled`. */
export function setBreakpoint(nodes: readonly number[], enabled: boolean): void {
  applyEffect(nodes, { pause: enabled });
}

/**
 * Start or stop recording the values of `nodes`, according to `enabled`. Stopping also removes their
 * breakpoints.
 */
export function setWatch(nodes: readonly number[], enabled: boolean): void {
  applyEffect(nodes, enabled ? { keep: "values" } : { keep: "nothing", pause: false });
}

/** Record the values or the health of all nodes, according to `keep`. */
export function watchAllNodes(keep: "values" | "health"): void {
  void addRules([{ select: { by: "pattern", texts: [""] }, keep }]);
}
