/** Reads, formats and aggregates the health records of tensors. */

import { type Health, HealthFlag } from "../api/generated";
import { formatInteger } from "./format";

export const ELEMENT_KINDS = [
  { key: "nan", label: "NaN", nonFinite: true },
  { key: "neg-inf", label: "-inf", nonFinite: true },
  { key: "negative", label: "negative", nonFinite: false },
  { key: "zero", label: "zero", nonFinite: false },
  { key: "positive", label: "positive", nonFinite: false },
  { key: "pos-inf", label: "+inf", nonFinite: true },
] as const;

export const STATISTICS = ["min", "max", "mean", "std"] as const;
export const HEALTH_FIELD_COUNT = ELEMENT_KINDS.length + STATISTICS.length;

export const NON_FINITE_FLAGS = HealthFlag.nan | HealthFlag.negInf | HealthFlag.posInf;

/** Sentinel for the NaN count: a non-finite value exists, but its kind and count were not observed. */
const UNCOUNTED = -2;
const NAN_INDEX = 0;
const MIN_INDEX = ELEMENT_KINDS.length + STATISTICS.indexOf("min");
const MAX_INDEX = ELEMENT_KINDS.length + STATISTICS.indexOf("max");

/** Return the statistic `name` of `health`. */
export function getStatistic(health: Health, name: (typeof STATISTICS)[number]): number {
  return health[ELEMENT_KINDS.length + STATISTICS.indexOf(name)];
}

/** Return whether `health` reports a NaN or an infinity. */
export function hasNonFinite(health: Health): boolean {
  return ELEMENT_KINDS.some((kind, i) => kind.nonFinite && (health[i] > 0 || health[i] === UNCOUNTED));
}

/** Return whether any count of `health` was observed. */
export function isObserved(health: Health): boolean {
  return ELEMENT_KINDS.some((_, i) => health[i] !== -1);
}

/** Format a `count` of a health record, in which a negative value means that it was not observed. */
export function formatElementCount(count: number): string {
  return count < 0 ? "not observed" : formatInteger(count);
}

/**
 * Return the segments of the pill for `health`. Unobserved counts get a segment too, so that they never
 * appear healthy.
 */
export function getPillSegments(health: Health): { key: string; fraction: number }[] {
  const segments = ELEMENT_KINDS.map((kind, i) => ({ key: kind.key as string, count: health[i] })).filter(
    ({ count }) => count > 0,
  );
  if (health[NAN_INDEX] === UNCOUNTED)
    return [
      { key: "nan", fraction: 0.5 },
      { key: "unobserved", fraction: 0.5 },
    ];
  const observedTotal = segments.reduce((sum, { count }) => sum + count, 0);
  if (ELEMENT_KINDS.some((_, i) => health[i] < 0))
    segments.push({ key: "unobserved", count: observedTotal || 1 });
  const total = segments.reduce((sum, { count }) => sum + count, 0);
  return segments.map(({ key, count }) => ({ key, fraction: count / total }));
}

/** Return the nonzero counts of `health` as text. */
export function describeHealth(health: Health): string {
  if (!isObserved(health)) return "not observed";
  if (health[NAN_INDEX] === UNCOUNTED) return "a non-finite value, kind and count not observed";
  const parts = ELEMENT_KINDS.flatMap((kind, i) =>
    health[i] > 0 ? [`${formatInteger(health[i])} ${kind.label}`] : [],
  );
  if (ELEMENT_KINDS.some((_, i) => health[i] < 0)) parts.push("other counts not observed");
  return parts.join(", ") || "no elements";
}

/** Merge the counts, min and max of `records` for a collapsed group. Return null if no count was observed. */
export function sumCounts(records: Iterable<Health>): Health | null {
  const sum = new Float64Array(HEALTH_FIELD_COUNT)
    .fill(-1, 0, ELEMENT_KINDS.length)
    .fill(Number.NaN, ELEMENT_KINDS.length);
  let hasUncounted = false;
  for (const health of records) {
    for (let i = 0; i < ELEMENT_KINDS.length; i++)
      if (health[i] >= 0) sum[i] = Math.max(sum[i], 0) + health[i];
    if (health[MIN_INDEX] < sum[MIN_INDEX] || Number.isNaN(sum[MIN_INDEX]))
      sum[MIN_INDEX] = health[MIN_INDEX];
    if (health[MAX_INDEX] > sum[MAX_INDEX] || Number.isNaN(sum[MAX_INDEX]))
      sum[MAX_INDEX] = health[MAX_INDEX];
    hasUncounted ||= health[NAN_INDEX] === UNCOUNTED;
  }
  if (hasUncounted && !hasNonFinite(sum)) sum[NAN_INDEX] = UNCOUNTED;
  return isObserved(sum) ? sum : null;
}

/** Return the labels of the non-finite kinds in the `HealthFlag` bits `flags`. */
export function listNonFiniteKinds(flags: number): string[] {
  const names = { NaN: HealthFlag.nan, "-inf": HealthFlag.negInf, "+inf": HealthFlag.posInf };
  return Object.entries(names).flatMap(([name, flag]) => (flags & flag ? [name] : []));
}

/** Return the key of the most severe non-finite kind in `flags`. The key also names its CSS class. */
export function getMostSevereKind(flags: number): "nan" | "neg-inf" | "pos-inf" {
  return flags & HealthFlag.nan ? "nan" : flags & HealthFlag.negInf ? "neg-inf" : "pos-inf";
}
