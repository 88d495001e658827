import type { NodeDetails } from "../api/generated";
import { formatDevice, formatInteger, getNodeName } from "../lib/format";
import { isNumeric, selectLatestEntry } from "../lib/snapshot";
import { DisableOptimizerSnippet } from "../nodes/MissingNodes";
import { BreakpointCheckbox, WatchToggle } from "../nodes/PolicyToggles";
import { OpSource } from "../source/OpSource";
import { type QueryResult, useQuery } from "../state/query";
import { useDisplayedRecording } from "../state/recording";
import { revealNode, useView } from "../state/view";
import { ErrorMessage, Link, TruncatedName } from "../ui/controls";
import { HealthPill } from "../ui/HealthPill";

const MAX_LINK_COUNT = 12;

/** Fetch the details of the selected node. */
export function useNodeDetails(): QueryResult<NodeDetails> {
  const name = useView((view) => view.node);
  return useQuery("node", name ? { name } : null, useDisplayedRecording().frame.graph_version);
}

/** Show links to the nodes or tensors in `names`, each with its health at the cursor. */
function NodeLinks({ title, names }: { title: string; names: (string | null)[] }) {
  const { frame, watches } = useDisplayedRecording();
  const uniqueNames = [...new Set(names)].filter((name) => name !== null);
  if (!uniqueNames.length) return null;
  const renderLink = (name: string) => {
    const node = getNodeName(name);
    const entry = selectLatestEntry(
      frame,
      node === name ? watches.findByNode(node) : watches.findByTensor(name),
    );
    return (
      <div key={name} className={`flex-row ${entry?.stale ? "stale" : ""}`}>
        <Link className="truncate grow" onClick={() => revealNode(node, node === name ? "" : name)}>
          <TruncatedName text={name} />
        </Link>
        {entry && isNumeric(entry) && <HealthPill health={entry.health} caption={`run ${entry.run}`} />}
      </div>
    );
  };
  return (
    <>
      <dt>{title}</dt>
      <dd>
        {uniqueNames.slice(0, MAX_LINK_COUNT).map(renderLink)}
        {uniqueNames.length > MAX_LINK_COUNT && (
          <span className="muted">and {formatInteger(uniqueNames.length - MAX_LINK_COUNT)} more</span>
        )}
      </dd>
    </>
  );
}

/** Show the op, source line, inputs and consumers of the selected node. */
export function NodeDetailsCard() {
  const { graph, watches } = useDisplayedRecording();
  const { data: node, error } = useNodeDetails();
  if (error) return <ErrorMessage>{error}</ErrorMessage>;
  if (!node) return null;
  const nodes = graph.findNodes([node.name]);
  const outputs = [...new Set(watches.findByNode(node.name).map((watch) => watches.list[watch].tensor))];
  return (
    <article className="card" aria-label="Selected node">
      <header>
        <BreakpointCheckbox name="the selected node" nodes={nodes} />
        <span className="truncate grow">
          <TruncatedName text={node.name} />
        </span>
        <WatchToggle name="the selected node" nodes={nodes} />
      </header>
      {node.note && <p className="note">{node.note}</p>}
      {node.optimized && <DisableOptimizerSnippet />}
      {node.line && (
        <OpSource
          file={node.line.file}
          line={node.line.line}
          text={node.line.text}
          library={node.library_frame && { ...node.library_frame, source: node.library_frame.text }}
        />
      )}
      {node.op !== null && (
        <dl className="key-values node-details">
          <dt>Op</dt>
          <dd>
            {node.op}{" "}
            <span className="muted">
              {node.role !== "op" && `${node.role}, `}on {formatDevice(node.device)}
            </span>
          </dd>
          <NodeLinks title="Gradient of" names={[node.forward]} />
          <NodeLinks title="Weight" names={[node.weight === node.name ? null : node.weight]} />
          <NodeLinks title="Inputs" names={node.inputs} />
          <NodeLinks title="Control inputs" names={node.control_inputs} />
          <NodeLinks title="Outputs" names={outputs.length > 1 ? outputs : []} />
          <NodeLinks title="Consumers" names={node.consumers} />
          <NodeLinks title="Gradients" names={node.backward} />
        </dl>
      )}
    </article>
  );
}
