import type { FrameResponse, Health } from "../api/generated";
import { formatCount, formatShape } from "../lib/format";
import type { Graph } from "../lib/graph";
import { hasNonFinite, sumCounts } from "../lib/health";
import { getHealth, isNumeric, type LatestEntry, selectLatestEntry, type WatchList } from "../lib/snapshot";
import type { GraphItem } from "./items";

/** The state of a box's tensors at the cursor. */
export interface NodeHealth {
  health: Health | null;
  caption: string;
  shape: string;
  /** Whether none of the tensors was observed in the cursor's run. */
  stale: boolean;
  nonFinite: boolean;
}

const watchCache = new WeakMap<GraphItem, { watches: WatchList; watchIndices: number[] }>();

function getItemWatches(item: GraphItem, graph: Graph, watches: WatchList): number[] {
  let cached = watchCache.get(item);
  if (cached?.watches !== watches) {
    const watchIndices = watches.list.length
      ? item.nodes.flatMap((node) => watches.findByNode(graph.names[node]))
      : [];
    cached = { watches, watchIndices };
    watchCache.set(item, cached);
  }
  return cached.watchIndices;
}

/**
 * Aggregate the health of `item` over the newest run in which any of its tensors was observed, so that runs
 * are never mixed.
 */
export function computeNodeHealth(
  item: GraphItem,
  graph: Graph,
  watches: WatchList,
  frame: FrameResponse,
): NodeHealth | null {
  const { row, run } = frame.snapshot;
  const observedWatches = getItemWatches(item, graph, watches).filter((watch) => row[watch] >= 0);
  if (!observedWatches.length) return null;
  const newestRun = observedWatches.reduce((latest, watch) => Math.max(latest, run[watch]), 0);
  const currentWatches = observedWatches.filter((watch) => run[watch] === newestRun);
  const isSingleTensor = item.kind === "op" && currentWatches.length === 1;
  const entry = item.kind === "op" ? selectLatestEntry(frame, currentWatches) : null;
  const health = isSingleTensor
    ? (entry as LatestEntry).health
    : sumCounts(currentWatches.map((watch) => getHealth(frame, watch)));
  const stale = newestRun < frame.run;
  return {
    health: isSingleTensor && !isNumeric(entry as LatestEntry) ? null : health,
    caption: isSingleTensor
      ? `run ${newestRun}`
      : `${formatCount(currentWatches.length, "tensor")} in run ${newestRun}`,
    shape: entry ? formatShape(entry.shape).replaceAll(", ", ",") : "",
    stale,
    nonFinite: !stale && !!health && hasNonFinite(health),
  };
}
