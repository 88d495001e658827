/** The tooltip and the context menu. The page has one instance of each. */

import { type KeyboardEvent, type ReactNode, useEffect, useLayoutEffect, useRef } from "react";
import { create } from "zustand";

interface PointerPosition {
  clientX: number;
  clientY: number;
}

export interface MenuItem {
  label: string;
  action: () => void;
  disabled?: boolean;
}

const useOverlays = create<{
  tooltip: (PointerPosition & { content: ReactNode }) | null;
  menu: (PointerPosition & { title: string; items: MenuItem[] }) | null;
}>(() => ({ tooltip: null, menu: null }));

/** Show `content` next to the pointer, or hide the tooltip if `content` is empty. */
export function showTooltip({ clientX, clientY }: PointerPosition, content: ReactNode): void {
  useOverlays.setState({ tooltip: content ? { clientX, clientY, content } : null });
}

/** Hide the tooltip. */
export function hideTooltip(): void {
  useOverlays.setState({ tooltip: null });
}

/** Open a context menu with `title` and `items` at the position of `event`. */
export function showMenu(
  event: PointerPosition & { preventDefault(): void },
  title: string,
  items: MenuItem[],
): void {
  event.preventDefault();
  useOverlays.setState({
    tooltip: null,
    menu: { clientX: event.clientX, clientY: event.clientY, title, items },
  });
}

function hideMenu(): void {
  useOverlays.setState({ menu: null });
}

/**
 * Return a ref whose element is positioned `gap` pixels from the pointer, on the side where it fits the
 * window.
 */
function useAnchoredPosition({ clientX, clientY }: PointerPosition, gap: number) {
  const ref = useRef<HTMLDivElement>(null);
  useLayoutEffect(() => {
    const element = ref.current as HTMLDivElement;
    // A popover is in the top layer, so it appears above an open dialog.
    element.togglePopover(true);
    const computeOffset = (coordinate: number, size: number, windowSize: number) =>
      `${coordinate + gap + size < windowSize ? coordinate + gap : Math.max(coordinate - gap - size, 0)}px`;
    element.style.left = computeOffset(clientX, element.offsetWidth, innerWidth);
    element.style.top = computeOffset(clientY, element.offsetHeight, innerHeight);
  });
  return ref;
}

function Tooltip(props: PointerPosition & { content: ReactNode }) {
  return (
    <div ref={useAnchoredPosition(props, 12)} popover="manual" className="floating tooltip" role="tooltip">
      {props.content}
    </div>
  );
}

function ContextMenu(props: PointerPosition & { title: string; items: MenuItem[] }) {
  const ref = useAnchoredPosition(props, 0);
  useEffect(() => ref.current?.focus(), [ref]);
  const onKeyDown = (event: KeyboardEvent) => {
    const items = [...event.currentTarget.querySelectorAll<HTMLElement>("button:enabled")];
    const focusedIndex = items.indexOf(document.activeElement as HTMLElement);
    if (event.key === "ArrowDown") items.at((focusedIndex + 1) % items.length)?.focus();
    if (event.key === "ArrowUp") items.at(Math.max(focusedIndex, 0) - 1)?.focus();
    if (event.key === "Escape") hideMenu();
    event.stopPropagation();
  };
  return (
    <div
      ref={ref}
      popover="manual"
      className="floating menu"
      role="menu"
      aria-label={props.title}
      tabIndex={-1}
      onKeyDown={onKeyDown}
      onBlur={(event) => event.currentTarget.contains(event.relatedTarget) || hideMenu()}
    >
      <div className="menu-title truncate">{props.title}</div>
      {props.items.map(({ label, action, disabled }) => (
        <button
          key={label}
          type="button"
          role="menuitem"
          disabled={disabled}
          onClick={() => {
            hideMenu();
            action();
          }}
        >
          {label}
        </button>
      ))}
    </div>
  );
}

/** Render the tooltip and the context menu. */
export function Overlays() {
  const { tooltip, menu } = useOverlays();
  useEffect(() => {
    // The tooltip's element may be removed under the pointer, in which case no leave event fires.
    const eventNames = ["pointerdown", "keydown", "wheel", "pointerout"];
    for (const eventName of eventNames)
      addEventListener(eventName, hideTooltip, { capture: true, passive: true });
    return () => {
      for (const eventName of eventNames) removeEventListener(eventName, hideTooltip, { capture: true });
    };
  }, []);
  return (
    <>
      {tooltip && <Tooltip {...tooltip} />}
      {menu && <ContextMenu {...menu} />}
    </>
  );
}
