import { expect, test } from "vitest";
import { DEFAULT_CARD, EMPTY_VIEW, formatHash, parseHash } from "./url";

test("a view with special characters survives a round trip through the URL hash", () => {
  const card = { ...DEFAULT_CARD, tensor: "a&b=c #%/é:0", slice: "::2, +1", time: ":" };
  const view = { ...EMPTY_VIEW, run: "7", node: card.tensor, open: ["a&b", "c"], cards: [card] };
  expect(parseHash(`#${formatHash(view)}`)).toEqual(view);
});

test("parseHash ignores invalid and unknown parameters", () => {
  expect(parseHash("#run=-1&row=x&cards=view%3Dnone&unknown=1")).toEqual(EMPTY_VIEW);
});
