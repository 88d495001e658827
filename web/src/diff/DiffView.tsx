import { X } from "lucide-react";
import { useState } from "react";
import type { Comparison, Unmatched } from "../api/generated";
import { HealthFlag } from "../api/generated";
import { formatCount, formatNumber } from "../lib/format";
import { useQuery } from "../state/query";
import { useDisplayedRecording } from "../state/recording";
import { useRecordingOptions } from "../state/recordings";
import { openRecording, setView, useView } from "../state/view";
import { Chart } from "../ui/Chart";
import { Button, EmptyState, ErrorMessage, Field, Link, Select, TruncatedName } from "../ui/controls";
import { ComparisonGaps, ComparisonVerdict } from "./ComparisonVerdict";
import { Divergence } from "./Divergence";
import { SideBySide } from "./SideBySide";
import "./diff.css";

const MAX_NAME_COUNT = 100;

function TensorNameList({ title, names }: { title: string; names: string[] }) {
  if (!names.length) return null;
  return (
    <details>
      <summary>
        {formatCount(names.length, "tensor")} {title}
      </summary>
      {names.slice(0, MAX_NAME_COUNT).map((name) => (
        <TruncatedName key={name} text={name} />
      ))}
      {names.length > MAX_NAME_COUNT && <p className="muted">tfdbg-broker diff --json lists them all.</p>}
    </details>
  );
}

function UnmatchedSummary({
  side,
  unmatched: { tensors, runs, entries },
}: {
  side: string;
  unmatched: Unmatched;
}) {
  const counts = [
    runs && formatCount(runs, "run"),
    entries && formatCount(entries, "entry", "entries"),
  ].filter(Boolean);
  return (
    <>
      <TensorNameList title={`only in ${side}`} names={tensors} />
      {counts.length > 0 && (
        <p>
          {counts.join(" and ")} only in {side}
        </p>
      )}
    </>
  );
}

function ComparisonResult({ comparison, recording }: { comparison: Comparison; recording: string }) {
  const { first, following, divergence, growth, renamed, notes } = comparison;
  const [selectedIndex, setSelectedIndex] = useState(0);
  const differences = first ? [first, ...following] : [];
  const selectedDifference = differences[selectedIndex] ?? first;
  const divergentLines = divergence && <Divergence divergence={divergence} recording={recording} />;
  return (
    <div className="diff-body">
      <aside className="scroll">
        {first && (
          <section>
            <h3>Differences in execution order</h3>
            <ol aria-label="Differences">
              {differences.map((difference, index) => (
                <li
                  key={difference.row}
                  className="flex-row"
                  aria-current={difference === selectedDifference}
                >
                  <Link className="truncate grow" onClick={() => setSelectedIndex(index)}>
                    <TruncatedName text={difference.tensor} />
                  </Link>
                  <span className="secondary">
                    {difference.error === null ? difference.compared : formatNumber(difference.error, 2)}
                  </span>
                </li>
              ))}
            </ol>
          </section>
        )}
        <UnmatchedSummary side="A" unmatched={comparison.unmatched} />
        <UnmatchedSummary side="B" unmatched={comparison.other_unmatched} />
        <TensorNameList
          title="matched under another name"
          names={Object.entries(renamed).map((pair) => pair.join(" = "))}
        />
        {notes.map((note) => (
          <p key={note} className="note">
            {note}
          </p>
        ))}
      </aside>
      <div className="scroll diff-main">
        {divergence?.precedes_difference && divergentLines}
        {selectedDifference && <SideBySide key={selectedDifference.row} difference={selectedDifference} />}
        {!divergence?.precedes_difference && divergentLines}
        <ComparisonGaps comparison={comparison} />
        <div className="side-by-side">
          {growth.map(({ tensor, runs, errors, by_health }) => (
            <article key={tensor} className="card">
              <header>
                <span className="muted">Error over runs{by_health && ", by health"}</span>
                <span className="truncate">
                  <TruncatedName text={tensor} />
                </span>
              </header>
              <Chart
                label={`Error of ${tensor} over runs`}
                xLabel="run"
                x={runs}
                low={errors}
                high={errors}
                flags={errors.map((error) => (Number.isFinite(error) ? 0 : HealthFlag.nan))}
                height={140}
                allowLogScale
                renderTooltip={(point) =>
                  `run ${runs[point]}: ${Number.isFinite(errors[point]) ? formatNumber(errors[point]) : "shapes or non-finite values differ"}`
                }
              />
            </article>
          ))}
        </div>
      </div>
    </div>
  );
}

/** Compare two recordings side by side, starting at the first tensor that differs. */
export function DiffView() {
  const { recording } = useDisplayedRecording().frame;
  const { compare: other, rtol, atol } = useView();
  const options = useRecordingOptions();
  const [refreshCount, setRefreshCount] = useState(0);
  const { data, error, loading } = useQuery("diff", { other, rtol, atol }, refreshCount);
  const selectRecording = (id: string) => {
    openRecording(id);
    setView({ compare: other, rtol, atol });
  };
  return (
    <main className="pane" aria-label="Comparison">
      <header className="diff-bar">
        <b>A</b>{" "}
        <Select label="Recording A" value={recording.id} options={options} onChange={selectRecording} />
        <b>B</b>{" "}
        <Select
          label="Recording B"
          value={other}
          options={options}
          onChange={(compare) => setView({ compare })}
        />
        <span className="muted">rtol</span>
        <Field
          aria-label="Relative tolerance"
          size={7}
          placeholder={data && formatNumber(data.rtol)}
          value={rtol}
          onCommit={(text) => setView({ rtol: text })}
        />
        <span className="muted">atol</span>
        <Field
          aria-label="Absolute tolerance"
          size={7}
          placeholder="auto"
          value={atol}
          onCommit={(text) => setView({ atol: text })}
        />
        <Button
          label="Compare again"
          title="Include what was recorded since the last comparison"
          onClick={() => setRefreshCount(refreshCount + 1)}
        />
        <Button
          iconOnly
          icon={X}
          label="Close the comparison"
          shortcut="Escape"
          className="align-end"
          onClick={() => setView({ compare: "" })}
        />
      </header>
      {!loading && data && <ComparisonVerdict comparison={data} />}
      {loading ? (
        <EmptyState>Comparing…</EmptyState>
      ) : data ? (
        <ComparisonResult comparison={data} recording={recording.id} />
      ) : (
        <ErrorMessage>{error}</ErrorMessage>
      )}
    </main>
  );
}
