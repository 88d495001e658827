import { useMemo, useState } from "react";
import type { Difference } from "../api/generated";
import { VIEW_OPTIONS } from "../cards/Card";
import { TensorPlot } from "../cards/TensorPlot";
import { getStatistic } from "../lib/health";
import { getFiniteRange } from "../lib/plot";
import { type CardSpec, DEFAULT_CARD } from "../state/url";
import { openRecording, setView, useView } from "../state/view";
import { Field, Link, Select, TruncatedName } from "../ui/controls";
import { HealthPill } from "../ui/HealthPill";
import { SourceLine } from "../ui/SourceLine";

/** Show the tensor of `difference` from both recordings, with a shared slice, view and color scale. */
export function SideBySide({ difference }: { difference: Difference }) {
  const { recording, compare } = useView();
  const [spec, setSpec] = useState<CardSpec>({ ...DEFAULT_CARD, at: String(difference.index ?? "") });
  const updateSpec = (fields: Partial<CardSpec>) => setSpec({ ...spec, ...fields });
  const sides = [
    {
      name: "A",
      recording,
      tensor: difference.tensor,
      run: difference.run,
      row: difference.row,
      health: difference.health,
      file: difference.file,
      line: difference.line,
      text: difference.source,
    },
    {
      name: "B",
      recording: compare,
      tensor: difference.other_tensor,
      run: difference.other_run,
      row: difference.other_row,
      health: difference.other_health,
      file: difference.other_file,
      line: difference.other_line,
      text: difference.other_source,
    },
  ];
  const range = useMemo(() => {
    const getStatistics = (name: "min" | "max") =>
      [difference.health, difference.other_health].map((health) =>
        health ? getStatistic(health, name) : Number.NaN,
      );
    return getFiniteRange(getStatistics("min"), getStatistics("max")) ?? undefined;
  }, [difference]);
  const openSide = (side: (typeof sides)[number], tab: string) => {
    openRecording(side.recording);
    setView({ row: String(side.row), tab });
  };
  return (
    <>
      <div className="flex-row">
        <p className="grow">{difference.summary}</p>
        <Field
          aria-label="Slice"
          placeholder="slice, as in ::2, 0"
          value={spec.slice}
          onCommit={(slice) => updateSpec({ slice, axes: "", at: "" })}
        />
        <Select
          label="View"
          value={spec.view}
          options={VIEW_OPTIONS}
          onChange={(view) => updateSpec({ view })}
        />
      </div>
      <div className="side-by-side">
        {sides.map((side) => (
          <article key={side.name} className="card" aria-label={`Side ${side.name}`}>
            <header>
              <span className="tag">{side.name}</span>
              <Link
                className="truncate grow"
                title="Open the tensor in its recording"
                onClick={() => openSide(side, "")}
              >
                <TruncatedName text={side.tensor} />
              </Link>
              <span className="secondary">run {side.run}</span>
              {side.health && <HealthPill health={side.health} />}
            </header>
            <SourceLine
              file={side.file}
              line={side.line}
              text={side.text}
              onOpen={() => openSide(side, "source")}
            />
            <TensorPlot
              spec={spec}
              recording={side.recording}
              row={side.row}
              run={side.run}
              version={null}
              height={240}
              range={range}
              onChange={updateSpec}
            />
          </article>
        ))}
        {difference.compared === "values" && difference.error !== null && spec.view !== "health" && (
          <article className="card" aria-label="Difference">
            <header>A − B</header>
            <TensorPlot
              spec={spec}
              recording={recording}
              row={difference.row}
              subtrahend={{ subtract_recording: compare, subtract_row: difference.other_row }}
              run={difference.run}
              version={null}
              height={240}
              onChange={updateSpec}
            />
          </article>
        )}
      </div>
    </>
  );
}
