import type { DivergentLine, GraphDivergence } from "../api/generated";
import { formatCount } from "../lib/format";
import { openRecording, showSource, useView } from "../state/view";
import { SourceLine } from "../ui/SourceLine";

const MAX_LINE_COUNT = 8;

function DivergentLines(props: { side: string; recording: string; lines: DivergentLine[] }) {
  const { side, recording, lines } = props;
  const renderSource = (file: string | null, line: number | null, text: string | null) => {
    if (!file || !line) return null;
    const openSource = () => {
      openRecording(recording);
      showSource(file, line);
    };
    return <SourceLine file={file} line={line} text={text} onOpen={openSource} />;
  };
  return (
    <article className="card diff-divergence" aria-label={`Ops only in ${side}`}>
      <header>
        <span className="tag">{side}</span>
        {lines.length ? `Ops that only ${side} runs` : `No op that only ${side} runs`}
      </header>
      {lines.slice(0, MAX_LINE_COUNT).map((line) => (
        <div key={line.nodes[0]}>
          {renderSource(line.file, line.line, line.source)}
          {renderSource(line.library_file, line.library_line, line.library_source)}
          <p className="muted">
            {[...new Set(line.ops)].join(", ")}
            {line.scopes.length > 0 && ` in ${line.scopes[0]}`}
            {line.scopes.length > 1 && ` and ${formatCount(line.scopes.length - 1, "more scope")}`}
          </p>
        </div>
      ))}
      {lines.length > MAX_LINE_COUNT && (
        <p className="muted">
          {formatCount(lines.length - MAX_LINE_COUNT, "more line")}: tfdbg-broker diff --json lists them all.
        </p>
      )}
    </article>
  );
}

/** Show the lines of `divergence` for both recordings, side by side. */
export function Divergence(props: { divergence: GraphDivergence; recording: string }) {
  const { divergence, recording } = props;
  const { compare } = useView();
  return (
    <div className="side-by-side">
      <DivergentLines side="A" recording={recording} lines={divergence.lines} />
      <DivergentLines side="B" recording={compare} lines={divergence.other_lines} />
    </div>
  );
}
