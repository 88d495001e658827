/** Lists the nodes that TensorFlow's optimizer removed or fused, and the configuration that keeps them. */

import { useState } from "react";
import { formatCount, formatInteger } from "../lib/format";
import { useQuery } from "../state/query";
import { useDisplayedRecording } from "../state/recording";
import { revealNode } from "../state/view";
import { Dialog, Link, Snippet, TruncatedName } from "../ui/controls";

/** Show the ConfigProto that prevents TensorFlow from removing or fusing nodes. */
export function DisableOptimizerSnippet() {
  const code = useQuery("config", {}).data;
  return (
    <>
      <p className="muted">This configuration keeps every node that a run needs:</p>
      {code && <Snippet code={code} label="the ConfigProto" />}
    </>
  );
}

/** Show how many nodes matching `filter` never ran, with a dialog that lists them. */
export function MissingNodesFooter({ filter }: { filter: string }) {
  const { frame } = useDisplayedRecording();
  const missing = useQuery("missing", { pattern: filter }, frame.graph_version).data;
  const [open, setOpen] = useState(false);
  if (!missing?.count) return null;
  const title = `${formatCount(missing.count, filter ? "matching node" : "node")} did not run`;
  const showNode = (name: string) => {
    setOpen(false);
    revealNode(name);
  };
  return (
    <footer>
      <Link onClick={() => setOpen(true)}>{title}</Link>
      {open && (
        <Dialog title={title} onClose={() => setOpen(false)}>
          <div className="form">
            <p>
              The program created these nodes, but no run needed them, or TensorFlow's optimizer removed or
              fused them.
            </p>
            <ul className="names">
              {missing.first.map((name) => (
                <li key={name}>
                  <Link onClick={() => showNode(name)}>
                    <TruncatedName text={name} />
                  </Link>
                </li>
              ))}
              {missing.count > missing.first.length && (
                <li className="muted">
                  and {formatInteger(missing.count - missing.first.length)} more: filter the list to find one
                </li>
              )}
            </ul>
            <DisableOptimizerSnippet />
          </div>
        </Dialog>
      )}
    </footer>
  );
}
