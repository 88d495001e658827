import { type ReactNode, useState } from "react";
import type { Axis, CardResponse } from "../api/generated";
import { formatCount, formatNumber } from "../lib/format";
import { useQuery } from "../state/query";
import type { CardSpec } from "../state/url";
import { Chart } from "../ui/Chart";
import { ErrorMessage, Select } from "../ui/controls";
import { useSize } from "../ui/useSize";
import { BlockChart } from "./BlockChart";
import { formatAxisName } from "./labels";
import { NumberGrid } from "./NumberGrid";
import { IMAGE_MARGIN, TileImage } from "./TileImage";
import type { ValueRange } from "./tileLayout";

interface TensorPlotProps {
  spec: CardSpec;
  recording: string;
  row: number;
  run: number;
  /** Changes whenever the response to an unchanged query may have changed. */
  version: unknown;
  height: number;
  range?: ValueRange;
  /** An entry to subtract. */
  subtrahend?: { subtract_recording: string; subtract_row: number };
  onChange: (change: Partial<CardSpec>) => void;
  onSelectRow?: (row: number) => void;
}

function AxisSelector({
  axes,
  y,
  x,
  onChange,
}: {
  axes: Axis[];
  y: number;
  x: number;
  onChange: TensorPlotProps["onChange"];
}) {
  const options = axes.map((axis, index) => [String(index), formatAxisName(axis)] as const);
  const selectAxes = (yAxis: number, xAxis: number) =>
    onChange({ axes: String(yAxis === xAxis ? [x, y] : [yAxis, xAxis]) });
  return (
    <div className="flex-row muted axis-choice">
      y axis{" "}
      <Select
        label="Y axis"
        value={String(y)}
        options={options}
        onChange={(axis) => selectAxes(Number(axis), x)}
      />
      x axis{" "}
      <Select
        label="X axis"
        value={String(x)}
        options={options}
        onChange={(axis) => selectAxes(y, Number(axis))}
      />
    </div>
  );
}

/** Draw one entry, or a range of its timeline, as downsampled by the gateway for the available size. */
export function TensorPlot({
  spec,
  recording,
  row,
  run,
  version,
  height,
  range,
  subtrahend,
  onChange,
  onSelectRow,
}: TensorPlotProps) {
  const [ref, { width: containerWidth }] = useSize();
  const width = Math.max(containerWidth - IMAGE_MARGIN.left - IMAGE_MARGIN.right, 32);
  const { tensor, variant, ...viewOptions } = spec;
  const specKey = JSON.stringify(spec);
  const [gridPage, setGridPage] = useState({ specKey: "", top: 0, left: 0 });
  const gridOrigin = gridPage.specKey === specKey ? { top: gridPage.top, left: gridPage.left } : {};
  const { data, error, loading } = useQuery(
    "card",
    containerWidth ? { recording, row, width, height, ...viewOptions, ...gridOrigin, ...subtrahend } : null,
    version,
  );

  function renderPlot(data: CardResponse): ReactNode {
    const { drawing, dtype, fixed } = data;
    const selectBlock = (axes: Axis[], blockIndices: number[]) => {
      const { rows } = axes[0];
      if (rows) onSelectRow?.(rows[blockIndices[0]]);
      else onChange({ view: "grid", at: String(blockIndices.map((block, axis) => block * axes[axis].step)) });
    };
    switch (drawing.type) {
      case "absent":
        return (
          <>
            <p className="absent">{drawing.text}</p>
            {drawing.fallback && renderPlot({ ...data, dtype: "float64", drawing: drawing.fallback })}
          </>
        );
      case "number":
        return (
          <output className={/^(NaN|[+-]inf)$/.test(drawing.text) ? "non-finite" : ""}>{drawing.text}</output>
        );
      case "grid":
        return <NumberGrid grid={drawing} onMove={(top, left) => setGridPage({ specKey, top, left })} />;
      case "line":
      case "health": {
        const chartProps =
          drawing.type === "line"
            ? { label: "Line chart", fixed }
            : { label: "Health over time", mean: drawing.mean };
        return (
          <BlockChart
            {...chartProps}
            blocks={drawing.blocks}
            dtype={dtype}
            run={run}
            height={height * 0.75}
            onSelect={(block) => selectBlock(drawing.blocks.axes, [block])}
          />
        );
      }
      case "histogram": {
        const { edges, counts } = drawing;
        const renderTooltip = (bin: number) =>
          `${formatNumber(edges[bin])} to ${formatNumber(edges[bin + 1])}: ${formatCount(counts[bin], "element")}`;
        const binCenters = counts.map((_, bin) => edges[bin] / 2 + edges[bin + 1] / 2);
        return (
          <Chart
            label="Histogram"
            xLabel="value"
            x={binCenters}
            low={counts.map(() => 0)}
            high={counts}
            barWidth={edges[1] - edges[0] || 1}
            height={height * 0.75}
            renderTooltip={renderTooltip}
          />
        );
      }
      case "image": {
        const { blocks, layout: imageLayout } = drawing;
        return (
          <>
            <TileImage
              data={data}
              blocks={blocks}
              imageLayout={imageLayout}
              width={width}
              height={height}
              range={range}
              onSelect={(blockIndices) => selectBlock(blocks.axes, blockIndices)}
            />
            {blocks.axes.length > 2 && (
              <AxisSelector axes={blocks.axes} y={imageLayout.y} x={imageLayout.x} onChange={onChange} />
            )}
          </>
        );
      }
    }
  }

  return (
    <div ref={ref} className="tensor-plot" aria-busy={loading}>
      {error && <ErrorMessage>{error}</ErrorMessage>}
      {data && renderPlot(data)}
      {data?.notes.map((note) => (
        <p key={note} className="secondary">
          {note}
        </p>
      ))}
      {!data && !error && <p className="muted">Loading…</p>}
    </div>
  );
}
