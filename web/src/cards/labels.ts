/** Formats the positions and contents of a card's blocks. */

import type { Axis, Blocks } from "../api/generated";
import { HealthFlag } from "../api/generated";
import { formatExact, formatNumber } from "../lib/format";
import { listNonFiniteKinds } from "../lib/health";

/** Return whether an axis counts runs or entries. */
export function isTimeAxis({ source }: Axis): boolean {
  return source === "run" || source === "entry";
}

/** Return the display name of an axis. */
export function formatAxisName({ source }: Axis): string {
  return typeof source === "number" ? `axis ${source}` : source === "new" ? "new axis" : source;
}

function formatBlockSpan({ first, last }: Axis, block: number): string {
  return first[block] === last[block] ? String(first[block]) : `${first[block]} to ${last[block]}`;
}

/** Format the position of the block at `blockIndices` in the unsliced tensor, as in `run 3 [0, 4 to 7]`. */
export function formatBlockPosition(
  axes: Axis[],
  blockIndices: number[],
  fixed: (number | null)[] = [],
): string {
  const timeAxis = axes.findIndex(isTimeAxis);
  const positions = fixed.map((position, tensorAxis) => {
    const axis = axes.findIndex((other) => other.source === tensorAxis);
    return position ?? formatBlockSpan(axes[axis], blockIndices[axis]);
  });
  const parts = [
    timeAxis >= 0 && `${axes[timeAxis].source} ${formatBlockSpan(axes[timeAxis], blockIndices[timeAxis])}`,
    fixed.length && `[${positions.join(", ")}]`,
  ];
  return parts.filter(Boolean).join(" ");
}

/** Format the value of `block`, or its range and non-finite kinds, with the precision of `dtype`. */
export function formatBlockValue({ low, high, flags, texts }: Blocks, block: number, dtype: string): string {
  if (!(flags[block] & HealthFlag.observed)) return "no value";
  if (texts) return texts[block];
  const range =
    low[block] === high[block]
      ? formatExact(low[block], dtype)
      : `${formatNumber(low[block], 6)} to ${formatNumber(high[block], 6)}`;
  return [...listNonFiniteKinds(flags[block]), ...(Number.isNaN(low[block]) ? [] : [range])].join(", ");
}
