import { type MouseEvent, useLayoutEffect, useMemo, useRef } from "react";
import type { Blocks, CardResponse, ImageLayout } from "../api/generated";
import { formatNumber } from "../lib/format";
import { getFiniteRange } from "../lib/plot";
import { showTooltip } from "../ui/Overlays";
import { formatAxisName, formatBlockPosition, formatBlockValue } from "./labels";
import { buildColorScale, getRgbRange, rasterizeBlocks, TileLayout, type ValueRange } from "./tileLayout";

export const IMAGE_MARGIN = { left: 46, right: 52, top: 6, bottom: 30 };
const TILE_GAP = 3;
const MAX_CELL_SIZE = 36;
const MAX_MARKER_COUNT = 24;

interface TileImageProps {
  data: CardResponse;
  blocks: Blocks;
  imageLayout: ImageLayout;
  /** The size available for the tiles, excluding the margins. */
  width: number;
  height: number;
  range?: ValueRange;
  onSelect: (blockIndices: number[]) => void;
}

function computeTicks(count: number, cellSize: number, minSpacing: number): number[] {
  const tickStep = [1, 2, 5, 10, 20, 50, 100, 200, 500].find((step) => step * cellSize >= minSpacing) ?? 1000;
  return Array.from({ length: Math.ceil(count / tickStep) }, (_, tick) => tick * tickStep);
}

function ColorBar({
  x,
  height,
  range,
  getColor,
}: {
  x: number;
  height: number;
  range: ValueRange;
  getColor: (fraction: number) => string;
}) {
  const shades = Array.from({ length: 32 }, (_, shade) => shade);
  const fractions = range[0] === range[1] ? [0] : height > 50 ? [0, 0.5, 1] : [0, 1];
  return (
    <g transform={`translate(${x},0)`} aria-label="Color bar" shapeRendering="crispEdges">
      {shades.map((shade) => (
        <rect
          key={shade}
          y={(height * shade) / 32}
          width={7}
          height={height / 32 + 0.5}
          fill={getColor(fractions.length > 1 ? 1 - shade / 31 : 0)}
        />
      ))}
      {fractions.map((fraction) => (
        <text key={fraction} x={10} y={height * (1 - fraction)} dy={`${fraction * 0.7}em`}>
          {formatNumber(range[0] * (1 - fraction) + range[1] * fraction, 2)}
        </text>
      ))}
    </g>
  );
}

/** Draw `blocks` as a heat map or a grid of images, with axes and a color bar. */
export function TileImage({
  data,
  blocks,
  imageLayout,
  width,
  height,
  range: fixedRange,
  onSelect,
}: TileImageProps) {
  const canvas = useRef<HTMLCanvasElement>(null);
  const isRgb = imageLayout.color !== null;
  const { layout, finiteRange, scale, raster } = useMemo(() => {
    const layout = new TileLayout(blocks, imageLayout);
    const finiteRange = fixedRange ?? getFiniteRange(blocks.low, blocks.high);
    const scalarScale = buildColorScale(finiteRange ?? [0, 0]);
    const scale = isRgb
      ? {
          range: getRgbRange(finiteRange ?? [0, 0], data.dtype),
          getColor: (fraction: number) => `rgb(${Array(3).fill(Math.round(fraction * 255))})`,
        }
      : scalarScale;
    return {
      layout,
      finiteRange,
      scale,
      raster: rasterizeBlocks(layout, blocks, scale.range, scale.getColor),
    };
  }, [blocks, imageLayout, fixedRange, isRgb, data.dtype]);

  const { tileWidth, tileHeight, tileCount, columns, rows } = layout;
  const maxCellWidth = Math.min(((width + TILE_GAP) / columns - TILE_GAP) / tileWidth, MAX_CELL_SIZE);
  const maxCellHeight = Math.min(((height + TILE_GAP) / rows - TILE_GAP) / tileHeight, MAX_CELL_SIZE);
  // Images keep their aspect ratio, while a heat map fills the available size.
  const [cellWidth, cellHeight] =
    blocks.axes.length > 2
      ? [Math.min(maxCellWidth, maxCellHeight * 1.25), Math.min(maxCellHeight, maxCellWidth * 1.25)]
      : [maxCellWidth, maxCellHeight];
  const [tilePixelWidth, tilePixelHeight] = [
    Math.max(Math.floor(cellWidth * tileWidth), tileWidth),
    Math.max(Math.floor(cellHeight * tileHeight), tileHeight),
  ];
  const [imageWidth, imageHeight] = [
    columns * (tilePixelWidth + TILE_GAP) - TILE_GAP,
    rows * (tilePixelHeight + TILE_GAP) - TILE_GAP,
  ];
  const getCellCenter = (tile: number, y: number, x: number) => ({
    cx: (tile % columns) * (tilePixelWidth + TILE_GAP) + ((x + 0.5) * tilePixelWidth) / tileWidth,
    cy:
      Math.floor(tile / columns) * (tilePixelHeight + TILE_GAP) + ((y + 0.5) * tilePixelHeight) / tileHeight,
  });

  useLayoutEffect(() => {
    const context = canvas.current?.getContext("2d");
    if (!context) return;
    const offscreenCanvas = new OffscreenCanvas(tileWidth * columns, tileHeight * rows);
    const tileBytes = tileWidth * tileHeight * 4;
    const getTilePosition = (tile: number) => [tile % columns, Math.floor(tile / columns)];
    for (let tile = 0; tile < tileCount; tile++) {
      const [column, row] = getTilePosition(tile);
      const pixels = raster.pixels.slice(tile * tileBytes, (tile + 1) * tileBytes);
      offscreenCanvas
        .getContext("2d")
        ?.putImageData(new ImageData(pixels, tileWidth), column * tileWidth, row * tileHeight);
    }
    context.clearRect(0, 0, imageWidth, imageHeight);
    context.imageSmoothingEnabled = false;
    for (let tile = 0; tile < tileCount; tile++) {
      const [column, row] = getTilePosition(tile);
      context.drawImage(
        offscreenCanvas,
        column * tileWidth,
        row * tileHeight,
        tileWidth,
        tileHeight,
        column * (tilePixelWidth + TILE_GAP),
        row * (tilePixelHeight + TILE_GAP),
        tilePixelWidth,
        tilePixelHeight,
      );
    }
  }, [
    raster,
    tileWidth,
    tileHeight,
    tileCount,
    columns,
    rows,
    tilePixelWidth,
    tilePixelHeight,
    imageWidth,
    imageHeight,
  ]);

  function findBlockIndices({ nativeEvent: { offsetX, offsetY } }: MouseEvent): number[] | null {
    const [column, row] = [
      Math.floor(offsetX / (tilePixelWidth + TILE_GAP)),
      Math.floor(offsetY / (tilePixelHeight + TILE_GAP)),
    ];
    const x = Math.floor(((offsetX - column * (tilePixelWidth + TILE_GAP)) * tileWidth) / tilePixelWidth);
    const y = Math.floor(((offsetY - row * (tilePixelHeight + TILE_GAP)) * tileHeight) / tilePixelHeight);
    const tile = row * columns + column;
    return tile >= 0 && tile < tileCount && x < tileWidth && y < tileHeight
      ? layout.getBlockIndices(tile, y, x)
      : null;
  }

  function renderTooltip(blockIndices: number[]) {
    return layout.getCellBlocks(blockIndices).map((block, channel) => (
      <div key={block}>
        <span className="muted">
          {formatBlockPosition(
            blocks.axes,
            isRgb ? blockIndices.with(imageLayout.color as number, channel) : blockIndices,
            data.fixed,
          )}
        </span>{" "}
        <b>{formatBlockValue(blocks, block, data.dtype)}</b>
      </div>
    ));
  }

  const { left, right, top, bottom } = IMAGE_MARGIN;
  const [yAxis, xAxis] = [blocks.axes[imageLayout.y], blocks.axes[imageLayout.x]];
  const tileNames = layout.tileAxes.map((axis) => formatAxisName(blocks.axes[axis])).join(" × ");
  const tileOutlines = Array.from({ length: tileCount }, (_, tile) => {
    const { cx, cy } = getCellCenter(tile, -0.5, -0.5);
    return `M${cx - 0.5},${cy - 0.5}h${tilePixelWidth + 1}v${tilePixelHeight + 1}h${-tilePixelWidth - 1}z`;
  });
  const barHeight = Math.max(imageHeight, 24);
  return (
    <div className="chart tile-image" style={{ height: top + barHeight + bottom }}>
      <canvas
        ref={canvas}
        width={imageWidth}
        height={imageHeight}
        className={raster.hasGaps ? "gaps" : ""}
        style={{ left, top }}
        role="img"
        aria-label={isRgb ? "RGB images" : blocks.axes.length > 2 ? "Channel grid" : "Heat map"}
        onPointerMove={(event) => {
          const blockIndices = findBlockIndices(event);
          showTooltip(event, blockIndices && renderTooltip(blockIndices));
        }}
        onClick={(event) => {
          const blockIndices = findBlockIndices(event);
          if (blockIndices) onSelect(blockIndices);
        }}
      />
      <svg width={left + width + right} height={top + barHeight + bottom} role="img" aria-label="Axes">
        <g transform={`translate(${left},${top})`}>
          <path className="tile-frames" d={tileOutlines.join("")} />
          {computeTicks(tileWidth, tilePixelWidth / tileWidth, 38).map((x) => (
            <text key={x} x={getCellCenter(0, 0, x).cx} y={imageHeight + 12} textAnchor="middle">
              {xAxis.first[x]}
            </text>
          ))}
          {computeTicks(tileHeight, tilePixelHeight / tileHeight, 22).map((y) => (
            <text key={y} x={-4} y={getCellCenter(0, y, 0).cy} dy="0.32em" textAnchor="end">
              {yAxis.first[y]}
            </text>
          ))}
          <text
            x={tileCount > 1 || imageWidth < 60 ? 0 : imageWidth / 2}
            y={barHeight + 26}
            textAnchor={tileCount > 1 || imageWidth < 60 ? "start" : "middle"}
          >
            {formatAxisName(xAxis)}
            {tileCount > 1 && `; tiles: ${tileNames}`}
          </text>
          <text
            transform={`translate(${9 - left},${Math.max(imageHeight / 2, 16)}) rotate(-90)`}
            textAnchor="middle"
          >
            {formatAxisName(yAxis)}
          </text>
          {finiteRange && <ColorBar x={imageWidth + 6} height={barHeight} {...scale} />}
          {raster.nonFiniteCells.length <= MAX_MARKER_COUNT &&
            Math.min(cellWidth, cellHeight) < 6 &&
            raster.nonFiniteCells.map(({ tile, y, x, kind }) => (
              <g key={`${tile} ${y} ${x}`} className={`non-finite-marker kind-${kind}`}>
                <circle r={5} {...getCellCenter(tile, y, x)} />
                <circle r={5} {...getCellCenter(tile, y, x)} />
              </g>
            ))}
        </g>
      </svg>
    </div>
  );
}
