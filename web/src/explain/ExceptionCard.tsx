import type { ExceptionReport, OpInput } from "../api/generated";
import { formatExact, formatNumber, formatShape } from "../lib/format";
import { getStatistic, isObserved } from "../lib/health";
import { OpSource } from "../source/OpSource";
import { revealNode, revealTensor } from "../state/view";
import { Link, TruncatedName } from "../ui/controls";
import { HealthPill } from "../ui/HealthPill";
import { CloseExplanationButton } from "./VerdictCard";

function formatRange({ health, dtype, shape }: OpInput): string {
  if (shape.includes(0)) return "no elements";
  if (!health || !isObserved(health)) return "range not observed";
  const [min, max] = [getStatistic(health, "min"), getStatistic(health, "max")];
  if (Number.isNaN(min)) return "no finite range";
  // Health holds its extremes as float64, which rounds integers above 2^53.
  const formatExtreme = (value: number) =>
    dtype.includes("int") && !Number.isSafeInteger(value)
      ? `about ${formatNumber(value, 6)}`
      : formatExact(value, dtype);
  return `min ${formatExtreme(min)}, max ${formatExtreme(max)}`;
}

function InputRow({ input }: { input: OpInput }) {
  const { tensor, health } = input;
  return (
    <li>
      <div className="flex-row">
        {tensor ? (
          <Link className="truncate grow" onClick={() => revealTensor(tensor)}>
            <TruncatedName text={tensor} />
          </Link>
        ) : (
          <span className="grow muted">not in the graph</span>
        )}
        {health && <HealthPill health={health} />}
      </div>
      <span className="secondary">
        {input.dtype} {formatShape(input.shape)}, {formatRange(input)}
      </span>
    </li>
  );
}

/** Return the heading of `exception`, such as "Failed in run 3 on rank 1". */
export function formatExceptionTitle({ fatal, run, rank }: ExceptionReport): string {
  const runText = run === null ? "" : ` in run ${run}`;
  return `${fatal ? "Failed" : "Caught an exception"}${runText}${rank === null ? "" : ` on rank ${rank}`}`;
}

/** Show the message, op, source line, inputs and traceback of `exception`. */
export function ExceptionCard({ exception, closable }: { exception: ExceptionReport; closable: boolean }) {
  const { node, op, inputs } = exception;
  return (
    <article className={`card finding ${exception.fatal ? "harmful" : ""}`} aria-label="Exception">
      <header>
        <span className="grow">{formatExceptionTitle(exception)}</span>
        {closable && <CloseExplanationButton />}
      </header>
      <p className="exception-message">
        <b>{exception.type}</b>
        {exception.message && `: ${exception.message}`}
      </p>
      {op && (
        <div className="flex-row">
          <span>
            Raised by <code>{op}</code>
            {node && ", node"}
          </span>
          {node && (
            <Link className="truncate grow" onClick={() => revealNode(node)}>
              <TruncatedName text={node} />
            </Link>
          )}
        </div>
      )}
      <OpSource
        file={exception.file}
        line={exception.line}
        text={exception.source}
        library={exception.library_frame}
      />
      {inputs.length > 0 && (
        <section>
          <h3>Inputs</h3>
          <ol aria-label="Inputs of the failed op">
            {[...inputs.entries()].map(([index, input]) => (
              <InputRow key={index} input={input} />
            ))}
          </ol>
        </section>
      )}
      <details open={!op}>
        <summary>Traceback</summary>
        <pre className="traceback">{exception.traceback}</pre>
      </details>
    </article>
  );
}
