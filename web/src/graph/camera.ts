/** Computes the pan and zoom of the graph explorer. */

import { least, median } from "d3-array";
import type { Rect, Size } from "./layout";

/** A transform that draws the graph point (px, py) at (x + k * px, y + k * py). */
export interface Camera {
  x: number;
  y: number;
  k: number;
}

const MARGIN = 20;
const MIN_READABLE_SCALE = 0.85;

/** Return a camera with scale `k` that centers `point` in `pane`. */
export function centerCamera(point: { x: number; y: number }, k: number, pane: Size): Camera {
  return { k, x: pane.width / 2 - point.x * k, y: pane.height / 2 - point.y * k };
}

/** Return the center of `rect`. */
export function getCenter(rect: Rect) {
  return { x: rect.x + rect.width / 2, y: rect.y + rect.height / 2 };
}

/** Return a camera that fits all of `graph` in `pane`, at a scale of at most 1. */
export function fitCamera(graph: Size, pane: Size): Camera {
  const k = Math.min((pane.width - 2 * MARGIN) / graph.width, (pane.height - 2 * MARGIN) / graph.height, 1);
  return centerCamera({ x: graph.width / 2, y: graph.height / 2 }, Math.max(k, 0.01), pane);
}

/**
 * Return a camera that fits `graph` if that is readable. Otherwise show the first of `modules`, or the top of
 * the graph, at a readable scale.
 */
export function getInitialCamera(graph: Size & { boxes: Rect[] }, modules: Rect[], pane: Size): Camera {
  const fittedCamera = fitCamera(graph, pane);
  if (fittedCamera.k >= MIN_READABLE_SCALE) return fittedCamera;
  const visibleHeight = pane.height / MIN_READABLE_SCALE;
  const firstModule = least(modules, (box) => box.y);
  const top =
    firstModule && firstModule.y > visibleHeight / 2
      ? Math.min(firstModule.y - visibleHeight / 4, graph.height - visibleHeight + 2 * MARGIN)
      : 0;
  const visibleBoxes = (firstModule ? modules : graph.boxes).filter((box) => box.y < top + visibleHeight);
  const fitsHorizontally = graph.width * MIN_READABLE_SCALE <= pane.width;
  const x = fitsHorizontally ? graph.width / 2 : (median(visibleBoxes, (box) => getCenter(box).x) ?? 0);
  const centeredCamera = centerCamera({ x, y: graph.height / 2 }, MIN_READABLE_SCALE, pane);
  return { ...centeredCamera, y: Math.max(centeredCamera.y, MARGIN - top * MIN_READABLE_SCALE) };
}

/** Return the area of the graph that a camera shows in `pane`. */
export function getVisibleRect({ x, y, k }: Camera, pane: Size): Rect {
  return { x: -x / k, y: -y / k, width: pane.width / k, height: pane.height / k };
}

/** Return whether the rectangles `a` and `b` intersect. */
export function rectsOverlap(a: Rect, b: Rect): boolean {
  return a.x < b.x + b.width && b.x < a.x + a.width && a.y < b.y + b.height && b.y < a.y + a.height;
}

/**
 * Return a camera that shows `box`. If `camera` already shows it readably, return that, so that stepping does
 * not move the view.
 */
export function revealBox(box: Rect, camera: Camera, pane: Size): Camera {
  const visibleArea = getVisibleRect(camera, pane);
  const isInside = (start: number, size: number, visibleStart: number, visibleSize: number) =>
    start >= visibleStart + MARGIN && start + size <= visibleStart + visibleSize - MARGIN;
  const isFullyVisible =
    isInside(box.x, box.width, visibleArea.x, visibleArea.width) &&
    isInside(box.y, box.height, visibleArea.y, visibleArea.height);
  return isFullyVisible && camera.k >= MIN_READABLE_SCALE
    ? camera
    : centerCamera(getCenter(box), Math.max(camera.k, MIN_READABLE_SCALE), pane);
}

/** Return a camera that shows `box`, and as much of `relatedBoxes` as fits around it. */
export function revealBoxWithContext(box: Rect, relatedBoxes: Rect[], pane: Size): Camera {
  const visibleArea = getVisibleRect({ x: 0, y: 0, k: MIN_READABLE_SCALE }, pane);
  const computeCenter = (start: "x" | "y", size: "width" | "height") => {
    const from = Math.min(...relatedBoxes.map((other) => other[start]));
    const to = Math.max(...relatedBoxes.map((other) => other[start] + other[size]));
    const maxOffset = Math.max((visibleArea[size] - box[size]) / 2 - 4 * MARGIN, 0);
    return Math.min(
      Math.max((from + to) / 2, getCenter(box)[start] - maxOffset),
      getCenter(box)[start] + maxOffset,
    );
  };
  return centerCamera(
    { x: computeCenter("x", "width"), y: computeCenter("y", "height") },
    MIN_READABLE_SCALE,
    pane,
  );
}

/**
 * Return a camera that keeps a box's top center fixed on the screen when it moves from `previousRect` to
 * `currentRect`.
 */
export function anchorCamera(previousRect: Rect, currentRect: Rect, { x, y, k }: Camera): Camera {
  return {
    k,
    x: x + (getCenter(previousRect).x - getCenter(currentRect).x) * k,
    y: y + (previousRect.y - currentRect.y) * k,
  };
}
