import { expect, test } from "vitest";
import { Graph } from "../lib/graph";
import { getFullScopeTree } from "../lib/scopes";
import { createScopeItem, findItemPath, getLevel } from "./items";

function encodeLabels(texts: string[]) {
  const indexByText = new Map([...new Set(texts)].map((text, index) => [text, index]));
  return {
    names: [...indexByText.keys()],
    indexes: Int32Array.from(texts, (text) => indexByText.get(text) ?? 0),
  };
}

/** Build a graph of the nodes `names`, in which each node consumes the previous one. */
function buildChain(names: string[]) {
  const graph = new Graph({
    version: "",
    names,
    ops: encodeLabels(names.map(() => "Add")),
    devices: encodeLabels(names.map(() => "")),
    scopes: encodeLabels(names.map((name) => name.slice(0, Math.max(name.lastIndexOf("/"), 0)))),
    flags: new Uint8Array(names.length),
    input_starts: Int32Array.from([0, ...names.keys()]),
    input_nodes: Int32Array.from(names.keys()).slice(0, -1),
    files: [],
  });
  return { graph, root: createScopeItem(graph, getFullScopeTree(graph)) };
}

test("getLevel collapses a repeated series into one box between its neighbors", () => {
  const { graph, root } = buildChain([
    "x",
    ...Array.from({ length: 500 }, (_, n) => `block_${n}/add`),
    "loss",
  ]);
  const { children, edges } = getLevel(graph, root);
  expect(children.map(({ label }) => label)).toEqual(["x", "block_0 … block_499", "loss"]);
  expect(edges).toEqual([
    [0, 1],
    [1, 2],
  ]);
});

test("findItemPath reaches any op of a flat chain of 20,000 through a few small levels", () => {
  const { graph, root } = buildChain(
    Array.from({ length: 20_000 }, (_, n) => `${n % 2 ? "add" : "mul"}_${n}`),
  );
  const path = findItemPath(graph, root, 12_345);
  expect(path.at(-1)?.name).toBe("add_12345");
  expect(path.length).toBeLessThanOrEqual(4);
  for (const group of [root, ...path.slice(0, -1)])
    expect(getLevel(graph, group).children.length).toBeLessThanOrEqual(64);
});
