import { PolicyFlag, type Rule } from "../api/generated";

/** The part of a rule that applies to the nodes that it selects. */
export type RuleEffect = Pick<Rule, "keep" | "pause">;

/** How many of a set of watchable nodes have a flag. */
export type Coverage = "none" | "some" | "all" | "unwatchable";

/** Return how many of the watchable `nodes` have `flag` in `policyFlags`. */
export function getCoverage(policyFlags: Uint8Array, nodes: readonly number[], flag: number): Coverage {
  let watchableCount = 0;
  let flaggedCount = 0;
  for (const node of nodes) {
    if (policyFlags[node] & PolicyFlag.watchable) watchableCount++;
    if (policyFlags[node] & flag) flaggedCount++;
  }
  if (!watchableCount) return "unwatchable";
  return flaggedCount === 0 ? "none" : flaggedCount < watchableCount ? "some" : "all";
}

/**
 * Return `policyFlags` with `effect` applied to `nodes`, as an optimistic update until the broker responds.
 */
export function predictPolicyFlags(
  policyFlags: Uint8Array,
  nodes: readonly number[],
  effect: RuleEffect,
): Uint8Array {
  const flagsToSet =
    (effect.pause ? PolicyFlag.breakpoint | PolicyFlag.watched : 0) |
    (effect.keep === "values" ? PolicyFlag.watched : 0);
  const flagsToClear =
    (effect.pause === false ? PolicyFlag.breakpoint : 0) |
    (effect.keep === "nothing" ? PolicyFlag.watched : 0);
  const predictedFlags = policyFlags.slice();
  for (const node of nodes)
    if (predictedFlags[node] & PolicyFlag.watchable)
      predictedFlags[node] = (predictedFlags[node] | flagsToSet) & ~flagsToClear;
  return predictedFlags;
}
