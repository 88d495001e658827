import type { Graph } from "./graph";

/** A name scope and its descendants. */
export interface ScopeTree {
  path: string;
  label: string;
  scopes: ScopeTree[];
  /** The nodes that are direct children of this scope. */
  directNodes: number[];
  /** All nodes in this scope and its descendants. */
  nodes: number[];
}

/**
 * Build the scope tree of `nodes` in `graph`. A node named like a scope, as `add` is for `add/y`, belongs to
 * that scope.
 */
export function buildScopeTree(graph: Graph, nodes: readonly number[]): ScopeTree {
  const { names: paths, indexes: scopeIndices } = graph.columns.scopes;
  const root: ScopeTree = { path: "", label: "", scopes: [], directNodes: [], nodes: [] };
  const ancestries = new Map<string, ScopeTree[]>([["", [root]]]);

  function getAncestry(path: string): ScopeTree[] {
    let ancestry = ancestries.get(path);
    if (!ancestry) {
      const slashIndex = path.lastIndexOf("/");
      const parentAncestry = getAncestry(path.slice(0, Math.max(slashIndex, 0)));
      const scope = { path, label: path.slice(slashIndex + 1), scopes: [], directNodes: [], nodes: [] };
      parentAncestry[parentAncestry.length - 1].scopes.push(scope);
      ancestry = [...parentAncestry, scope];
      ancestries.set(path, ancestry);
    }
    return ancestry;
  }

  const ancestryByScopeIndex: ScopeTree[][] = new Array(paths.length);
  for (const node of nodes)
    ancestryByScopeIndex[scopeIndices[node]] ??= getAncestry(paths[scopeIndices[node]]);
  for (const node of nodes) {
    const ancestry = ancestries.get(graph.names[node]) ?? ancestryByScopeIndex[scopeIndices[node]];
    ancestry[ancestry.length - 1].directNodes.push(node);
    for (const scope of ancestry) scope.nodes.push(node);
  }
  return root;
}

const fullTreeCache = new WeakMap<Graph, ScopeTree>();

/** Return the cached scope tree of all nodes of `graph`. */
export function getFullScopeTree(graph: Graph): ScopeTree {
  const tree = fullTreeCache.get(graph) ?? buildScopeTree(graph, graph.listNodes());
  fullTreeCache.set(graph, tree);
  return tree;
}

/** Return the scope with `path` at or below `root`, if there is one. */
export function findScope(root: ScopeTree, path: string): ScopeTree | undefined {
  if (root.path === path) return root;
  const child = root.scopes.find((scope) => `${path}/`.startsWith(`${scope.path}/`));
  return child && findScope(child, path);
}

/** Return the node `name` relative to the scope `path`. */
export function getRelativeName(name: string, path: string): string {
  // PyTorch separates parameter names with dots, as in "layer1.0.conv1.weight".
  if (path && [`${path}/`, `${path.replaceAll("/", ".")}.`].some((prefix) => name.startsWith(prefix)))
    return name.slice(path.length + 1);
  return name === path ? name.slice(name.lastIndexOf("/") + 1) : name;
}
