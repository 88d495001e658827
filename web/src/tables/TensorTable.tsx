import { Pin } from "lucide-react";
import { type CSSProperties, type ReactNode, useMemo, useState } from "react";
import type { Preview } from "../api/generated";
import { formatInteger, formatShape, getNaturalSortKey, getNodeName, sortByKey } from "../lib/format";
import { hasNonFinite } from "../lib/health";
import { getHealth, getLatestEntry, isNumeric, type LatestEntry } from "../lib/snapshot";
import { buildNodeMenu, WatchAllButtons } from "../nodes/PolicyToggles";
import { isActive, useClient } from "../state/live";
import { useQuery } from "../state/query";
import { useDisplayedRecording } from "../state/recording";
import { closeCard, isSameCard, revealTensor, setView, upsertCard, useView } from "../state/view";
import { Button, EmptyState, Link, TextInput, TruncatedName } from "../ui/controls";
import { HealthPill, Legend } from "../ui/HealthPill";
import { showMenu } from "../ui/Overlays";
import { useVirtualRows } from "../ui/useVirtualRows";

const ROW_HEIGHT = 22;

function NoTensors() {
  const { frame } = useDisplayedRecording();
  const active = useClient(isActive);
  const paused = useClient((client) => !!client?.stop);
  const watched = useClient((client) => client?.watched ?? 0);
  if (frame.recording.rows)
    return <EmptyState>No tensor was observed up to the cursor. Move the cursor forward.</EmptyState>;
  if (!active)
    return (
      <EmptyState>
        Nothing was watched, so this recording has no tensors. Next time, start with --record.
      </EmptyState>
    );
  if (watched)
    return (
      <EmptyState>
        Watching {formatInteger(watched)}.{" "}
        {paused ? "Press Step or Continue." : "Waiting for the first of them to run."}
      </EmptyState>
    );
  return (
    <EmptyState>
      <h2>Connected, nothing watched</h2>
      Select a node's checkbox to set a breakpoint, or its eye icon to record it.
      {paused && " Step goes to the next tensor."}
      <WatchAllButtons />
    </EmptyState>
  );
}

function TensorRow({
  entry,
  value,
  style,
}: {
  entry: LatestEntry;
  value: Preview | undefined;
  style: CSSProperties;
}) {
  const { frame, watches, graph } = useDisplayedRecording();
  const { tensor } = watches.list[entry.watch];
  const card = { tensor, variant: watches.getVariant(entry.watch) };
  const selected = useView((view) => view.tensor === tensor);
  const pinned = useView((view) => view.cards.some((other) => isSameCard(other, card)));
  const isCurrent = entry.watch === frame.current;
  const selectTensor = () => {
    revealTensor(tensor);
    if (card.variant) upsertCard(card);
  };
  return (
    <tr
      className={`row tensor-row ${entry.stale ? "stale" : ""}`}
      style={style}
      aria-label={`${tensor} ${card.variant}`.trim()}
      aria-current={isCurrent}
      aria-selected={selected}
      onClick={(event) => (event.target as Element).closest(".pin") || selectTensor()}
      onContextMenu={(event) =>
        showMenu(event, tensor, buildNodeMenu(graph.findNodes([getNodeName(tensor)])))
      }
    >
      <td className="flex-row">
        <Link className="plain truncate">
          <TruncatedName text={tensor} />
        </Link>
        {card.variant && (
          <span className="secondary truncate" title={card.variant}>
            {card.variant}
          </span>
        )}
      </td>
      <td
        className="number"
        title={
          entry.inferred ? "The client did not report the run of this entry, so it is inferred" : undefined
        }
      >
        {entry.inferred && "~"}
        {entry.run}
      </td>
      <td className="number">{formatInteger(entry.count)}</td>
      <td className="truncate">{entry.dtype}</td>
      <td className="truncate" title={formatShape(entry.shape)}>
        {formatShape(entry.shape)}
      </td>
      <td
        className={`truncate value ${entry.absent ? "absent" : ""}`}
        title={entry.absent ? undefined : value?.text}
        aria-busy={!entry.absent && value?.row !== entry.row}
      >
        {entry.absent || value?.text}
      </td>
      <td>
        {isNumeric(entry) && (
          <HealthPill
            health={entry.health}
            caption={`run ${entry.run}${entry.inferred ? " (inferred)" : ""}`}
          />
        )}
      </td>
      <td>
        <Button
          iconOnly
          className="pin"
          icon={Pin}
          label={`Pin a card for ${tensor}`}
          aria-pressed={pinned}
          onClick={() => (pinned ? closeCard(card) : upsertCard(card))}
        />
      </td>
    </tr>
  );
}

/**
 * Return the watches in execution order up to the cursor, followed by those of earlier runs. While a model
 * runs the order is frozen, because parallel ops would reorder the rows under the pointer.
 */
function useExecutionOrder(): number[] {
  const { frame, watches } = useDisplayedRecording();
  const running = useClient((client) => client?.status === "running");
  const isCursorPinned = useView((view) => !!(view.run || view.row));
  const { row, run } = frame.snapshot;
  const isOrderFrozen = running && !isCursorPinned && frame.current < 0;
  const version = isOrderFrozen ? `${frame.kind} ${row.filter((watchRow) => watchRow >= 0).length}` : frame;
  // `version` replaces the snapshot as the dependency.
  return useMemo(
    () => [...watches.list.keys()].sort((a, b) => run[b] - run[a] || row[a] - row[b]),
    [watches, version],
  );
}

/** Show the latest entry of each watch at the cursor. */
export function TensorTable({ tabs }: { tabs: ReactNode }) {
  const { frame, watches } = useDisplayedRecording();
  const selected = useView((view) => view.tensor);
  const search = useView((view) => view.search);
  const [sortByName, setSortByName] = useState(false);
  const [nonFiniteOnly, setNonFiniteOnly] = useState(false);

  const executionOrder = useExecutionOrder();
  const nameOrder = useMemo(
    () =>
      sortByName &&
      sortByKey([...watches.list.keys()], (watch) => getNaturalSortKey(watches.list[watch].tensor)),
    [watches, sortByName],
  );
  const matchingWatches = useMemo(() => {
    const searchText = search.trim().toLowerCase();
    const sortedWatches = nameOrder || executionOrder;
    return searchText
      ? sortedWatches.filter((watch) => watches.list[watch].tensor.toLowerCase().includes(searchText))
      : sortedWatches;
  }, [watches, search, nameOrder, executionOrder]);
  const listedWatches = useMemo(
    () =>
      matchingWatches.filter(
        (watch) =>
          frame.snapshot.row[watch] >= 0 && (!nonFiniteOnly || hasNonFinite(getHealth(frame, watch))),
      ),
    [matchingWatches, frame, nonFiniteOnly],
  );
  const selectedIndex = listedWatches.findIndex((watch) => watches.list[watch].tensor === selected);
  const { ref, rows, bodyStyle } = useVirtualRows(
    listedWatches.length,
    ROW_HEIGHT,
    selectedIndex,
    selected,
    ROW_HEIGHT,
  );
  const entries = rows.map(({ index }) => getLatestEntry(frame, listedWatches[index]) as LatestEntry);
  const rowsWithValues = entries.filter(({ absent }) => !absent).map(({ row }) => row);
  const previews = useQuery("previews", rowsWithValues.length ? { rows: rowsWithValues } : null).data;
  const values = new Map(previews?.map((preview) => [preview.watch, preview]));
  const hasEntries = frame.snapshot.row.some((row) => row >= 0);

  return (
    <>
      <header>
        {tabs}
        <TextInput
          className="search"
          aria-label="Find tensors"
          placeholder="Find"
          value={search}
          onChange={(event) => setView({ search: event.target.value })}
        />
        <Button
          label="Non-finite"
          title="Show only tensors with a non-finite value"
          className="small"
          aria-pressed={nonFiniteOnly}
          onClick={() => setNonFiniteOnly(!nonFiniteOnly)}
        />
        <Legend />
      </header>
      {!hasEntries && <NoTensors />}
      {hasEntries && !listedWatches.length && (
        <EmptyState>
          No {search.trim() && "matching "}tensor {nonFiniteOnly ? "has a non-finite value" : "was observed"}{" "}
          at the cursor.
        </EmptyState>
      )}
      <div ref={ref} className="scroll" hidden={!listedWatches.length}>
        <table className="tensors" aria-label="Tensors" aria-rowcount={listedWatches.length}>
          <thead>
            <tr className="tensor-row">
              <th aria-sort={sortByName ? "ascending" : "none"}>
                <Link
                  className="plain"
                  title="Sort by name, or by order of execution"
                  onClick={() => setSortByName(!sortByName)}
                >
                  Name <span className="secondary">{sortByName ? "A to Z" : "in order of execution"}</span>
                </Link>
              </th>
              <th className="number">Run</th>
              <th className="number">Count</th>
              <th>Dtype</th>
              <th>Shape</th>
              <th>Value</th>
              <th>Health</th>
              <th aria-label="Card" />
            </tr>
          </thead>
          <tbody style={bodyStyle}>
            {entries.map((entry, index) => (
              <TensorRow
                key={entry.watch}
                entry={entry}
                value={values.get(entry.watch)}
                style={rows[index].style}
              />
            ))}
          </tbody>
        </table>
      </div>
    </>
  );
}
