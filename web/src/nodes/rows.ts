/** Flattens the device and scope trees into the rows of the node list. */

import { formatDevice, getNaturalSortKey, sortByKey } from "../lib/format";
import type { Graph } from "../lib/graph";
import { buildScopeTree, getFullScopeTree, getRelativeName, type ScopeTree } from "../lib/scopes";

export interface DeviceTree {
  device: string;
  root: ScopeTree;
}

export interface NodeListRow {
  id: string;
  kind: "device" | "scope" | "node";
  label: string;
  /** The full name of the device, scope or node. */
  name: string;
  depth: number;
  open: boolean;
  nodes: number[];
}

/** Return one scope tree for each device, over `nodes`, or over all nodes if it is null. */
export function buildDeviceTrees(graph: Graph, nodes: Iterable<number> | null): DeviceTree[] {
  const { names, indexes: deviceIndices } = graph.columns.devices;
  if (!nodes && names.length === 1) return [{ device: names[0], root: getFullScopeTree(graph) }];
  const members = Map.groupBy(nodes ?? graph.listNodes(), (node) => deviceIndices[node]);
  const trees = [...members].map(([device, deviceNodes]) => ({
    device: names[device],
    root: buildScopeTree(graph, deviceNodes),
  }));
  return sortByKey(trees, ({ device }) => getNaturalSortKey(device));
}

const sortedChildrenCache = new WeakMap<ScopeTree, { scopes: ScopeTree[]; directNodes: number[] }>();

function getSortedChildren(graph: Graph, scope: ScopeTree) {
  const children = sortedChildrenCache.get(scope) ?? {
    scopes: sortByKey(scope.scopes, ({ label }) => getNaturalSortKey(label)),
    directNodes: sortByKey(scope.directNodes, (node) => getNaturalSortKey(graph.names[node])),
  };
  sortedChildrenCache.set(scope, children);
  return children;
}

/**
 * Return the visible rows of `trees`. Devices are expanded by default, and scopes are if `scopesOpen`.
 * `toggledIds` holds the rows whose state is the opposite of their default.
 */
export function listVisibleRows(
  graph: Graph,
  trees: DeviceTree[],
  scopesOpen: boolean,
  toggledIds: ReadonlySet<string>,
): NodeListRow[] {
  const rows: NodeListRow[] = [];
  function addContents(parent: ScopeTree, device: string, depth: number) {
    const { scopes, directNodes } = getSortedChildren(graph, parent);
    for (const scope of scopes) {
      const id = getScopeId(device, scope.path);
      const open = scopesOpen !== toggledIds.has(id);
      rows.push({ id, kind: "scope", label: scope.label, name: scope.path, depth, open, nodes: scope.nodes });
      if (open) addContents(scope, device, depth + 1);
    }
    for (const node of directNodes) {
      const name = graph.names[node];
      rows.push({
        id: `#${node}`,
        kind: "node",
        label: getRelativeName(name, parent.path),
        name,
        depth,
        open: false,
        nodes: [node],
      });
    }
  }
  for (const { device, root } of trees) {
    const id = getScopeId(device, "");
    const label = formatDevice(device);
    rows.push({
      id,
      kind: "device",
      label,
      name: label,
      depth: 0,
      open: !toggledIds.has(id),
      nodes: root.nodes,
    });
    if (!toggledIds.has(id)) addContents(root, device, 1);
  }
  return rows;
}

function getScopeId(device: string, path: string): string {
  return `${formatDevice(device)}|${path}`;
}

/** Return the IDs of the scopes that contain `node`, outermost first. */
export function listAncestorScopes(trees: DeviceTree[], node: number): string[] {
  const ids = [];
  for (const { device, root } of trees) {
    let scope = root.scopes.find(({ nodes }) => nodes.includes(node));
    for (; scope; scope = scope.scopes.find(({ nodes }) => nodes.includes(node)))
      ids.push(getScopeId(device, scope.path));
  }
  return ids;
}
