/** Links between source code and graph: from a line to its ops, and from an op to its call stack. */

import { useState } from "react";
import type { NodeDetails, StackFrame } from "../api/generated";
import { formatCount, getBaseName, sortByKey } from "../lib/format";
import { useDisplayedRecording } from "../state/recording";
import { continueToNodes } from "../state/runControl";
import { revealNode, setView, showSource, useView } from "../state/view";
import { Link } from "../ui/controls";

const INITIAL_OP_COUNT = 5;
const OP_PAGE_SIZE = 200;

/** Show links to the ops `names` that the source `line` created. */
export function LineOps({ line, names }: { line: number; names: string[] }) {
  const { graph } = useDisplayedRecording();
  const selected = useView((view) => view.node);
  const [visibleCount, setVisibleCount] = useState(INITIAL_OP_COUNT);
  if (!names.length) return null;
  // List the line's explicit ops first, then its constants, then its gradients.
  const sortedNames = sortByKey(graph.findNodes(names), (node) => {
    const sortGroup = graph.isBackward(node) ? 2 : Number(graph.isConstant(node));
    return graph.rank[node] + sortGroup * graph.names.length;
  }).map((node) => graph.names[node]);
  const revealOp = (name: string) => {
    const { file, line } = useView.getState();
    revealNode(name);
    setView({ file, line });
  };
  return (
    <section aria-label={`Ops of line ${line}`}>
      <h3>Line {line}</h3>
      {sortedNames.slice(0, visibleCount).map((name) => (
        <Link
          key={name}
          aria-label={name}
          title={name}
          aria-current={name === selected}
          onClick={() => revealOp(name)}
        >
          {name
            .split("/")
            .slice(visibleCount > INITIAL_OP_COUNT ? -2 : -1)
            .join("/")}
        </Link>
      ))}
      {names.length > visibleCount && (
        <Link className="muted" onClick={() => setVisibleCount(visibleCount + OP_PAGE_SIZE)}>
          {formatCount(names.length - visibleCount, "more op")}
        </Link>
      )}
      <Link className="align-end" onClick={() => continueToNodes(names)}>
        Continue to
      </Link>
    </section>
  );
}

/** Show the call stack of an op, innermost frame first, with user frames before library frames. */
export function OpStack({ details, file, line }: { details: NodeDetails; file: string; line: number }) {
  const [showLibrary, setShowLibrary] = useState(false);
  const { userFrames = [], libraryFrames = [] } = Object.groupBy(
    details.stack.toReversed().entries(),
    ([, { user }]) => (user ? "userFrames" : "libraryFrames"),
  );
  const renderFrame = ([depth, frame]: [number, StackFrame]) => (
    <Link
      key={depth}
      aria-current={frame.file === file && frame.line === line}
      title={`${frame.file}\n${frame.text.trim()}`}
      onClick={() => showSource(frame.file, frame.line)}
    >
      {getBaseName(frame.file)}:{frame.line} <span className="muted">{frame.function}</span>
    </Link>
  );
  return (
    <section aria-label="Stack">
      <h3>{details.forward ? "Forward stack" : "Stack"}</h3>
      {!details.stack.length && <span className="muted">The client sent no stack for this op.</span>}
      {userFrames.map(renderFrame)}
      {libraryFrames.length > 0 && (
        <Link className="muted" aria-expanded={showLibrary} onClick={() => setShowLibrary(!showLibrary)}>
          {formatCount(libraryFrames.length, "library frame")}
        </Link>
      )}
      {showLibrary && libraryFrames.map(renderFrame)}
    </section>
  );
}
