import type { Blocks } from "../api/generated";
import { formatNumber } from "../lib/format";
import { Chart } from "../ui/Chart";
import { formatAxisName, formatBlockPosition, formatBlockValue } from "./labels";

interface BlockChartProps {
  label: string;
  blocks: Blocks;
  dtype: string;
  height: number;
  fixed?: (number | null)[];
  mean?: Float64Array;
  run?: number;
  onSelect?: (block: number) => void;
}

/** Draw one-dimensional `blocks` as a line, which widens to a band where a block covers several values. */
export function BlockChart({ label, blocks, dtype, height, fixed, mean, run, onSelect }: BlockChartProps) {
  const [axis] = blocks.axes;
  const renderTooltip = (block: number) => (
    <>
      <div className="muted">{formatBlockPosition(blocks.axes, [block], fixed)}</div>
      <b>{formatBlockValue(blocks, block, dtype)}</b>
      {mean && Number.isFinite(mean[block]) && <div>mean {formatNumber(mean[block], 6)}</div>}
    </>
  );
  return (
    <Chart
      label={label}
      xLabel={formatAxisName(axis)}
      x={axis.first}
      low={blocks.low}
      high={blocks.high}
      centerLine={mean}
      flags={blocks.flags}
      cursor={axis.source === "run" ? run : undefined}
      height={height}
      renderTooltip={renderTooltip}
      onSelect={onSelect}
    />
  );
}
