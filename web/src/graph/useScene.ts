import { useEffect, useState } from "react";
import { getErrorMessage } from "../api/http";
import { formatOpType } from "../lib/format";
import type { Graph } from "../lib/graph";
import { createLatestOnlyQueue } from "../lib/latestOnly";
import { formatItemSize, type GraphItem, getLevel } from "./items";
import type { GraphLayout, LayoutNode } from "./layout";

export interface Scene extends GraphLayout {
  graph: Graph;
  items: Map<string, GraphItem>;
}

// Start the worker when the page loads, so that it is ready before the first graph arrives.
const worker = new Worker(new URL("./layout.worker.ts", import.meta.url), { type: "module" });
const submitJob = createLatestOnlyQueue();

function layOutInWorker(contents: LayoutNode["contents"]): Promise<GraphLayout> {
  return new Promise((resolve, reject) => {
    worker.onmessage = (event) => resolve(event.data);
    worker.onerror = (event) => reject(new Error(event.message));
    worker.postMessage(contents);
  });
}

const CHARACTER_WIDTH = 7.1;
const LINE_HEIGHT = 15;
const TITLE_HEIGHT = 26;
const MAX_BOX_WIDTH = 330;

/** Return the size that `GraphBox` needs for `item`. For an `open` group, this is the size of its heading. */
function estimateBoxSize(graph: Graph, item: GraphItem, open: boolean, extraLineCount: number) {
  const labelWidth = item.label.length * CHARACTER_WIDTH;
  const clampWidth = (...widths: number[]) => Math.round(Math.min(Math.max(...widths), MAX_BOX_WIDTH));
  if (item.kind !== "op") {
    const width = clampWidth(labelWidth + formatItemSize(item).length * 6.2 + 88, extraLineCount ? 212 : 0);
    return { width, height: TITLE_HEIGHT + extraLineCount * LINE_HEIGHT + (open ? 4 : 1) };
  }
  if (graph.isConstant(item.nodes[0])) return { width: clampWidth(labelWidth + 52), height: 20 };
  const opTypeWidth = formatOpType(item.label, graph.getOpType(item.nodes[0])).length * 6;
  return {
    width: clampWidth(labelWidth + 36, Math.min(opTypeWidth, 90) + 130),
    height: TITLE_HEIGHT + LINE_HEIGHT,
  };
}

/**
 * Return the layout of `graph` with the `open` groups expanded. `countExtraLines` returns the number of lines
 * below a box's title.
 */
export function useScene(
  graph: Graph,
  root: GraphItem,
  open: ReadonlySet<string>,
  countExtraLines: (item: GraphItem) => number,
) {
  const [state, setState] = useState<{ scene?: Scene; error?: string }>({});
  useEffect(() => {
    submitJob(async () => {
      const items = new Map<string, GraphItem>();
      function buildContents(group: GraphItem): LayoutNode["contents"] {
        const { children, ...edges } = getLevel(graph, group);
        return { children: children.map(buildLayoutNode), ...edges };
      }
      function buildLayoutNode(item: GraphItem): LayoutNode {
        const { id } = item;
        items.set(id, item);
        const isOpen = item.kind !== "op" && open.has(id);
        return {
          id,
          ...estimateBoxSize(graph, item, isOpen, countExtraLines(item)),
          contents: isOpen ? buildContents(item) : undefined,
        };
      }
      try {
        setState({ scene: { ...(await layOutInWorker(buildContents(root))), graph, items } });
      } catch (error) {
        setState({ error: `This group could not be laid out: ${getErrorMessage(error)}` });
      }
    });
  }, [graph, root, open, countExtraLines]);
  return state;
}
