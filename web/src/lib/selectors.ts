/** Converts a set of graph nodes to policy selectors. */

import type { Selector } from "../api/generated";

function listScopePrefixes(name: string): string[] {
  const prefixes = [];
  for (let slashIndex = name.indexOf("/", 1); slashIndex > 0; slashIndex = name.indexOf("/", slashIndex + 1))
    prefixes.push(name.slice(0, slashIndex));
  return prefixes;
}

/**
 * Return selectors that match exactly `selectedNodes`, which are indices into `names`. Whole scopes are
 * preferred: they keep the policy small, and also match nodes that the program adds later.
 */
export function buildSelectors(names: readonly string[], selectedNodes: readonly number[]): Selector[] {
  if (selectedNodes.length === 1) return [{ by: "tensor", texts: [names[selectedNodes[0]]] }];
  if (selectedNodes.length === names.length) return [{ by: "pattern", texts: [""] }];
  const isSelected = new Uint8Array(names.length);
  for (const node of selectedNodes) isSelected[node] = 1;

  const excludedPrefixes = new Set<string>();
  for (const [node, name] of names.entries()) {
    if (isSelected[node]) continue;
    excludedPrefixes.add(name);
    // The broker also treats a dot as a scope separator, as in the parameter "fc1.weight".
    for (const { index } of name.matchAll(/[/.:]/g)) excludedPrefixes.add(name.slice(0, index));
  }

  const scopes = new Set<string>();
  const tensors = [];
  for (const node of selectedNodes) {
    const scope = listScopePrefixes(names[node]).find((prefix) => !excludedPrefixes.has(prefix));
    if (scope === undefined) tensors.push(names[node]);
    else scopes.add(scope);
  }
  const selectors: Selector[] = [
    { by: "scope", texts: [...scopes] },
    { by: "tensor", texts: tensors },
  ];
  return selectors.filter(({ texts }) => texts.length);
}
