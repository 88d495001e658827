import { type PointerEvent, useMemo } from "react";
import type { GraphLayout, Rect } from "./layout";

const MAX_SIZE = 116;
const MIN_SIZE = 44;

interface MinimapProps {
  layout: GraphLayout;
  visibleArea: Rect;
  hasNonFinite: (id: string) => boolean;
  onMove: (point: { x: number; y: number }) => void;
}

/**
 * Draw an overview of `layout` with the `visibleArea` outlined. Dragging calls `onMove` with graph
 * coordinates.
 */
export function Minimap({ layout, visibleArea, hasNonFinite, onMove }: MinimapProps) {
  const scale = Math.min(MAX_SIZE / Math.max(layout.width, layout.height), 0.14);
  const onPointerEvent = (event: PointerEvent<SVGSVGElement>) => {
    if (event.buttons !== 1) return;
    event.currentTarget.setPointerCapture(event.pointerId);
    const { left, top, width, height } = event.currentTarget.getBoundingClientRect();
    onMove({
      x: ((event.clientX - left) / width) * layout.width,
      y: ((event.clientY - top) / height) * layout.height,
    });
  };
  const shapes = useMemo(() => {
    const boxes = Object.groupBy(layout.boxes, (box) =>
      box.open ? "open" : hasNonFinite(box.id) ? "non-finite" : "box",
    );
    return (["open", "box", "non-finite"] as const).map((kind) => (
      <path
        key={kind}
        className={`minimap-${kind}`}
        d={boxes[kind]?.map((box) => `M${box.x},${box.y}h${box.width}v${box.height}h${-box.width}z`).join("")}
      />
    ));
  }, [layout, hasNonFinite]);
  return (
    <svg
      className="minimap"
      role="img"
      aria-label="Minimap"
      width={Math.max(layout.width * scale, MIN_SIZE)}
      height={Math.max(layout.height * scale, MIN_SIZE)}
      viewBox={`0 0 ${layout.width} ${layout.height}`}
      preserveAspectRatio="none"
      onPointerDown={onPointerEvent}
      onPointerMove={onPointerEvent}
    >
      {shapes}
      <rect className="minimap-viewport" {...visibleArea} />
    </svg>
  );
}
