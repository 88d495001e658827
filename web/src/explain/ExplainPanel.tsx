import type { ExplainResponse, Finding, PathStep } from "../api/generated";
import { formatCount, formatNumber } from "../lib/format";
import { OpSource } from "../source/OpSource";
import { goToRun } from "../state/navigation";
import { useDisplayedRecording } from "../state/recording";
import { revealTensor, upsertCard } from "../state/view";
import { Chart } from "../ui/Chart";
import { Link, TruncatedName } from "../ui/controls";
import { HealthPill } from "../ui/HealthPill";
import { ExceptionCard } from "./ExceptionCard";
import { getFindingKey, openFinding, showStep, useExplanation, useFinding } from "./findings";
import { CloseExplanationButton, VerdictCard } from "./VerdictCard";

/** Return the title of a finding's outcome. With gaps, harm that was not observed is not ruled out. */
function formatOutcome(harmful: boolean | null, { verdict }: ExplainResponse): string {
  if (harmful === null) return "Outcome not observed";
  if (harmful) return "Harmful";
  return verdict === "inconclusive" ? "No harm observed" : "Harmless";
}

function PathSteps({ steps, run, label }: { steps: PathStep[]; run: number; label: string }) {
  return (
    <ol aria-label={label}>
      {[...steps.entries()].map(([index, step]) => (
        <li key={index} className="flex-row">
          <Link className="truncate grow" onClick={() => showStep(step)}>
            <TruncatedName text={step.tensor} />
          </Link>
          {step.run !== run && <span className="secondary">run {step.run}</span>}
          {step.health ? (
            <HealthPill health={step.health} />
          ) : (
            <span className="secondary">not observed</span>
          )}
        </li>
      ))}
    </ol>
  );
}

function OffendingElements({ finding }: { finding: Finding }) {
  const showElement = (index: number[]) => {
    showStep(finding);
    upsertCard({
      tensor: finding.tensor,
      variant: "",
      slice: "",
      time: "-1",
      view: "grid",
      at: String(index),
    });
  };
  return (
    <ul aria-label="Offending elements">
      {finding.elements.slice(0, 3).map(({ index, text }) => (
        <li key={String(index)} className="truncate">
          <code>{text}</code>
          {index.length > 0 && (
            <>
              {" at "}
              <Link onClick={() => showElement(index)}>[{index.join(", ")}]</Link>
            </>
          )}
        </li>
      ))}
    </ul>
  );
}

function OtherFindings({
  displayedFinding,
  explanation,
}: {
  displayedFinding?: Finding;
  explanation: ExplainResponse;
}) {
  const { findings } = explanation;
  return [true, null, false].map((harmful) => {
    const outcome = formatOutcome(harmful, explanation);
    const otherFindings = findings.filter(
      (finding) => finding.harmful === harmful && finding !== displayedFinding,
    );
    if (!otherFindings.length) return null;
    return (
      <details key={outcome}>
        <summary>
          {outcome}:{" "}
          {formatCount(
            otherFindings.length,
            harmful === displayedFinding?.harmful ? "other finding" : "finding",
          )}
        </summary>
        {otherFindings.map((finding) => (
          <div key={getFindingKey(finding)} className="flex-row">
            <Link className="truncate grow" title={finding.summary} onClick={() => openFinding(finding)}>
              <TruncatedName text={finding.tensor} />
            </Link>
            <span className="secondary">run {finding.run}</span>
          </div>
        ))}
      </details>
    );
  });
}

function FindingCard({ finding, explanation }: { finding: Finding; explanation: ExplainResponse }) {
  const { run } = useDisplayedRecording().frame;
  const { turned: nanConversion } = finding;
  return (
    <article className={`card finding ${finding.harmful ? "harmful" : ""}`} aria-label="Explanation">
      <header>
        <span className="grow">
          {formatOutcome(finding.harmful, explanation)}, from run {finding.run}
          {finding.rank !== null && ` on rank ${finding.rank}`}
        </span>
        <CloseExplanationButton />
      </header>
      <p>{finding.summary}</p>
      <OpSource
        file={finding.file}
        line={finding.line}
        text={finding.source}
        library={finding.library_frame}
      />
      {finding.horizon && <p className="note">{finding.horizon}</p>}
      {finding.elements.length > 0 && <OffendingElements finding={finding} />}
      {finding.advice && (
        <p>
          <b className="muted">Try</b> {finding.advice}
        </p>
      )}
      {finding.inputs.length > 0 && (
        <section>
          <h3>Inputs</h3>
          <PathSteps label="Inputs" steps={finding.inputs} run={finding.run} />
        </section>
      )}
      {finding.lead_up.map(({ tensor, statistic, runs, values, text }, index) => (
        <section key={tensor + statistic}>
          {index === 0 && <h3>Lead-up</h3>}
          <p>{text}</p>
          <Chart
            label="Lead-up"
            xLabel="run"
            x={runs}
            low={values}
            high={values}
            cursor={run}
            allowLogScale
            height={108}
            renderTooltip={(point) =>
              `run ${runs[point]}: ${statistic === "zero" ? "zeros" : statistic} ${formatNumber(values[point], 6)}`
            }
            onSelect={(point) => goToRun(runs[point])}
          />
        </section>
      ))}
      <section>
        <h3>Propagation</h3>
        <p>{finding.outcome}</p>
        {nanConversion && (nanConversion.line !== finding.line || nanConversion.file !== finding.file) && (
          <OpSource file={nanConversion.file} line={nanConversion.line} text={nanConversion.source} />
        )}
        <details open={finding.path.length <= 8}>
          <summary>Path: {formatCount(finding.path.length, "tensor")}, highlighted in the graph</summary>
          <PathSteps label="Path" steps={finding.path} run={finding.run} />
        </details>
      </section>
      {finding.related.length > 0 && (
        <details>
          <summary>The same fault appears in {formatCount(finding.related.length, "other tensor")}</summary>
          {finding.related.map((tensor) => (
            <div key={tensor} className="flex-row">
              <Link className="truncate grow" onClick={() => revealTensor(tensor)}>
                <TruncatedName text={tensor} />
              </Link>
            </div>
          ))}
        </details>
      )}
      <OtherFindings displayedFinding={finding} explanation={explanation} />
      {explanation.notes.map((note) => (
        <p key={note} className="secondary">
          {note}
        </p>
      ))}
    </article>
  );
}

/** Show the open finding, the last exception and the verdict of the displayed recording. */
export function ExplainPanel() {
  const explanation = useExplanation((state) => state.explanation);
  const finding = useFinding();
  if (!explanation) return null;
  const exception = explanation.exceptions.at(-1);
  const isInconclusive = explanation.verdict === "inconclusive";
  const verdictCard = (explanation.gaps.length > 0 || !finding) && (
    <VerdictCard explanation={explanation} closable={!finding && !exception} />
  );
  // A finding without harm must not be read before the gaps that limit it.
  const showsVerdictFirst = isInconclusive && !!finding;
  return (
    <>
      {showsVerdictFirst && verdictCard}
      {finding && <FindingCard finding={finding} explanation={explanation} />}
      {exception && <ExceptionCard exception={exception} closable={!finding} />}
      {!showsVerdictFirst && verdictCard}
      {!finding && explanation.findings.length > 0 && (
        <article className="card" aria-label="Findings">
          <OtherFindings explanation={explanation} />
        </article>
      )}
    </>
  );
}
