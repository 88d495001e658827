import { ChevronDown, ChevronRight, Search } from "lucide-react";
import { type CSSProperties, memo, useCallback, useEffect, useEffectEvent, useMemo, useRef } from "react";
import { shallow } from "zustand/shallow";
import { formatCount, formatInteger, formatOpType } from "../lib/format";
import { useQuery } from "../state/query";
import { useDisplayedRecording } from "../state/recording";
import {
  excludeItems,
  revealNode,
  selectScope,
  setView,
  toggleItem,
  useReveal,
  useView,
} from "../state/view";
import { Button, EmptyState, ErrorMessage, Link, Select, TextInput } from "../ui/controls";
import { showMenu } from "../ui/Overlays";
import { useVirtualRows } from "../ui/useVirtualRows";
import { MissingNodesFooter } from "./MissingNodes";
import { BreakpointCheckbox, buildNodeMenu, WatchToggle } from "./PolicyToggles";
import { buildDeviceTrees, listAncestorScopes, listVisibleRows, type NodeListRow } from "./rows";

const ROW_HEIGHT = 22;
const FILTERS = [
  ["", "name"],
  ["op", "op type"],
] as const;

interface NodeRowProps {
  row: NodeListRow;
  op: string;
  selected: boolean;
  style: CSSProperties;
  onToggle: (id: string) => void;
}

const NodeRow = memo(function NodeRow({ row, op, selected, style, onToggle }: NodeRowProps) {
  const toggleRow = () => onToggle(row.id);
  const isNode = row.kind === "node";
  const selectRow = () => {
    if (isNode) return revealNode(row.name);
    selectScope(row.kind === "scope" ? row.name : "");
    toggleRow();
  };
  return (
    <div
      role="treeitem"
      tabIndex={-1}
      aria-label={row.name}
      aria-level={row.depth + 1}
      aria-expanded={isNode ? undefined : row.open}
      aria-selected={selected}
      className={`row tree-row ${row.kind}`}
      style={{ ...style, paddingLeft: 2 + Math.min(row.depth, 10) * 11 }}
      onContextMenu={(event) => showMenu(event, row.name, buildNodeMenu(row.nodes))}
    >
      {isNode ? (
        <span className="disclosure" />
      ) : (
        <Button
          iconOnly
          className="disclosure"
          icon={row.open ? ChevronDown : ChevronRight}
          label={`${row.open ? "Collapse" : "Expand"} ${row.name}`}
          onClick={toggleRow}
        />
      )}
      <BreakpointCheckbox name={row.name} nodes={row.nodes} />
      <Link className="truncate plain" title={row.name} onClick={selectRow}>
        {row.label}
      </Link>
      <span className="secondary truncate">
        {isNode ? formatOpType(row.label, op) : formatInteger(row.nodes.length)}
      </span>
      <WatchToggle name={row.name} nodes={row.nodes} />
    </div>
  );
}, isSameRow);

/**
 * Compare row props by value, because rows are rebuilt whenever a scope is toggled, which stepping often
 * causes.
 */
function isSameRow(previous: NodeRowProps, next: NodeRowProps): boolean {
  const getRowKey = ({ row, op, selected, style }: NodeRowProps) =>
    [row.id, row.label, row.depth, row.open, op, selected, style.top].join();
  return getRowKey(previous) === getRowKey(next) && shallow(previous.row.nodes, next.row.nodes);
}

/** Show the nodes as a filterable tree of devices and scopes. */
export function NodeList() {
  const { graph, frame } = useDisplayedRecording();
  const filter = useView((view) => view.filter);
  const filterBy = useView((view) => view.filterBy);
  const toggledRows = useView((view) => view.listed);
  const selected = graph.findNode(useView((view) => view.node));
  const revealCount = useReveal((state) => state.count);

  const query = filter.trim() ? { pattern: filter.trim(), by: filterBy || "name" } : null;
  const matches = useQuery("matches", query, frame.graph_version);
  const trees = useMemo(() => buildDeviceTrees(graph, matches.data ?? null), [graph, matches.data]);
  const isFiltered = matches.data !== undefined;
  const toggledIds = useMemo(() => new Set(toggledRows), [toggledRows]);
  const allRows = useMemo(
    () => listVisibleRows(graph, trees, isFiltered, toggledIds),
    [graph, trees, isFiltered, toggledIds],
  );
  const selectedIndex = useMemo(
    () => allRows.findIndex((row) => row.id === `#${selected}`),
    [allRows, selected],
  );
  const { ref, rows, bodyStyle } = useVirtualRows(allRows.length, ROW_HEIGHT, selectedIndex, revealCount);

  // Scopes that were expanded only to reveal a node. They collapse again when the next node is revealed.
  const autoExpandedIds = useRef<string[]>([]);
  const revealSelection = useEffectEvent(() => {
    if (selected === undefined || isFiltered || selectedIndex >= 0) return;
    const userToggledIds = excludeItems(toggledRows, autoExpandedIds.current);
    autoExpandedIds.current = excludeItems(listAncestorScopes(trees, selected), userToggledIds);
    setView({ listed: [...userToggledIds, ...autoExpandedIds.current] });
  });
  useEffect(() => {
    if (revealCount) revealSelection();
  }, [revealCount]);
  const toggleRow = useCallback((id: string) => {
    autoExpandedIds.current = [];
    setView({ listed: toggleItem(useView.getState().listed, id) });
  }, []);

  const nodeCount = graph.names.length;
  return (
    <section className="pane" aria-label="Nodes">
      <header>
        <h2>Nodes</h2>
        <span className="secondary">
          {matches.data
            ? `${formatInteger(matches.data.length)} of ${formatInteger(nodeCount)}`
            : formatInteger(nodeCount)}
        </span>
        <Button
          iconOnly
          icon={Search}
          label="Find a node"
          shortcut="/"
          className="align-end"
          onClick={() => document.getElementById("node-filter")?.focus()}
        />
      </header>
      <div className="toolbar">
        <TextInput
          id="node-filter"
          className="grow"
          aria-label="Filter nodes"
          aria-invalid={!!matches.error}
          placeholder="Filter by regex"
          value={filter}
          onChange={(event) => setView({ filter: event.target.value, listed: [] })}
        />
        <Select
          label="Filter by"
          value={filterBy}
          options={FILTERS}
          onChange={(field) => setView({ filterBy: field })}
        />
      </div>
      {matches.error && <ErrorMessage>{matches.error}</ErrorMessage>}
      {!allRows.length && (
        <EmptyState>
          {isFiltered ? `None of ${formatCount(nodeCount, "node")} matches.` : "No nodes yet."}
        </EmptyState>
      )}
      <div ref={ref} className="scroll" hidden={!allRows.length}>
        <div role="tree" aria-label="Node list" style={bodyStyle}>
          {rows.map(({ index, style }) => {
            const row = allRows[index];
            return (
              <NodeRow
                key={row.id}
                row={row}
                op={graph.getOpType(row.nodes[0])}
                selected={index === selectedIndex}
                style={style}
                onToggle={toggleRow}
              />
            );
          })}
        </div>
      </div>
      <MissingNodesFooter filter={filterBy ? "" : filter.trim()} />
    </section>
  );
}
