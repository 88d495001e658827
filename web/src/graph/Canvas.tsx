import { memo, useMemo } from "react";
import { getNodeName } from "../lib/format";
import { useQuery } from "../state/query";
import { useDisplayedRecording } from "../state/recording";
import { useStatistics } from "../state/statistics";
import { useView } from "../state/view";
import { GraphBox } from "./GraphBox";
import type { GraphItem } from "./items";
import { buildEdgePath, type LayoutBox } from "./layout";
import type { NodeHealth } from "./nodeHealth";
import { MAX_REPORTS_PER_BOX, ReportLine, StatisticsLine } from "./ScopeLines";
import type { Scene } from "./useScene";

interface CanvasProps {
  scene: Scene;
  boxes: LayoutBox[];
  getNodeHealth: (id: string) => NodeHealth | null;
  /** The nodes of an explained path. */
  path: ReadonlySet<number>;
  withStatistics: boolean;
  onToggle: (box: LayoutBox) => void;
}

/** Draw the visible `boxes` of `scene` and its edges, with the state of their tensors at the cursor. */
export const Canvas = memo(function Canvas({
  scene,
  boxes,
  getNodeHealth,
  path,
  withStatistics,
  onToggle,
}: CanvasProps) {
  const { frame, watches } = useDisplayedRecording();
  const { graph, items } = scene;
  const node = useView((view) => view.node);
  const scope = useView((view) => view.scope);
  const selectedId = node ? `op:${node}` : scope;
  const currentNode = graph.findNode(getNodeName(watches.list[frame.current]?.tensor ?? ""));
  const getItem = (id: string) => items.get(id) as GraphItem;

  const runGraphs = frame.kinds.length > 1 ? frame.kinds[frame.kind]?.kind.graphs : undefined;
  const executedNodes = useQuery(
    "members",
    runGraphs ? { graphs: runGraphs } : null,
    frame.graph_version,
  ).data;
  const scopes = boxes.flatMap(({ id }) => (getItem(id).kind === "scope" ? [id] : []));
  const { statistics } = useStatistics(withStatistics ? scopes : []);
  const reportsByScope = Map.groupBy(frame.reports, (report) => report.scope);

  const highlightedIds = useMemo(
    () =>
      new Set(
        path.size
          ? [...items.values()]
              .filter(({ nodes }) => nodes.some((member) => path.has(member)))
              .map(({ id }) => id)
          : [],
      ),
    [items, path],
  );
  const edgePaths = useMemo(() => {
    const routesByKind = Map.groupBy(scene.edgeRoutes, ({ from, to, secondary }) => {
      if (highlightedIds.has(from) && highlightedIds.has(to)) return "highlighted";
      return from === selectedId || to === selectedId ? "selected" : secondary ? "hidden" : "plain";
    });
    return (["plain", "selected", "highlighted"] as const).flatMap((kind) =>
      (routesByKind.get(kind) ?? []).map(({ from, to, points, secondary }) => (
        <path
          key={`${from} ${to}`}
          className={`edge ${kind} ${secondary ? "secondary-edge" : ""}`}
          d={buildEdgePath(points)}
          markerEnd="url(#arrow)"
        />
      )),
    );
  }, [scene, highlightedIds, selectedId]);

  const renderBox = (box: LayoutBox) => {
    const item = getItem(box.id);
    const containsNode = (member?: number) =>
      !box.open && member !== undefined && item.nodes.includes(member);
    const states = Object.entries({
      selected: box.id === selectedId || containsNode(graph.findNode(node)),
      current: containsNode(currentNode),
      highlighted: highlightedIds.has(box.id),
      "not-executed": executedNodes && !item.nodes.some((member) => executedNodes[member]),
    }).flatMap(([state, applies]) => (applies ? [state] : []));
    const isScope = item.kind === "scope";
    return (
      <GraphBox
        key={box.id}
        graph={graph}
        item={item}
        box={box}
        nodeHealth={getNodeHealth(box.id)}
        states={states}
        onToggle={onToggle}
      >
        {isScope && withStatistics && <StatisticsLine statistics={statistics.get(box.id)} />}
        {isScope &&
          reportsByScope
            .get(box.id)
            ?.slice(0, MAX_REPORTS_PER_BOX)
            .map((report) => <ReportLine key={report.name} report={report} run={frame.run} />)}
      </GraphBox>
    );
  };

  return (
    <>
      {boxes.map(renderBox)}
      <svg className="edges" width={scene.width} height={scene.height} aria-hidden="true">
        <marker
          id="arrow"
          viewBox="0 0 6 6"
          refX="5.5"
          refY="3"
          markerWidth="6"
          markerHeight="6"
          markerUnits="userSpaceOnUse"
          orient="auto"
        >
          <path d="M0,0L6,3L0,6z" fill="context-stroke" />
        </marker>
        {edgePaths}
      </svg>
    </>
  );
});
