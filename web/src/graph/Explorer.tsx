import { FoldVertical, Maximize, ZoomIn, ZoomOut } from "lucide-react";
import { useCallback, useEffect, useEffectEvent, useLayoutEffect, useMemo, useRef } from "react";
import { NodeFlag } from "../api/generated";
import { useExplainedPath } from "../explain/findings";
import { buildScopeTree, getFullScopeTree } from "../lib/scopes";
import { useDisplayedRecording } from "../state/recording";
import { excludeItems, setView, useReveal, useView } from "../state/view";
import { Button, ErrorMessage } from "../ui/controls";
import { useSize } from "../ui/useSize";
import { Breadcrumbs } from "./Breadcrumbs";
import { Canvas } from "./Canvas";
import {
  anchorCamera,
  centerCamera,
  fitCamera,
  getCenter,
  getInitialCamera,
  getVisibleRect,
  rectsOverlap,
  revealBox,
  revealBoxWithContext,
} from "./camera";
import { createScopeItem, findItemPath, type GraphItem, getInitiallyOpenGroups } from "./items";
import type { LayoutBox } from "./layout";
import { Minimap } from "./Minimap";
import { computeNodeHealth, type NodeHealth } from "./nodeHealth";
import { MAX_REPORTS_PER_BOX } from "./ScopeLines";
import { useCamera } from "./useCamera";
import { type Scene, useScene } from "./useScene";

// The rendered area extends past the viewport and snaps to this grid, so that panning rarely causes a render.
const CULLING_GRID_SIZE = 400;

/** Show the graph of one `device`, or of all devices if it is -1. */
export function GraphExplorer({ device }: { device: number }) {
  const { graph, watches, frame } = useDisplayedRecording();
  const expandedIds = useView((view) => view.open);
  const collapsedIds = useView((view) => view.folded);
  const revealCount = useReveal((state) => state.count);
  const [paneRef, pane] = useSize();
  const { ref, camera, moveCamera } = useCamera();

  const root = useMemo(() => {
    const isOnDevice = (node: number) => graph.columns.devices.indexes[node] === device;
    return createScopeItem(
      graph,
      device < 0 ? getFullScopeTree(graph) : buildScopeTree(graph, graph.listNodes().filter(isOnDevice)),
    );
  }, [graph, device]);
  const initiallyOpen = useMemo(() => getInitiallyOpenGroups(graph, root), [graph, root]);
  const open = useMemo(
    () => initiallyOpen.union(new Set(expandedIds)).difference(new Set(collapsedIds)),
    [initiallyOpen, expandedIds, collapsedIds],
  );

  const withStatistics =
    useMemo(() => graph.columns.flags.some((flags) => flags & NodeFlag.weight), [graph]) &&
    watches.list.length > 0;
  const reportScopes = JSON.stringify(frame.reports.map(({ scope }) => scope));
  const countExtraLines = useMemo(() => {
    const reports = Map.groupBy<string, string>(JSON.parse(reportScopes), (scope) => scope);
    return ({ kind, id }: GraphItem) =>
      kind === "scope"
        ? Number(withStatistics) + Math.min(reports.get(id)?.length ?? 0, MAX_REPORTS_PER_BOX)
        : 0;
  }, [reportScopes, withStatistics]);
  const path = useExplainedPath(graph);
  const { scene, error } = useScene(graph, root, open, countExtraLines);

  // The camera's task after the next layout: keep one box fixed on the screen, or reveal one.
  const cameraTarget = useRef<{ anchorId?: string; revealId?: string }>({});
  const renderedScene = useRef<Scene>(undefined);
  const updateCamera = useEffectEvent(() => {
    if (!scene || !pane.width) return;
    const findBox = (searchedScene: Scene | undefined, id?: string) =>
      searchedScene?.boxes.find((box) => box.id === id);
    const visibleArea = getVisibleRect(camera, pane);
    const anchorId =
      cameraTarget.current.anchorId ??
      renderedScene.current?.boxes.find(
        (box) => !box.open && rectsOverlap(box, visibleArea) && scene.items.has(box.id),
      )?.id;
    const [previousAnchor, currentAnchor, revealedBox] = [
      findBox(renderedScene.current, anchorId),
      findBox(scene, anchorId),
      findBox(scene, cameraTarget.current.revealId),
    ];
    const anchoredCamera =
      renderedScene.current === scene
        ? camera
        : previousAnchor && currentAnchor
          ? anchorCamera(previousAnchor, currentAnchor, camera)
          : getInitialCamera(
              scene,
              scene.boxes.filter(
                ({ id, open }) =>
                  !open && scene.items.get(id)?.kind !== "op" && !scene.items.get(id)?.backward,
              ),
              pane,
            );
    const highlightedBoxes = scene.boxes.filter(
      (box) => !box.open && scene.items.get(box.id)?.nodes.some((node) => path.has(node)),
    );
    moveCamera(
      revealedBox
        ? highlightedBoxes.includes(revealedBox)
          ? revealBoxWithContext(revealedBox, highlightedBoxes, pane)
          : revealBox(revealedBox, anchoredCamera, pane)
        : anchoredCamera,
    );
    cameraTarget.current = revealedBox ? {} : { revealId: cameraTarget.current.revealId };
    renderedScene.current = scene;
  });
  // Groups that were expanded only to reveal a node. They collapse again when the next node is revealed.
  const autoExpandedIds = useRef<string[]>([]);
  const revealSelection = useEffectEvent((expand: boolean) => {
    const groups = findItemPath(graph, root, graph.findNode(useView.getState().node) ?? -1);
    const ancestorIds = groups.slice(0, -1).map(({ id }) => id);
    const collapsedAncestors = ancestorIds.filter((id) => !open.has(id));
    cameraTarget.current = { revealId: (expand ? undefined : collapsedAncestors[0]) ?? groups.at(-1)?.id };
    const idsToCollapse = groups.length ? excludeItems(autoExpandedIds.current, ancestorIds) : [];
    if (!expand || !(collapsedAncestors.length || idsToCollapse.length)) return updateCamera();
    autoExpandedIds.current = [
      ...excludeItems(autoExpandedIds.current, idsToCollapse),
      ...collapsedAncestors,
    ];
    setView({
      open: [...excludeItems(expandedIds, idsToCollapse), ...collapsedAncestors],
      folded: excludeItems(collapsedIds, collapsedAncestors),
    });
  });
  useEffect(() => revealSelection(revealCount > 0), [revealCount]);
  const ready = pane.width > 0 && scene;
  useLayoutEffect(() => {
    if (ready) updateCamera();
  }, [ready]);

  const onToggle = useCallback(({ id, open: wasOpen }: LayoutBox) => {
    cameraTarget.current = { anchorId: id };
    autoExpandedIds.current = [];
    const { open, folded: collapsedIds } = useView.getState();
    setView(
      wasOpen
        ? { open: excludeItems(open, [id]), folded: [...collapsedIds, id] }
        : { open: [...open, id], folded: excludeItems(collapsedIds, [id]) },
    );
  }, []);

  const collapseAndReveal = (box: LayoutBox) => {
    onToggle(box);
    cameraTarget.current = { revealId: box.id };
  };

  const getNodeHealth = useMemo(() => {
    const cache = new Map<string, NodeHealth | null>();
    return (id: string) => {
      if (scene && !cache.has(id))
        cache.set(id, computeNodeHealth(scene.items.get(id) as GraphItem, scene.graph, watches, frame));
      return cache.get(id) ?? null;
    };
  }, [scene, watches, frame]);
  const hasNonFinite = useCallback((id: string) => !!getNodeHealth(id)?.nonFinite, [getNodeHealth]);

  const visibleArea = getVisibleRect(camera, pane);
  const [x, y, width, height] = [visibleArea.x, visibleArea.y, visibleArea.width, visibleArea.height].map(
    (length) => Math.floor(length / CULLING_GRID_SIZE) * CULLING_GRID_SIZE,
  );
  const boxes = useMemo(
    () =>
      scene?.boxes.filter((box) =>
        rectsOverlap(box, {
          x,
          y,
          width: width + 2 * CULLING_GRID_SIZE,
          height: height + 2 * CULLING_GRID_SIZE,
        }),
      ) ?? [],
    [scene, x, y, width, height],
  );
  const zoomCamera = (factor: number) =>
    moveCamera(centerCamera(getCenter(visibleArea), Math.min(Math.max(camera.k * factor, 0.01), 2.5), pane));
  const collapseAll = () => {
    renderedScene.current = undefined;
    setView({ open: [], folded: [] });
  };

  return (
    <div ref={paneRef} className="explorer">
      <div ref={ref} className="viewport">
        <div
          className={`graph-canvas ${camera.k < 0.35 ? "zoomed-out" : ""} ${path.size ? "explained" : ""}`}
          style={{
            transform: `translate(${Math.round(camera.x)}px,${Math.round(camera.y)}px) scale(${camera.k})`,
          }}
        >
          {scene && (
            <Canvas
              scene={scene}
              boxes={boxes}
              getNodeHealth={getNodeHealth}
              path={path}
              withStatistics={withStatistics}
              onToggle={onToggle}
            />
          )}
        </div>
      </div>
      {error && <ErrorMessage>{error}</ErrorMessage>}
      {scene && <Breadcrumbs scene={scene} visibleArea={visibleArea} onToggle={collapseAndReveal} />}
      <div className="graph-tools">
        <Button iconOnly icon={ZoomIn} label="Zoom in" shortcut="+" onClick={() => zoomCamera(1.4)} />
        <Button iconOnly icon={ZoomOut} label="Zoom out" shortcut="-" onClick={() => zoomCamera(1 / 1.4)} />
        <Button
          iconOnly
          icon={Maximize}
          label="Fit the graph"
          shortcut="F"
          onClick={() => scene && moveCamera(fitCamera(scene, pane))}
        />
        <Button iconOnly icon={FoldVertical} label="Collapse all" onClick={collapseAll} />
      </div>
      {scene && (
        <Minimap
          layout={scene}
          visibleArea={visibleArea}
          hasNonFinite={hasNonFinite}
          onMove={(point) => moveCamera(centerCamera(point, camera.k, pane))}
        />
      )}
    </div>
  );
}
