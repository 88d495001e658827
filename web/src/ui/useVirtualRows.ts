import { useVirtualizer } from "@tanstack/react-virtual";
import { type CSSProperties, useEffect, useRef } from "react";

/**
 * Return the visible rows of a list of `rowCount` rows. Scroll to `targetIndex` whenever it or
 * `scrollRequest` changes. `headerHeight` is the height of a sticky header above the rows.
 */
export function useVirtualRows(
  rowCount: number,
  rowHeight: number,
  targetIndex = -1,
  scrollRequest: unknown = null,
  headerHeight = 0,
) {
  const ref = useRef<HTMLDivElement>(null);
  const virtualizer = useVirtualizer({
    count: rowCount,
    getScrollElement: () => ref.current,
    estimateSize: () => rowHeight,
    overscan: 6,
    useFlushSync: false,
  });
  // A new `scrollRequest` scrolls again, even to the same row.
  useEffect(() => {
    const element = ref.current;
    if (!element || targetIndex < 0) return;
    const visibleHeight = element.clientHeight - headerHeight;
    const top = targetIndex * rowHeight;
    if (top < element.scrollTop || top + rowHeight > element.scrollTop + visibleHeight)
      element.scrollTop = top - (visibleHeight - rowHeight) / 2;
  }, [targetIndex, scrollRequest]);
  const rows = virtualizer.getVirtualItems().map(({ index }) => ({
    index,
    style: {
      position: "absolute",
      top: index * rowHeight,
      height: rowHeight,
      left: 0,
      right: 0,
    } as CSSProperties,
  }));
  return { ref, rows, bodyStyle: { position: "relative", height: rowCount * rowHeight } as CSSProperties };
}
