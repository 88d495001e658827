/** Computes ranges and SVG paths for charts. */

type NumberArray = ArrayLike<number>;

// A larger range would overflow when a scale subtracts its endpoints.
const MAX_MAGNITUDE = Number.MAX_VALUE / 4;

/** Return the finite minimum of `low` and maximum of `high`, or null if there are none. */
export function getFiniteRange(low: NumberArray, high: NumberArray): [number, number] | null {
  let min = Number.POSITIVE_INFINITY;
  let max = Number.NEGATIVE_INFINITY;
  for (let i = 0; i < low.length; i++) {
    if (Number.isFinite(low[i]) && low[i] < min) min = low[i];
    if (Number.isFinite(high[i]) && high[i] > max) max = high[i];
  }
  return min <= max ? [Math.max(min, -MAX_MAGNITUDE), Math.min(max, MAX_MAGNITUDE)] : null;
}

/** Return the index of the element of `positions` that is closest to `target`. */
export function findNearestIndex(positions: NumberArray, target: number): number {
  let nearestIndex = 0;
  for (let i = 1; i < positions.length; i++)
    if (Math.abs(positions[i] - target) < Math.abs(positions[nearestIndex] - target)) nearestIndex = i;
  return nearestIndex;
}

/** Return the indices of each run of consecutive finite `values`. A line never crosses a non-finite value. */
function splitFiniteSegments(values: NumberArray): number[][] {
  const segments: number[][] = [[]];
  for (let i = 0; i < values.length; i++) {
    if (Number.isFinite(values[i])) segments[segments.length - 1].push(i);
    else segments.push([]);
  }
  return segments.filter((segment) => segment.length);
}

type ScaleFunction = (value: number) => number;

function formatVertex(x: number, value: number, yScale: ScaleFunction): string {
  return `${x.toFixed(1)},${yScale(Math.min(Math.max(value, -MAX_MAGNITUDE), MAX_MAGNITUDE)).toFixed(1)}`;
}

/** Return the SVG path through `values` at the pixel positions `xs`. */
export function buildLinePath(xs: NumberArray, values: NumberArray, yScale: ScaleFunction): string {
  return splitFiniteSegments(values)
    .map((points) => `M${points.map((i) => formatVertex(xs[i], values[i], yScale)).join("L")}h0`)
    .join("");
}

/** Return the SVG outline of the area between `low` and `high`, which is a line where they are equal. */
export function buildBandPath(
  xs: NumberArray,
  low: NumberArray,
  high: NumberArray,
  yScale: ScaleFunction,
): string {
  return splitFiniteSegments(low)
    .map((points) => {
      const upperEdge = points.map((i) => formatVertex(xs[i], high[i], yScale));
      const lowerEdge = points.map((i) => formatVertex(xs[i], low[i], yScale)).reverse();
      return `M${[...upperEdge, ...lowerEdge].join("L")}Z`;
    })
    .join("");
}
