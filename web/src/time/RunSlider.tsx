import { scaleLinear } from "d3-scale";
import { type KeyboardEvent, type PointerEvent, useMemo } from "react";
import { HealthFlag } from "../api/generated";
import { formatInteger } from "../lib/format";
import { getMostSevereKind, listNonFiniteKinds, NON_FINITE_FLAGS } from "../lib/health";
import { goToRun } from "../state/navigation";
import { useDisplayedRecording } from "../state/recording";
import { useView } from "../state/view";
import { showTooltip } from "../ui/Overlays";
import { useSize } from "../ui/useSize";

const TRACK = { y: 3, height: 11 };
const MIN_MARKER_WIDTH = 2;

function getBinKind(flags: number): string {
  return flags & NON_FINITE_FLAGS ? getMostSevereKind(flags) : flags & HealthFlag.observed ? "finite" : "";
}

/**
 * Merge consecutive bins of the same kind in `flags`. Non-finite ranges come last, so that they are drawn on
 * top.
 */
function mergeBins(flags: Uint8Array) {
  const ranges: { kind: string; start: number; stop: number }[] = [];
  for (const [bin, kind] of Array.from(flags, getBinKind).entries()) {
    const lastRange = ranges.at(-1);
    if (lastRange?.kind === kind) lastRange.stop++;
    else ranges.push({ kind, start: bin, stop: bin + 1 });
  }
  return [
    ...ranges.filter(({ kind }) => kind === "finite"),
    ...ranges.filter(({ kind }) => kind && kind !== "finite"),
  ];
}

/** Draw the time axis, marking runs with non-finite values. Dragging on it moves the cursor. */
export function RunSlider() {
  const { frame } = useDisplayedRecording();
  const { runs: runCount } = frame.recording;
  const { flags, runs_per_bin: runsPerBin } = frame.strip;
  const requestedRun = useView((view) => view.run);
  const run = requestedRun ? Math.min(Number(requestedRun), runCount - 1) : frame.run;
  const [ref, { width }] = useSize();
  const xScale = scaleLinear([0, Math.max(runCount, 1)], [0, width]).clamp(true);
  const binRanges = useMemo(() => mergeBins(flags), [flags]);

  const onPointerEvent = (event: PointerEvent) => {
    if (!runCount) return;
    const hoveredRun = Math.min(
      Math.floor(xScale.invert(event.clientX - event.currentTarget.getBoundingClientRect().left)),
      runCount - 1,
    );
    const bin = Math.floor(hoveredRun / runsPerBin);
    const binSummary =
      listNonFiniteKinds(flags[bin]).join(", ") ||
      (flags[bin] & HealthFlag.observed ? "no non-finite value observed" : "nothing observed");
    const rangeSuffix =
      runsPerBin > 1
        ? ` in runs ${formatInteger(bin * runsPerBin)} to ${formatInteger(Math.min((bin + 1) * runsPerBin, runCount) - 1)}`
        : "";
    showTooltip(event, `Run ${formatInteger(hoveredRun)}: ${binSummary}${rangeSuffix}`);
    if (event.buttons !== 1) return;
    event.currentTarget.setPointerCapture(event.pointerId);
    goToRun(hoveredRun);
  };
  const onKeyDown = ({ key }: KeyboardEvent) => {
    const pageSize = Math.ceil(runCount / 10);
    const targetRun = { Home: 0, End: runCount - 1, PageUp: run + pageSize, PageDown: run - pageSize }[key];
    if (targetRun !== undefined) goToRun(targetRun);
  };

  return (
    <div
      ref={ref}
      className="run-slider grow"
      role="slider"
      tabIndex={0}
      aria-label="Time cursor"
      aria-valuemin={0}
      aria-valuemax={Math.max(runCount - 1, 0)}
      aria-valuenow={Math.max(run, 0)}
      onPointerDown={onPointerEvent}
      onPointerMove={onPointerEvent}
      onKeyDown={onKeyDown}
    >
      <svg width={width} height={28} aria-hidden="true">
        <rect className="track" width={width} {...TRACK} />
        {binRanges.map(({ kind, start, stop }) => {
          const markerWidth = Math.max(
            xScale(stop * runsPerBin) - xScale(start * runsPerBin),
            MIN_MARKER_WIDTH,
          );
          return (
            <rect
              key={start}
              className={`kind-${kind}`}
              x={Math.min(xScale(start * runsPerBin), width - markerWidth)}
              width={markerWidth}
              {...TRACK}
            />
          );
        })}
        {xScale
          .ticks(width / 90)
          .filter((tick) => Number.isInteger(tick) && tick < runCount && xScale(tick + 0.5) < width - 16)
          .map((tick) => (
            <text key={tick} x={xScale(tick + 0.5)} y={25} textAnchor={tick ? "middle" : "start"}>
              {formatInteger(tick)}
            </text>
          ))}
        {runCount > 0 && (
          <rect className="thumb" x={xScale(run + 0.5) - 2.5} y={0.5} width={5} height={16} rx={2} />
        )}
      </svg>
    </div>
  );
}
