import { scaleLinear, scaleLog } from "d3-scale";
import { type PointerEvent, type ReactNode, useState } from "react";
import { formatNumber } from "../lib/format";
import { getMostSevereKind, NON_FINITE_FLAGS } from "../lib/health";
import { buildBandPath, buildLinePath, findNearestIndex, getFiniteRange } from "../lib/plot";
import { showTooltip } from "./Overlays";
import { useSize } from "./useSize";

export interface ChartProps {
  label: string;
  xLabel: string;
  x: ArrayLike<number>;
  /** Each point is the range from `low` to `high`. NaN leaves a gap. */
  low: ArrayLike<number>;
  high: ArrayLike<number>;
  /** A line inside the range. If it is given, the range is drawn as a translucent band. */
  centerLine?: ArrayLike<number>;
  flags?: ArrayLike<number>;
  /** Draw bars of this width, in x units, from a baseline of zero. */
  barWidth?: number;
  /** Use a logarithmic scale if the values are non-negative and span more than three orders of magnitude. */
  allowLogScale?: boolean;
  cursor?: number;
  height: number;
  renderTooltip: (point: number) => ReactNode;
  onSelect?: (point: number) => void;
}

const MARGIN = { top: 8, right: 10, bottom: 30, left: 48 };

function buildYScale({ low, height, allowLogScale }: ChartProps, [min, max]: [number, number]) {
  const pixelRange = [height - MARGIN.bottom, MARGIN.top];
  const tickCount = Math.max(height / 45, 2);
  const minPositive = Array.from(low).reduce(
    (lowest, value) => (value > 0 && value < lowest ? value : lowest),
    max,
  );
  if (!allowLogScale || min < 0 || max <= minPositive * 1000) {
    const yScale = scaleLinear([min, max], pixelRange).nice(4);
    return { yScale, yTicks: yScale.ticks(tickCount) };
  }
  const [minExponent, maxExponent] = [Math.floor(Math.log10(minPositive)), Math.ceil(Math.log10(max))];
  // Zero has no logarithm, so it gets a separate grid line below all others.
  const floorExponent = min > 0 ? minExponent : Math.max(minExponent - (maxExponent - minExponent) / 3, -320);
  const yScale = scaleLog([10 ** floorExponent, 10 ** maxExponent], pixelRange).clamp(true);
  const powers = [
    minExponent,
    ...(tickCount > 2.5 ? [Math.round((minExponent + maxExponent) / 2)] : []),
    maxExponent,
  ];
  return { yScale, yTicks: [...(min > 0 ? [] : [0]), ...powers.map((power) => Number(`1e${power}`))] };
}

/** Draw a line, band or bar chart, with a vertical marker at each point whose `flags` are non-finite. */
export function Chart(props: ChartProps) {
  const { x, low, high, centerLine, flags, barWidth, cursor, height } = props;
  const [ref, { width }] = useSize();
  const [hoveredIndex, setHoveredIndex] = useState<number | null>(null);
  const right = width - MARGIN.right;
  const bottom = height - MARGIN.bottom;
  const [first, last] = getFiniteRange(x, x) ?? [0, 1];
  const padding = (barWidth ?? 0) / 2;
  const xScale = scaleLinear([first - padding, last + padding], [MARGIN.left + 3, right]);
  const range = getFiniteRange(low, high);
  const { yScale, yTicks } = buildYScale(props, range ?? [0, 1]);
  const xTicks = xScale.ticks(Math.max(width / 80, 2)).filter((tick) => barWidth || Number.isInteger(tick));
  const xs = Array.from(x, xScale);
  const points = xs.map((pixelX, point) => ({ pixelX, point }));
  const isIsolated = (point: number) => !Number.isFinite(low[point - 1]) && !Number.isFinite(low[point + 1]);
  const findPointIndex = (event: { clientX: number; currentTarget: Element }) =>
    findNearestIndex(xs, event.clientX - event.currentTarget.getBoundingClientRect().left);
  const onPointerMove = (event: PointerEvent) => {
    setHoveredIndex(findPointIndex(event));
    showTooltip(event, props.renderTooltip(findPointIndex(event)));
  };

  return (
    <div ref={ref} className="chart" style={{ height }}>
      {width > 0 && xs.length > 0 && (
        <svg
          width={width}
          height={height}
          role="img"
          aria-label={props.label}
          className={props.onSelect ? "selectable" : ""}
          onPointerMove={onPointerMove}
          onPointerLeave={() => setHoveredIndex(null)}
          onPointerUp={(event) => event.button === 0 && props.onSelect?.(findPointIndex(event))}
        >
          {range &&
            yTicks.map((tick) => (
              <g key={tick} transform={`translate(0,${yScale(tick)})`}>
                <line className="grid-line" x1={MARGIN.left} x2={right} />
                <text x={MARGIN.left - 5} dy="0.32em" textAnchor="end">
                  {formatNumber(tick)}
                </text>
              </g>
            ))}
          <line className="axis" x1={MARGIN.left} x2={right} y1={bottom} y2={bottom} />
          {xTicks.map((tick) => (
            <text
              key={tick}
              x={xScale(tick)}
              y={bottom + 13}
              textAnchor={xScale(tick) > right - 12 ? "end" : "middle"}
            >
              {formatNumber(tick)}
            </text>
          ))}
          <text x={(MARGIN.left + right) / 2} y={height - 3} textAnchor="middle">
            {props.xLabel}
          </text>
          {flags &&
            points
              .filter(({ point }) => flags[point] & NON_FINITE_FLAGS)
              .map(({ pixelX, point }) => (
                <line
                  key={point}
                  className={`flag kind-${getMostSevereKind(flags[point])}`}
                  x1={pixelX}
                  x2={pixelX}
                  y1={MARGIN.top}
                  y2={bottom}
                />
              ))}
          {barWidth ? (
            points
              .filter(({ point }) => high[point] > 0)
              .map(({ pixelX, point }) => {
                const barPixelWidth = Math.max(xScale(first + barWidth) - xScale(first) - 1, 1);
                const barPixelHeight = Math.max(bottom - yScale(high[point]), 2);
                return (
                  <rect
                    key={point}
                    className="bar"
                    x={pixelX - barPixelWidth / 2}
                    y={bottom - barPixelHeight}
                    width={barPixelWidth}
                    height={barPixelHeight}
                  />
                );
              })
          ) : (
            <path className={centerLine ? "band" : "trace"} d={buildBandPath(xs, low, high, yScale)} />
          )}
          {!barWidth &&
            points
              .filter(
                ({ point }) =>
                  low[point] === high[point] &&
                  Number.isFinite(low[point]) &&
                  (xs.length <= 40 || isIsolated(point)),
              )
              .map(({ pixelX, point }) => (
                <circle key={point} className="point" cx={pixelX} cy={yScale(low[point])} r={2} />
              ))}
          {centerLine && <path className="trace open" d={buildLinePath(xs, centerLine, yScale)} />}
          {cursor !== undefined && cursor >= first && cursor <= last && (
            <line className="cursor" x1={xScale(cursor)} x2={xScale(cursor)} y1={2} y2={bottom} />
          )}
          {hoveredIndex !== null && hoveredIndex < xs.length && (
            <line className="axis" x1={xs[hoveredIndex]} x2={xs[hoveredIndex]} y1={MARGIN.top} y2={bottom} />
          )}
        </svg>
      )}
    </div>
  );
}
