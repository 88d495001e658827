/** Arranges an array of blocks as tiles, and maps their values to colors. */

import { interpolatePRGn, interpolateViridis } from "d3-scale-chromatic";
import type { Blocks, ImageLayout } from "../api/generated";
import { HealthFlag } from "../api/generated";
import { getMostSevereKind, NON_FINITE_FLAGS } from "../lib/health";

export type ValueRange = [number, number];
type RgbColor = [number, number, number];

const NON_FINITE_COLORS: Record<ReturnType<typeof getMostSevereKind>, RgbColor> = {
  nan: [0xcc, 0x2f, 0x2c],
  "neg-inf": [0xff, 0x8d, 0x00],
  "pos-inf": [0x00, 0x3e, 0xd4],
};

/** The arrangement of blocks as a grid of two-dimensional tiles. */
export class TileLayout {
  readonly tileWidth: number;
  readonly tileHeight: number;
  readonly tileCount: number;
  readonly columns: number;
  readonly rows: number;
  readonly tileAxes: number[];
  readonly strides: number[];
  readonly imageLayout: ImageLayout;
  private readonly sizes: number[];

  constructor({ axes }: Blocks, imageLayout: ImageLayout) {
    this.imageLayout = imageLayout;
    this.sizes = axes.map(({ first }) => first.length);
    this.strides = this.sizes.map((_, axis) => this.sizes.slice(axis + 1).reduce((a, b) => a * b, 1));
    this.tileAxes = [...axes.keys()].filter(
      (axis) => ![imageLayout.y, imageLayout.x, imageLayout.color].includes(axis),
    );
    this.tileWidth = this.sizes[imageLayout.x];
    this.tileHeight = this.sizes[imageLayout.y];
    this.tileCount = this.tileAxes.reduce((count, axis) => count * this.sizes[axis], 1);
    this.columns = imageLayout.columns;
    this.rows = Math.ceil(this.tileCount / this.columns);
  }

  /** Return the index on each axis of the cell at `y` and `x` of `tile`. The index on a color axis is 0. */
  getBlockIndices(tile: number, y: number, x: number): number[] {
    const blockIndices = this.sizes.map(() => 0);
    let remainder = tile;
    for (const axis of this.tileAxes.toReversed()) {
      blockIndices[axis] = remainder % this.sizes[axis];
      remainder = Math.floor(remainder / this.sizes[axis]);
    }
    blockIndices[this.imageLayout.y] = y;
    blockIndices[this.imageLayout.x] = x;
    return blockIndices;
  }

  /** Return the flat indices of the blocks of the cell at `blockIndices`: one, or its red, green and blue. */
  getCellBlocks(blockIndices: number[]): number[] {
    const block = blockIndices.reduce((sum, position, axis) => sum + position * this.strides[axis], 0);
    const { color } = this.imageLayout;
    return color === null ? [block] : [0, 1, 2].map((channel) => block + channel * this.strides[color]);
  }
}

/**
 * Return a color scale for a range, symmetric about zero if it has both signs. No scale contains the
 * non-finite colors.
 */
export function buildColorScale([low, high]: ValueRange): {
  range: ValueRange;
  getColor: (fraction: number) => string;
} {
  const maxMagnitude = Math.max(-low, high);
  return low < 0 && high > 0
    ? { range: [-maxMagnitude, maxMagnitude], getColor: interpolatePRGn }
    : { range: [low, high], getColor: interpolateViridis };
}

/**
 * Return the range to map to RGB intensities: 0 to 255 for `dtype` uint8, 0 to 1 if the values fit, or else
 * their own.
 */
export function getRgbRange([low, high]: ValueRange, dtype: string): ValueRange {
  return dtype === "uint8" ? [0, 255] : low >= 0 && high <= 1 ? [0, 1] : [low, high];
}

function parseCssColor(css: string): RgbColor {
  const channels = css.startsWith("#")
    ? css.match(/\w\w/g)?.map((hex) => Number.parseInt(hex, 16))
    : css.match(/\d+/g)?.map(Number);
  return channels as RgbColor;
}

/** The pixels of all tiles, and the cells that contain non-finite values. */
export interface Raster {
  /** The tiles, stacked vertically. A cell without a value is transparent. */
  pixels: Uint8ClampedArray<ArrayBuffer>;
  hasGaps: boolean;
  nonFiniteCells: { tile: number; y: number; x: number; kind: string }[];
}

/**
 * Compute the pixels of `layout`. A block of several values gets the color of the extreme that is farthest
 * from the mean, so that outliers remain visible.
 */
export function rasterizeBlocks(
  layout: TileLayout,
  { low, high, flags }: Blocks,
  range: ValueRange,
  getColor: (fraction: number) => string,
): Raster {
  const { tileCount, tileHeight, tileWidth, strides, imageLayout } = layout;
  const palette = Array.from({ length: 256 }, (_, level) => parseCssColor(getColor(level / 255)));
  const getLevel = (value: number) =>
    range[0] === range[1]
      ? 0
      : Math.min(Math.max(Math.round(((value - range[0]) / (range[1] - range[0])) * 255), 0), 255);
  let [sum, count] = [0, 0];
  for (let block = 0; block < low.length; block++) {
    if (Number.isNaN(low[block])) continue;
    sum += getLevel(low[block]) + getLevel(high[block]);
    count += 2;
  }
  const meanLevel = sum / count;
  const channelStride = imageLayout.color === null ? 0 : strides[imageLayout.color];
  const getMidpointLevel = (block: number) => getLevel(low[block] / 2 + high[block] / 2);
  const pixels = new Uint8ClampedArray(tileCount * tileHeight * tileWidth * 4);
  const nonFiniteCells: Raster["nonFiniteCells"] = [];
  let pixelOffset = -4;
  for (let tile = 0; tile < tileCount; tile++) {
    const [firstBlock] = layout.getCellBlocks(layout.getBlockIndices(tile, 0, 0));
    for (let y = 0; y < tileHeight; y++) {
      for (let x = 0; x < tileWidth; x++) {
        const block = firstBlock + y * strides[imageLayout.y] + x * strides[imageLayout.x];
        const cellFlags = flags[block] | flags[block + channelStride] | flags[block + 2 * channelStride];
        pixelOffset += 4;
        if (!(cellFlags & HealthFlag.observed)) continue;
        const [lowLevel, highLevel] = [getLevel(low[block]), getLevel(high[block])];
        let pixelColor = palette[highLevel - meanLevel >= meanLevel - lowLevel ? highLevel : lowLevel];
        if (cellFlags & NON_FINITE_FLAGS) {
          pixelColor = NON_FINITE_COLORS[getMostSevereKind(cellFlags)];
          nonFiniteCells.push({ tile, y, x, kind: getMostSevereKind(cellFlags) });
        } else if (channelStride)
          pixelColor = [
            getMidpointLevel(block),
            getMidpointLevel(block + channelStride),
            getMidpointLevel(block + 2 * channelStride),
          ];
        pixels[pixelOffset] = pixelColor[0];
        pixels[pixelOffset + 1] = pixelColor[1];
        pixels[pixelOffset + 2] = pixelColor[2];
        pixels[pixelOffset + 3] = 255;
      }
    }
  }
  return { pixels, nonFiniteCells, hasGaps: flags.some((cellFlags) => !(cellFlags & HealthFlag.observed)) };
}
