import { select } from "d3-selection";
import { zoom, zoomIdentity } from "d3-zoom";
import { useCallback, useEffect, useRef, useState } from "react";
import type { Camera } from "./camera";

/** Return a camera that is panned by dragging and zoomed by wheel or pinch on the element of `ref`. */
export function useCamera() {
  const ref = useRef<HTMLDivElement>(null);
  const [camera, setCamera] = useState<Camera>({ x: 0, y: 0, k: 1 });
  const [zoomBehavior] = useState(() =>
    zoom<HTMLDivElement, unknown>()
      .scaleExtent([0.01, 2.5])
      .clickDistance(4)
      .on("zoom", ({ transform: { x, y, k } }) => setCamera({ x, y, k })),
  );
  useEffect(() => {
    select(ref.current as HTMLDivElement)
      .call(zoomBehavior)
      .on("dblclick.zoom", null);
  }, [zoomBehavior]);
  const moveCamera = useCallback(
    ({ x, y, k }: Camera) => {
      if (ref.current) zoomBehavior.transform(select(ref.current), zoomIdentity.translate(x, y).scale(k));
    },
    [zoomBehavior],
  );
  return { ref, camera, moveCamera };
}
