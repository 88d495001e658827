/** Groups the ops of a graph into a hierarchy in which each level is small enough to read. */

import { greatest, group, sum } from "d3-array";
import { NodeFlag } from "../api/generated";
import { formatCount, formatInteger } from "../lib/format";
import type { Graph } from "../lib/graph";
import { getRelativeName, type ScopeTree } from "../lib/scopes";

export interface GraphItem {
  id: string;
  /**
   * A series groups repeated siblings. A range groups consecutive siblings of a group that is too large to
   * lay out.
   */
  kind: "op" | "scope" | "series" | "range";
  label: string;
  /** The full name of an op or scope, or else the label. */
  name: string;
  nodes: number[];
  /** The item's position in execution order. */
  rank: number;
  /** Whether the item belongs to the backward pass or the optimizer rather than the model. */
  backward: boolean;
  scope?: ScopeTree;
  members?: GraphItem[];
}

/** The indices of an edge's source and target among a group's children. */
export type ChildEdge = [number, number];

export interface GroupLevel {
  children: GraphItem[];
  edges: ChildEdge[];
  /** Edges between the model and its backward pass that are excluded from the layout. */
  secondary: ChildEdge[];
}

const MAX_CHILD_COUNT = 64;
const MIN_SERIES_LENGTH = 12;
const MAX_INLINED_NODE_COUNT = 4;
const MAX_UNGROUPED_COUNT = 12;
const MIN_OP_SEQUENCE_LENGTH = 4;
const MAX_INITIAL_ITEM_COUNT = 32;
const MAX_RANGE_COUNT = 20;
const RANGE_SIZES = [10, 25, 100, 250, 1000, 2500, 10_000, 25_000, 100_000, 250_000];

/** Format the op count of an item, preceded by the repeat count of a series. */
export function formatItemSize({ kind, nodes, members }: GraphItem): string {
  return `${kind === "series" ? `×${formatInteger(members?.length ?? 0)}, ` : ""}${formatCount(nodes.length, "op")}`;
}

function createOpItem(graph: Graph, node: number, parentPath: string): GraphItem {
  const name = graph.names[node];
  return {
    id: `op:${name}`,
    kind: "op",
    label: getRelativeName(name, parentPath),
    name,
    nodes: [node],
    rank: graph.rank[node],
    backward: graph.isBackward(node),
  };
}

/**
 * Return the rank at which the forward computation of `nodes` ends, ignoring weights and gradients where
 * possible.
 */
function computeScopeRank(graph: Graph, nodes: number[]): number {
  const { rank } = graph;
  let maxRank = 0;
  for (const node of nodes) {
    const isAuxiliary = graph.hasFlag(node, NodeFlag.weight) || graph.isBackward(node);
    const priority = isAuxiliary ? 0 : graph.hasFlag(node, NodeFlag.differentiated) ? 2 : 1;
    maxRank = Math.max(maxRank, rank[node] + priority * rank.length);
  }
  return maxRank % rank.length;
}

/** Create the item for `scope` of `graph`. */
export function createScopeItem(graph: Graph, scope: ScopeTree): GraphItem {
  const { path, nodes } = scope;
  // PyTorch names the modules of a list by index, which is meaningless without the name of the list.
  const label = /^\d+$/.test(scope.label) ? path.split("/").slice(-2).join("/") : scope.label;
  const backward =
    !nodes.some((node) => graph.hasFlag(node, NodeFlag.differentiated)) &&
    nodes.filter((node) => graph.isBackward(node)).length * 4 >= nodes.length;
  return {
    id: path,
    kind: "scope",
    label,
    name: path,
    nodes,
    rank: computeScopeRank(graph, nodes),
    backward,
    scope,
  };
}

function sortByExecutionOrder(graph: Graph, items: GraphItem[]): GraphItem[] {
  return items.sort(
    (a, b) => a.rank - b.rank + (Number(a.backward) - Number(b.backward)) * graph.names.length,
  );
}

function createGroupItem(kind: "series" | "range", id: string, members: GraphItem[]): GraphItem {
  const getBoundaryLabel = (item: GraphItem, end: 0 | -1): string =>
    item.members ? getBoundaryLabel(item.members.at(end) as GraphItem, end) : item.label;
  const label = `${getBoundaryLabel(members[0], 0)} … ${getBoundaryLabel(members[members.length - 1], -1)}`;
  return {
    id,
    kind,
    label,
    name: label,
    nodes: members.flatMap(({ nodes }) => nodes),
    rank: members[0].rank,
    backward: members.every(({ backward }) => backward),
    members,
  };
}

/** Group the `items` whose labels differ only in their numbers. */
function groupSeries(graph: Graph, parent: GraphItem, items: GraphItem[]): GraphItem[] {
  const getSeriesKey = (item: GraphItem) =>
    `${item.kind}:${item.label.replace(/(_\d+)+$/, "").replace(/\d+/g, "#")}`;
  const indexByItem = new Map(items.map((item, index) => [item, index]));
  const isOverLimit = items.length > MAX_CHILD_COUNT;
  const groupedItems = [...group(items, getSeriesKey)].flatMap(([key, members]) => {
    const isOnlySeries = members.length === items.length;
    if (members.length < MIN_SERIES_LENGTH || (!isOverLimit && (isOnlySeries || members[0].kind === "op")))
      return members;
    // Interleaved ops, as in add, mul, add, mul, are easier to read in execution order.
    const span = (indexByItem.get(members[members.length - 1]) ?? 0) - (indexByItem.get(members[0]) ?? 0) + 1;
    if (members[0].kind === "op" && span > members.length * 1.25) return members;
    return [createGroupItem("series", `${parent.id}|${key}`, members)];
  });
  return sortByExecutionOrder(graph, groupedItems);
}

/**
 * Group each sequence of consecutive ops in `items`, if `parent` consists mostly of modules that they would
 * obscure.
 */
function groupOpSequences(graph: Graph, parent: GraphItem, items: GraphItem[]): GraphItem[] {
  const modules = items.filter(({ kind, backward }) => kind !== "op" && !backward);
  const modulesDominate = sum(modules, ({ nodes }) => nodes.length) * 4 >= parent.nodes.length * 3;
  if (items.length <= MAX_UNGROUPED_COUNT || modules.length < 2 || !modulesDominate) return items;
  const isGroupableOp = ({ kind, nodes }: GraphItem) =>
    kind === "op" && !graph.hasFlag(nodes[0], NodeFlag.feed);
  const sequences: GraphItem[][] = [];
  for (const item of items) {
    const lastSequence = sequences.at(-1);
    if (
      lastSequence &&
      isGroupableOp(lastSequence[0]) &&
      isGroupableOp(item) &&
      lastSequence[0].backward === item.backward
    )
      lastSequence.push(item);
    else sequences.push([item]);
  }
  return sequences.flatMap((sequence) =>
    sequence.length < MIN_OP_SEQUENCE_LENGTH
      ? sequence
      : [createGroupItem("range", `${parent.id}|${sequence[0].id}`, sequence)],
  );
}

/** Split `items` into ranges of equal size, if there are more than `MAX_CHILD_COUNT`. */
function splitIntoRanges(parent: GraphItem, items: GraphItem[]): GraphItem[] {
  if (items.length <= MAX_CHILD_COUNT) return items;
  const size = RANGE_SIZES.find((size) => size * MAX_RANGE_COUNT >= items.length) ?? items.length / 2;
  const ranges = [];
  for (let start = 0; start < items.length; start += size) {
    const members = items.slice(start, start + size);
    ranges.push(members.length > 1 ? createGroupItem("range", `${parent.id}|${start}`, members) : members[0]);
  }
  return ranges;
}

/** Return whether a scope holds only an op and its constants, as TensorFlow creates for `add` and `add/y`. */
function isSingleOpScope(graph: Graph, { scopes, directNodes, path }: ScopeTree): boolean {
  return (
    !scopes.length &&
    directNodes.length <= MAX_INLINED_NODE_COUNT &&
    directNodes.some((node) => graph.names[node] === path)
  );
}

function buildChildren(graph: Graph, item: GraphItem): GraphItem[] {
  if (!item.scope) return splitIntoRanges(item, item.members ?? []);
  const { scopes, directNodes, path } = item.scope;
  const createOpItems = (nodes: number[]) => nodes.map((node) => createOpItem(graph, node, path));
  const items = [
    ...scopes.flatMap((scope) =>
      isSingleOpScope(graph, scope) ? createOpItems(scope.directNodes) : createScopeItem(graph, scope),
    ),
    ...createOpItems(directNodes),
  ];
  return splitIntoRanges(
    item,
    groupOpSequences(graph, item, groupSeries(graph, item, sortByExecutionOrder(graph, items))),
  );
}

/** Return the edges among `children`, split into those that determine the layout and the secondary ones. */
function buildEdges(graph: Graph, children: GraphItem[]): Omit<GroupLevel, "children"> {
  const childIndexByNode = new Int32Array(graph.names.length).fill(-1);
  for (const [index, child] of children.entries())
    for (const node of child.nodes) childIndexByNode[node] = index;
  const childCount = children.length;
  const [primaryEdges, crossPassEdges] = [new Set<number>(), new Set<number>()];
  const { input_starts: starts, input_nodes: inputs } = graph.columns;
  for (const [to, child] of children.entries()) {
    for (const node of child.nodes) {
      for (let i = starts[node]; i < starts[node + 1]; i++) {
        const from = childIndexByNode[inputs[i]];
        if (from < 0 || from === to) continue;
        const isSamePass = children[from].backward
          ? child.backward
          : !child.backward && !graph.isBackward(node) && !graph.isBackward(inputs[i]);
        (isSamePass ? primaryEdges : crossPassEdges).add(from * childCount + to);
      }
    }
  }
  const decodeEdge = (edge: number): ChildEdge => [Math.floor(edge / childCount), edge % childCount];
  const edges = [...primaryEdges].map(decodeEdge);
  const [connectedChildren, childrenWithInput] = [new Set(edges.flat()), new Set(edges.map(([, to]) => to))];
  const secondary: ChildEdge[] = [];
  // Position the backward pass below the last model item that it reads, and give every box at least one edge.
  for (const [from, to] of [...crossPassEdges].sort((a, b) => b - a).map(decodeEdge)) {
    if (
      from < to &&
      ((children[to].backward && !childrenWithInput.has(to)) || !connectedChildren.has(from))
    ) {
      edges.push([from, to]);
      connectedChildren.add(from).add(to);
      childrenWithInput.add(to);
    } else if (!primaryEdges.has(to * childCount + from) && !primaryEdges.has(from * childCount + to))
      secondary.push([from, to]);
  }
  return { edges, secondary };
}

const levelCache = new WeakMap<GraphItem, GroupLevel>();

/** Return the children and edges of the group `item`, which are computed on first use and cached. */
export function getLevel(graph: Graph, item: GraphItem): GroupLevel {
  let level = levelCache.get(item);
  if (!level) {
    const children = buildChildren(graph, item);
    level = { children, ...buildEdges(graph, children) };
    levelCache.set(item, level);
  }
  return level;
}

/**
 * Return the items from a child of `root` down to the item of `node`, or none if `root` does not contain it.
 */
export function findItemPath(graph: Graph, root: GraphItem, node: number): GraphItem[] {
  const path = [];
  let item: GraphItem | undefined = root;
  while (item && item.kind !== "op") {
    item = getLevel(graph, item).children.find(({ nodes }) => nodes.includes(node));
    if (item) path.push(item);
  }
  return path;
}

/**
 * Return the IDs of the groups that enclose most of the model, so that the initial view shows its layers. The
 * model is the trained weights, or all nodes if there are none. A series stays collapsed.
 */
export function getInitiallyOpenGroups(graph: Graph, root: GraphItem): Set<string> {
  const countTrainedWeights = ({ nodes }: GraphItem) =>
    nodes.filter((node) => graph.hasFlag(node, NodeFlag.trained)).length;
  const getSize =
    countTrainedWeights(root) > 2 ? countTrainedWeights : ({ nodes }: GraphItem) => nodes.length;
  const open = new Set<string>();
  let { children } = getLevel(graph, root);
  for (let visibleCount = children.length; ;) {
    const largest = greatest(children, getSize);
    if (largest?.kind !== "scope" || getSize(largest) * 3 < getSize(root) * 2) return open;
    const isOverLimit = visibleCount > 3;
    ({ children } = getLevel(graph, largest));
    visibleCount += children.length - 1;
    if (isOverLimit && visibleCount > MAX_INITIAL_ITEM_COUNT) return open;
    open.add(largest.id);
  }
}
