/** Lays out nested boxes, one group at a time. This module runs in a web worker. */

import dagre from "@dagrejs/dagre";
import type { ChildEdge } from "./items";

export interface LayoutNode {
  id: string;
  width: number;
  height: number;
  /** The contents of an expanded group. `width` and `height` are then its minimum size. */
  contents?: { children: LayoutNode[]; edges: ChildEdge[]; secondary: ChildEdge[] };
}

type Coordinates = [number, number];

export interface Rect {
  x: number;
  y: number;
  width: number;
  height: number;
}

export type Size = Pick<Rect, "width" | "height">;

export interface LayoutBox extends Rect {
  id: string;
  open: boolean;
}

export interface EdgeRoute {
  from: string;
  to: string;
  points: Coordinates[];
  /**
   * Whether the edge was excluded from the layout. It is then drawn only if it is selected or highlighted.
   */
  secondary: boolean;
}

/** The positions of boxes and edges. Boxes are ordered outermost first. */
export interface GraphLayout {
  width: number;
  height: number;
  boxes: LayoutBox[];
  edgeRoutes: EdgeRoute[];
}

const PADDING = 12;
const GAP = 16;
const MAX_LONG_EDGE_COUNT = 4;

/**
 * Return the long `edges` of high-degree nodes, such as those from every layer to an optimizer, which would
 * obscure the model.
 */
function findHubEdges(count: number, edges: ChildEdge[]): Set<ChildEdge> {
  const longEdges = edges.filter(([from, to]) => Math.abs(to - from) > 2);
  const longEdgeDegrees = new Array<number>(count).fill(0);
  const degrees = new Array<number>(count).fill(0);
  for (const end of longEdges.flat()) longEdgeDegrees[end]++;
  for (const end of edges.flat()) degrees[end]++;
  const secondary = new Set<ChildEdge>();
  for (const edge of longEdges.toSorted((a, b) => Math.abs(b[1] - b[0]) - Math.abs(a[1] - a[0]))) {
    if (
      !edge.some((end) => longEdgeDegrees[end] > MAX_LONG_EDGE_COUNT) ||
      edge.some((end) => degrees[end] === 1)
    )
      continue;
    secondary.add(edge);
    for (const end of edge) degrees[end]--;
  }
  return secondary;
}

function arrangeChildren(sizes: Size[], edges: ChildEdge[], secondaryEdges: ChildEdge[]) {
  const secondary = findHubEdges(sizes.length, edges).union(new Set(secondaryEdges));
  const graph = new dagre.graphlib.Graph().setGraph({ nodesep: GAP, edgesep: 8, ranksep: 20 });
  const connectedChildren = new Set(edges.flat());
  for (const [i, size] of sizes.entries()) if (connectedChildren.has(i)) graph.setNode(`n${i}`, { ...size });
  for (const edge of edges) if (!secondary.has(edge)) graph.setEdge(`n${edge[0]}`, `n${edge[1]}`, {});
  if (connectedChildren.size) dagre.layout(graph);
  let width = connectedChildren.size ? (graph.graph().width ?? 0) : 0;
  let height = connectedChildren.size ? (graph.graph().height ?? 0) : 0;

  // Unconnected boxes would form a single very long row, so they are wrapped below the others.
  const maxRowWidth = Math.max(width, 520, Math.sqrt(sizes.length - connectedChildren.size) * 130);
  const nextPosition = { x: 0, y: height && height + GAP };
  const rects = sizes.map((size, i): Rect => {
    if (connectedChildren.has(i)) {
      const { x, y } = graph.node(`n${i}`);
      return { ...size, x: x - size.width / 2, y: y - size.height / 2 };
    }
    if (nextPosition.x && nextPosition.x + size.width > maxRowWidth)
      Object.assign(nextPosition, { x: 0, y: height + GAP });
    const rect = { ...size, ...nextPosition };
    nextPosition.x += size.width + GAP;
    width = Math.max(width, rect.x + size.width);
    height = Math.max(height, rect.y + size.height);
    return rect;
  });

  const routes = [...edges, ...secondaryEdges].map((edge) => {
    const [from, to] = [rects[edge[0]], rects[edge[1]]];
    const bends: Coordinates[] = secondary.has(edge)
      ? []
      : graph
          .edge(`n${edge[0]}`, `n${edge[1]}`)
          .points.slice(1, -1)
          .map(({ x, y }: Rect) => [x, y]);
    const isDownward = to.y >= from.y;
    const getPortPosition = (
      rect: Rect,
      isBottom: boolean,
      nextPoint: Coordinates | undefined,
    ): Coordinates => {
      const center = rect.x + rect.width / 2;
      const maxOffset = rect.width * 0.35;
      const x = center + Math.min(Math.max((nextPoint?.[0] ?? center) - center, -maxOffset), maxOffset);
      return [x, rect.y + (isBottom ? rect.height : 0)];
    };
    return {
      edge,
      secondary: secondary.has(edge),
      points: [
        getPortPosition(from, isDownward, bends[0]),
        ...bends,
        getPortPosition(to, !isDownward, bends.at(-1)),
      ],
    };
  });
  return { width, height, rects, routes };
}

/**
 * Cached arrangements. Expanding one group leaves most others unchanged, and a model's layers are often
 * identical.
 */
const arrangementCache = new Map<string, ReturnType<typeof arrangeChildren>>();

function translateLayout(
  layout: GraphLayout,
  dx: number,
  dy: number,
): Pick<GraphLayout, "boxes" | "edgeRoutes"> {
  return {
    boxes: layout.boxes.map((box) => ({ ...box, x: box.x + dx, y: box.y + dy })),
    edgeRoutes: layout.edgeRoutes.map((route) => ({
      ...route,
      points: route.points.map(([x, y]): Coordinates => [x + dx, y + dy]),
    })),
  };
}

function layOutNode(node: LayoutNode): GraphLayout {
  const { id } = node;
  const inner = node.contents && layOutGroup(node.contents);
  const width = Math.max(node.width, inner ? inner.width + 2 * PADDING : 0);
  const height = node.height + (inner ? inner.height + PADDING : 0);
  const { boxes, edgeRoutes } = inner
    ? translateLayout(inner, (width - inner.width) / 2, node.height)
    : { boxes: [], edgeRoutes: [] };
  return { width, height, boxes: [{ id, x: 0, y: 0, width, height, open: !!inner }, ...boxes], edgeRoutes };
}

/** Lay out the `children` of a group, and recursively those of its expanded descendants. */
export function layOutGroup({
  children,
  edges,
  secondary,
}: NonNullable<LayoutNode["contents"]>): GraphLayout {
  const childLayouts = children.map(layOutNode);
  const sizes = childLayouts.map(({ width, height }) => ({ width, height }));
  const key = JSON.stringify([sizes, edges, secondary]);
  const { width, height, rects, routes } =
    arrangementCache.get(key) ?? arrangeChildren(sizes, edges, secondary);
  if (arrangementCache.size > 2000) arrangementCache.clear();
  arrangementCache.set(key, { width, height, rects, routes });
  const translatedLayouts = childLayouts.map((childLayout, i) =>
    translateLayout(childLayout, rects[i].x, rects[i].y),
  );
  const groupRoutes = routes.map(({ edge, ...route }) => ({
    from: children[edge[0]].id,
    to: children[edge[1]].id,
    ...route,
  }));
  return {
    width,
    height,
    boxes: translatedLayouts.flatMap(({ boxes }) => boxes),
    edgeRoutes: [...groupRoutes, ...translatedLayouts.flatMap(({ edgeRoutes }) => edgeRoutes)],
  };
}

/** Return a smooth SVG path through `points` that starts and ends vertically. */
export function buildEdgePath(points: Coordinates[]): string {
  const [start, ...rest] = points;
  const curves = rest.map(([x, y], i) => {
    const [fromX, fromY] = points[i];
    const center = (fromY + y) / 2;
    return `C${fromX},${center} ${x},${center} ${x},${y}`;
  });
  return `M${start}${curves.join("")}`;
}
