import { normalizeTokens, Prism } from "prism-react-renderer";
import { type ReactNode, useMemo } from "react";
import type { SourceText } from "../api/generated";
import { useNodeDetails } from "../inspect/NodeDetails";
import { formatCount, getBaseName, shortenPath } from "../lib/format";
import { BreakpointCheckbox, buildNodeMenu } from "../nodes/PolicyToggles";
import { useQuery } from "../state/query";
import { useDisplayedRecording } from "../state/recording";
import { showSource, useView } from "../state/view";
import { EmptyState, ErrorMessage, Link, Select } from "../ui/controls";
import { showMenu } from "../ui/Overlays";
import { useVirtualRows } from "../ui/useVirtualRows";
import { ModifiedSourceNotes } from "./OpSource";
import { LineOps, OpStack } from "./SourceLinks";

const LINE_HEIGHT = 18;
const MAX_HIGHLIGHTED_LENGTH = 400_000;

function highlightLines(lines: string[]): ReactNode[] {
  const text = lines.map((line) => line.replace(/[\r\n]/g, "")).join("\n");
  if (text.length > MAX_HIGHLIGHTED_LENGTH) return lines;
  return normalizeTokens(Prism.tokenize(text, Prism.languages.python)).map((tokens) =>
    [...tokens.entries()].map(([index, { types, content, empty }]) => (
      <span key={index} className={`token-${types.at(-1)}`}>
        {empty ? "" : content}
      </span>
    )),
  );
}

function SourceCode({ source, line }: { source: SourceText; line: number }) {
  const { graph } = useDisplayedRecording();
  const lines = useMemo(() => highlightLines(source.lines ?? []), [source]);
  const firstLineWithOps = Number(Object.keys(source.nodes)[0] ?? 0);
  const { ref, rows, bodyStyle } = useVirtualRows(
    lines.length,
    LINE_HEIGHT,
    (line || firstLineWithOps) - 1,
    source.path,
  );
  const nodesByLine = useMemo(
    () =>
      new Map(
        Object.entries(source.nodes).map(([lineNumber, names]) => [
          Number(lineNumber),
          graph.findNodes(names),
        ]),
      ),
    [source, graph],
  );
  if (!source.lines) return <EmptyState>The client did not send the text of {source.path}.</EmptyState>;
  return (
    <div ref={ref} className="scroll code">
      <ol style={bodyStyle} aria-label={getBaseName(source.path)}>
        {rows.map(({ index, style }) => {
          const nodes = nodesByLine.get(index + 1) ?? [];
          const name = `line ${index + 1}`;
          return (
            <li
              key={index}
              className="row"
              style={style}
              aria-label={name}
              aria-current={index + 1 === line}
              onContextMenu={(event) => nodes.length && showMenu(event, name, buildNodeMenu(nodes))}
            >
              <span className="gutter">
                {nodes.length > 0 && <BreakpointCheckbox name={name} nodes={nodes} />}
              </span>
              <span className="line-number">{index + 1}</span>
              <span className="op-count">
                {nodes.length > 0 && (
                  <Link
                    aria-label={`${formatCount(nodes.length, "op")} on ${name}`}
                    title={`${formatCount(nodes.length, "op")} created on this line`}
                    onClick={() => showSource(source.path, index + 1)}
                  >
                    {nodes.length}
                  </Link>
                )}
              </span>
              <code>{lines[index]}</code>
            </li>
          );
        })}
      </ol>
    </div>
  );
}

/** Show the source line that the user selected, or else the line that created the selected op. */
export function SourceView({ tabs }: { tabs: ReactNode }) {
  const { graph, frame } = useDisplayedRecording();
  const selectedFile = useView((view) => view.file);
  const selectedLine = useView((view) => view.line);
  const details = useNodeDetails().data;
  const { files } = graph.columns;
  const path = selectedFile || details?.line?.file || files[0];
  const line = selectedFile ? Number(selectedLine) : (details?.line?.line ?? 0);
  const source = useQuery("source", path ? { path } : null, frame.graph_version);
  const paths = files.includes(path) ? files : [path, ...files];
  const currentLine = source.data?.path === path ? line : 0;
  return (
    <>
      <header>
        {tabs}
        {path && (
          <Select
            label="File"
            className="file"
            title={path}
            value={path}
            options={paths.map((file) => [file, shortenPath(file, paths)])}
            onChange={(file) => showSource(file, 0)}
          />
        )}
      </header>
      {!path && (
        <EmptyState>
          The client has sent no source files or stacks. GrpcDebugWrapperSession never does.
        </EmptyState>
      )}
      {source.error && <ErrorMessage>{source.error}</ErrorMessage>}
      <ModifiedSourceNotes paths={[path]} />
      {source.data && (
        <>
          <SourceCode source={source.data} line={currentLine} />
          <footer className="source-links">
            {currentLine > 0 && (
              <LineOps key={currentLine} line={currentLine} names={source.data.nodes[currentLine] ?? []} />
            )}
            {details && <OpStack details={details} file={path} line={line} />}
            {!currentLine && !details && (
              <p className="muted">
                Click the count beside a line to list its ops, or select an op to show its stack.
              </p>
            )}
          </footer>
        </>
      )}
    </>
  );
}
