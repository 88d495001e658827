import { expect, test } from "vitest";
import { buildSelectors } from "./selectors";

test("buildSelectors uses whole scopes but never matches unselected nodes", () => {
  const names = ["a/x", "a/y", "b/x", "b/y", "c/x", "c.weight"];
  expect(buildSelectors(names, [0, 1, 2, 4])).toEqual([
    { by: "scope", texts: ["a"] },
    { by: "tensor", texts: ["b/x", "c/x"] },
  ]);
});

test("buildSelectors uses a tensor selector for one node and a pattern for all nodes", () => {
  const names = ["a/x", "b/x"];
  expect(buildSelectors(names, [1])).toEqual([{ by: "tensor", texts: ["b/x"] }]);
  expect(buildSelectors(names, [0, 1])).toEqual([{ by: "pattern", texts: [""] }]);
});
