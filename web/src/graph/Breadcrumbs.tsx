import { Minus } from "lucide-react";
import { Button } from "../ui/controls";
import { getCenter, rectsOverlap } from "./camera";
import type { GraphItem } from "./items";
import type { LayoutBox, Rect } from "./layout";
import type { Scene } from "./useScene";

const MAX_BREADCRUMB_COUNT = 4;

/** List the expanded groups that enclose the center of `visibleArea` and whose headings are outside it. */
export function Breadcrumbs({
  scene,
  visibleArea,
  onToggle,
}: {
  scene: Scene;
  visibleArea: Rect;
  onToggle: (box: LayoutBox) => void;
}) {
  const center = { ...getCenter(visibleArea), width: 0, height: 0 };
  const enclosingGroups = scene.boxes.filter(
    (box) => box.open && rectsOverlap(box, center) && (box.y < visibleArea.y || box.x < visibleArea.x),
  );
  return (
    <nav className="breadcrumbs" aria-label="Open groups">
      {enclosingGroups.slice(-MAX_BREADCRUMB_COUNT).map((box) => {
        const { label, name } = scene.items.get(box.id) as GraphItem;
        return (
          <Button
            key={box.id}
            className="small"
            icon={Minus}
            label={label}
            aria-label={`Exit ${name}`}
            title={`Collapse ${name}`}
            onClick={() => onToggle(box)}
          />
        );
      })}
    </nav>
  );
}
