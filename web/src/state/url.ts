/** The view state of the page, and its encoding in the URL hash. */

export const CARD_VIEWS = ["auto", "tiles", "rgb", "grid", "histogram", "health"] as const;

export interface CardSpec {
  tensor: string;
  /** The watch's device and debug op. Set only if the tensor has several watches. */
  variant: string;
  slice: string;
  time: string;
  view: (typeof CARD_VIEWS)[number];
  /** The axes of an image as "y,x", or "" to let the server choose. */
  axes: string;
  /** The index of an element to show in the number grid, as "3,7". */
  at: string;
}

export const DEFAULT_CARD: CardSpec = {
  tensor: "",
  variant: "",
  slice: "",
  time: "-1",
  view: "auto",
  axes: "",
  at: "",
};

export interface ViewState {
  recording: string;
  /** The time cursor: the end of a run, or one entry. If both are empty, it follows the latest entry. */
  run: string;
  row: string;
  /** The selection: a node, optionally narrowed to one of its tensors, or a scope. */
  node: string;
  tensor: string;
  scope: string;
  filter: string;
  filterBy: string;
  search: string;
  device: string;
  tab: string;
  file: string;
  line: string;
  /** The run and tensor of the explained finding, or `verdict` for the explanation without a finding. */
  finding: string;
  /** The other recording of a comparison, and its tolerances. */
  compare: string;
  rtol: string;
  atol: string;
  /** The IDs of the graph's expanded groups, its collapsed groups, and the node list's toggled rows. */
  open: string[];
  folded: string[];
  listed: string[];
  cards: CardSpec[];
}

export const EMPTY_VIEW: ViewState = {
  recording: "",
  run: "",
  row: "",
  node: "",
  tensor: "",
  scope: "",
  filter: "",
  filterBy: "",
  search: "",
  device: "",
  tab: "",
  file: "",
  line: "",
  finding: "",
  compare: "",
  rtol: "",
  atol: "",
  open: [],
  folded: [],
  listed: [],
  cards: [],
};

function encodeParams<T extends object>(value: T, defaults: T): URLSearchParams {
  const params = new URLSearchParams();
  for (const [name, field] of Object.entries(value)) {
    if (Array.isArray(field)) for (const item of field) params.append(name, item);
    else if (field !== defaults[name as keyof T]) params.set(name, field);
  }
  return params;
}

function decodeParams<T extends object>(text: string, defaults: T): T {
  const params = new URLSearchParams(text);
  const fields = Object.entries(defaults).map(([name, fallback]) => [
    name,
    Array.isArray(fallback) ? params.getAll(name) : (params.get(name) ?? fallback),
  ]);
  return Object.fromEntries(fields);
}

const EMPTY_ENCODED_VIEW = { ...EMPTY_VIEW, cards: [] as string[] };

/** Encode `view` as a URL hash without the leading "#", omitting default values. */
export function formatHash(view: ViewState): string {
  const cards = view.cards.map((card) => encodeParams(card, DEFAULT_CARD).toString());
  return encodeParams({ ...view, cards }, EMPTY_ENCODED_VIEW).toString();
}

/** Decode the URL `hash`, ignoring invalid and unknown parameters. */
export function parseHash(hash: string): ViewState {
  const view = decodeParams(hash.replace(/^#/, ""), EMPTY_ENCODED_VIEW);
  const sanitizeInteger = (text: string) => (/^\d{1,15}$/.test(text) ? text : "");
  const cards = view.cards
    .map((text) => decodeParams(text, DEFAULT_CARD))
    .filter((card) => card.tensor && CARD_VIEWS.includes(card.view));
  return {
    ...view,
    run: sanitizeInteger(view.run),
    row: sanitizeInteger(view.row),
    line: sanitizeInteger(view.line),
    cards,
  };
}
