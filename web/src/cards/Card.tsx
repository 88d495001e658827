import { Crosshair, Download, Maximize2, Pin } from "lucide-react";
import { useState } from "react";
import { PolicyFlag } from "../api/generated";
import { fetchNpy, fetchView, getErrorMessage } from "../api/http";
import { formatNumber, formatShape, getNodeName } from "../lib/format";
import { getStatistic, STATISTICS } from "../lib/health";
import { isNumeric, type LatestEntry, selectLatestEntry } from "../lib/snapshot";
import { isActive, useClient } from "../state/live";
import { goToRow } from "../state/navigation";
import { setWatch, usePolicyFlags } from "../state/policy";
import { useDisplayedRecording } from "../state/recording";
import type { CardSpec } from "../state/url";
import { closeCard, revealTensor, upsertCard } from "../state/view";
import { Button, Dialog, Field, Link, Select, TruncatedName } from "../ui/controls";
import { HealthPill } from "../ui/HealthPill";
import { showToast } from "../ui/Toasts";
import { TensorPlot } from "./TensorPlot";

export const VIEW_OPTIONS = [
  ["auto", "Plot"],
  ["tiles", "Channels"],
  ["rgb", "RGB"],
  ["grid", "Numbers"],
  ["histogram", "Histogram"],
  ["health", "Health over time"],
] as const;

async function downloadNpy(spec: CardSpec, recording: string, row: number): Promise<void> {
  const npyFile = await fetchNpy({ recording, row, slice: spec.slice, time: spec.time });
  const link = document.createElement("a");
  link.href = URL.createObjectURL(npyFile);
  link.download = `${spec.tensor.replace(/[^\p{L}\p{N}_-]+/gu, "_")}.npy`;
  link.click();
  URL.revokeObjectURL(link.href);
}

async function jumpToFirstNonFinite(spec: CardSpec, recording: string, row: number): Promise<void> {
  const firstNonFinite = await fetchView("first_nonfinite", { recording, row });
  if (!firstNonFinite) return showToast(`No NaN or infinity was observed in ${spec.tensor}.`);
  if (firstNonFinite.kind !== "nan")
    showToast(`No NaN was counted in ${spec.tensor}. This is its first non-finite value.`);
  goToRow(firstNonFinite.row);
  upsertCard(
    firstNonFinite.index
      ? {
          ...spec,
          slice: "",
          time: "-1",
          view: firstNonFinite.index.length ? "grid" : "auto",
          at: String(firstNonFinite.index),
        }
      : spec,
  );
}

function MissingEntryMessage({ tensor, hasLaterEntry }: { tensor: string; hasLaterEntry: boolean }) {
  const node = useDisplayedRecording().graph.findNode(getNodeName(tensor));
  const nodeFlags = usePolicyFlags(({ policyFlags }) => (node === undefined ? 0 : policyFlags[node]));
  const active = useClient(isActive);
  if (hasLaterEntry)
    return <p className="absent">The tensor was not observed up to the cursor. Move the cursor forward.</p>;
  if (!active || node === undefined || !(nodeFlags & PolicyFlag.watchable))
    return <p className="absent">The tensor was not observed in this recording.</p>;
  if (nodeFlags & (PolicyFlag.watched | PolicyFlag.health))
    return (
      <p className="absent">The tensor is watched, but has not been computed since the watch was set.</p>
    );
  return (
    <p className="absent">
      The tensor is not watched. <Link onClick={() => setWatch([node], true)}>Watch it</Link>
    </p>
  );
}

/** Show the statistics of the whole `entry`, regardless of the slice. */
function EntryStatistics({ entry: { health, shape, absent } }: { entry: LatestEntry }) {
  if (Number.isNaN(getStatistic(health, "min")) || !(shape.length || absent)) return null;
  return (
    <div className="box-line card-details" title="Statistics of the finite elements of the whole tensor">
      {STATISTICS.map((name) => (
        <span key={name}>
          <b>{name}</b>{" "}
          {Number.isNaN(getStatistic(health, name)) ? "–" : formatNumber(getStatistic(health, name), 3)}
        </span>
      ))}
    </div>
  );
}

function CardBody({ spec, entry, height }: { spec: CardSpec; entry: LatestEntry; height: number }) {
  const { frame } = useDisplayedRecording();
  const updateCard = (fields: Partial<CardSpec>) => upsertCard({ ...spec, ...fields });
  const overTime = spec.time.trim() !== "-1" || spec.view === "health";
  const views = VIEW_OPTIONS.filter(
    ([name]) =>
      name === spec.view || !["tiles", "rgb"].includes(name) || entry.shape.length + Number(overTime) > 2,
  );
  return (
    <>
      <div className="flex-row card-fields">
        <Field
          aria-label="Slice"
          title="A NumPy slice, such as ::2, 0"
          className="grow"
          placeholder="slice, as in ::2, 0"
          value={spec.slice}
          onCommit={(slice) => updateCard({ slice, axes: "", at: "" })}
        />
        <label className="flex-row muted" title="-1 is the entry at the cursor, and : is the whole history">
          time
          <Field
            aria-label="Time slice"
            size={4}
            value={spec.time}
            onCommit={(time) => updateCard({ time: time.trim() || "-1", axes: "", at: "" })}
          />
        </label>
        <Select
          label="View"
          value={spec.view}
          options={views}
          onChange={(selectedView) => updateCard({ view: selectedView })}
        />
      </div>
      <TensorPlot
        spec={spec}
        recording={frame.recording.id}
        row={entry.row}
        run={frame.run}
        version={overTime || entry.absent ? frame.recording.rows : null}
        height={height}
        onChange={updateCard}
        onSelectRow={goToRow}
      />
    </>
  );
}

/**
 * Show the tensor of `spec` at the cursor. Unless it is `pinned`, the card closes when the selection changes.
 */
export function TensorCard({ spec, pinned }: { spec: CardSpec; pinned: boolean }) {
  const { frame, watches } = useDisplayedRecording();
  const [isEnlarged, setEnlarged] = useState(false);
  const cardWatches = watches
    .findByTensor(spec.tensor)
    .filter((watch) => !spec.variant || watches.getVariant(watch) === spec.variant);
  const entry = selectLatestEntry(frame, cardWatches);
  const createClickHandler = (action: typeof downloadNpy) => () =>
    entry && action(spec, frame.recording.id, entry.row).catch((error) => showToast(getErrorMessage(error)));
  const details = entry && (
    <>
      <div className="flex-row card-details">
        <span className="truncate grow muted">
          {entry.dtype} {formatShape(entry.shape)} {spec.variant}
        </span>
        <span
          className={entry.stale ? "tag warning" : "muted"}
          title={entry.stale ? `The tensor has no entry in run ${frame.run} up to the cursor` : undefined}
        >
          {entry.stale && "from "}run {entry.run}
          {entry.inferred && " (inferred)"}
        </span>
        {isNumeric(entry) && <HealthPill health={entry.health} />}
      </div>
      <EntryStatistics entry={entry} />
    </>
  );
  return (
    <article
      className={`card ${entry?.watch === frame.current ? "current" : ""}`}
      aria-label={`Card ${spec.tensor}`}
    >
      <header>
        <Link className="plain truncate grow" onClick={() => revealTensor(spec.tensor)}>
          <TruncatedName text={spec.tensor} />
        </Link>
        <Button
          iconOnly
          icon={Crosshair}
          label="Jump to first NaN"
          disabled={!entry}
          onClick={createClickHandler(jumpToFirstNonFinite)}
        />
        <Button
          iconOnly
          icon={Download}
          label="Download as .npy"
          disabled={!entry}
          onClick={createClickHandler(downloadNpy)}
        />
        <Button
          iconOnly
          icon={Maximize2}
          label="Enlarge"
          disabled={!entry}
          onClick={() => setEnlarged(true)}
        />
        <Button
          iconOnly
          icon={Pin}
          label="Pin this card"
          aria-pressed={pinned}
          onClick={() => (pinned ? closeCard(spec) : upsertCard(spec))}
        />
      </header>
      {details}
      {!entry && <MissingEntryMessage tensor={spec.tensor} hasLaterEntry={cardWatches.length > 0} />}
      {entry && !isEnlarged && <CardBody spec={spec} entry={entry} height={210} />}
      {entry && isEnlarged && (
        <Dialog title={spec.tensor} className="large card" onClose={() => setEnlarged(false)}>
          {details}
          <CardBody spec={spec} entry={entry} height={Math.max(innerHeight - 280, 210)} />
        </Dialog>
      )}
    </article>
  );
}
