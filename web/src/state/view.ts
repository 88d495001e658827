/** The view state store, and the actions that change the selection and the cards. */

import { create } from "zustand";
import { getNodeName } from "../lib/format";
import { type CardSpec, DEFAULT_CARD, EMPTY_VIEW, formatHash, parseHash, type ViewState } from "./url";

/** The view state, initialized from the URL hash. */
export const useView = create<ViewState>(() => parseHash(location.hash));
/** Merge `change` into the view state. */
export const setView: (change: Partial<ViewState>) => void = useView.setState;

/** Counts requests to reveal the selection, so that a repeated request for the same node takes effect. */
export const useReveal = create(() => ({ count: 0 }));

// Browsers reject URL updates at a higher rate than this, and each update would delay a repaint.
const URL_UPDATE_INTERVAL_MS = 120;

/** Keep the view state and the URL hash synchronized in both directions. */
export function syncViewWithUrl(): void {
  let isUpdateScheduled = false;
  const updateUrl = () => {
    isUpdateScheduled = false;
    const hash = formatHash(useView.getState());
    if (hash !== location.hash.slice(1)) history.replaceState(null, "", `#${hash}`);
  };
  useView.subscribe(() => {
    if (!isUpdateScheduled) setTimeout(updateUrl, URL_UPDATE_INTERVAL_MS);
    isUpdateScheduled = true;
  });
  addEventListener("hashchange", (event) => setView(parseHash(new URL(event.newURL).hash)));
}

/**
 * Display `recording`. Cards are kept, because another recording of the same program has the same tensors.
 */
export function openRecording(recording: string): void {
  const { cards, filter, filterBy, tab, open, folded, listed } = useView.getState();
  setView({ ...EMPTY_VIEW, recording, cards, filter, filterBy, tab, open, folded, listed });
}

/** Select `node`, optionally narrowed to its output `tensor`. */
export function selectNode(node: string, tensor = ""): void {
  setView({ node, tensor, scope: "", file: "", line: "" });
}

/** Select `scope`, or the whole model if it is empty. */
export function selectScope(scope: string): void {
  setView({ node: "", tensor: "", scope });
}

/** Select `node`, and scroll it into view in the graph and the node list. */
export function revealNode(node: string, tensor = ""): void {
  selectNode(node, tensor);
  useReveal.setState(({ count }) => ({ count: count + 1 }));
}

/** Select `tensor`, and scroll its node into view. */
export function revealTensor(tensor: string): void {
  revealNode(getNodeName(tensor), tensor);
}

/** Open the source tab at `line` of `file`. */
export function showSource(file: string, line: number): void {
  setView({ tab: "source", file, line: String(line), compare: "" });
}

/** Return the `items` that are not in `excluded`. */
export function excludeItems(items: readonly string[], excluded: readonly string[]): string[] {
  return items.filter((item) => !excluded.includes(item));
}

/** Return `items` with `item` removed if it is present, or else appended. */
export function toggleItem(items: readonly string[], item: string): string[] {
  return items.includes(item) ? excludeItems(items, [item]) : [...items, item];
}

type CardKey = Pick<CardSpec, "tensor" | "variant">;

/** Return whether `a` and `b` refer to the same tensor and variant. */
export function isSameCard(a: CardKey, b: CardKey): boolean {
  return a.tensor === b.tensor && a.variant === b.variant;
}

/** Apply `change` to the card of its tensor, adding the card at the top if it does not exist. */
export function upsertCard(change: Partial<CardSpec> & CardKey): void {
  const card = { ...DEFAULT_CARD, ...change };
  const { cards } = useView.getState();
  const cardExists = cards.some((other) => isSameCard(other, card));
  setView({
    cards: cardExists
      ? cards.map((other) => (isSameCard(other, card) ? { ...other, ...change } : other))
      : [card, ...cards],
  });
}

/** Remove `card` from the pinned cards. */
export function closeCard(card: CardKey): void {
  setView({ cards: useView.getState().cards.filter((other) => !isSameCard(other, card)) });
}
