import { Info, Minus, Plus } from "lucide-react";
import type { ReactNode } from "react";
import { NodeFlag, PolicyFlag } from "../api/generated";
import { formatOpType } from "../lib/format";
import type { Graph } from "../lib/graph";
import { getStatistic } from "../lib/health";
import { getCoverage } from "../lib/policyFlags";
import { buildNodeMenu } from "../nodes/PolicyToggles";
import { usePolicyFlags } from "../state/policy";
import { selectNode, selectScope } from "../state/view";
import { Button } from "../ui/controls";
import { HealthPill } from "../ui/HealthPill";
import { showMenu } from "../ui/Overlays";
import { formatItemSize, type GraphItem } from "./items";
import type { LayoutBox } from "./layout";
import type { NodeHealth } from "./nodeHealth";

interface GraphBoxProps {
  graph: Graph;
  item: GraphItem;
  box: LayoutBox;
  nodeHealth: NodeHealth | null;
  /** CSS classes: any of selected, current, highlighted and not-executed. */
  states: string[];
  onToggle: (box: LayoutBox) => void;
  children: ReactNode;
}

/** Draw the `box` of an op or a group, with its breakpoint, shape and health. */
export function GraphBox({ graph, item, box, nodeHealth, states, onToggle, children }: GraphBoxProps) {
  const breakpointCoverage = usePolicyFlags(({ policyFlags }) =>
    getCoverage(policyFlags, item.nodes, PolicyFlag.breakpoint),
  );
  const isOp = item.kind === "op";
  const hasOpFlag = (flag: number) => isOp && graph.hasFlag(item.nodes[0], flag);
  const isConstant = isOp && graph.isConstant(item.nodes[0]);
  const toggleItem = {
    label: `${box.open ? "Collapse" : "Expand"} ${item.name}`,
    action: () => onToggle(box),
  };
  const classes = [
    `box ${item.kind}`,
    box.open && "open",
    nodeHealth?.stale && "stale",
    nodeHealth?.nonFinite && "has-non-finite",
    item.backward && "backward",
    isConstant && "constant",
    hasOpFlag(NodeFlag.weight | NodeFlag.feed) && "feed-or-weight",
    ...states,
  ];
  const pill = nodeHealth?.health && (
    <HealthPill
      health={nodeHealth.health}
      caption={nodeHealth.caption}
      countsOnly={Number.isNaN(getStatistic(nodeHealth.health, "mean")) && !isOp}
    />
  );
  return (
    // biome-ignore lint/a11y/useKeyWithClickEvents: the node list provides the same selection from the keyboard
    <fieldset
      className={classes.filter(Boolean).join(" ")}
      aria-label={item.name}
      style={{ left: box.x, top: box.y, width: box.width, height: box.height }}
      onClick={(event) => {
        if ((event.target as Element).closest(".expand-toggle")) return;
        if (isOp) selectNode(item.name);
        else if (item.kind === "scope") selectScope(item.name);
      }}
      onDoubleClick={(event) =>
        isOp || (event.target as Element).closest(".expand-toggle") || toggleItem.action()
      }
      onContextMenu={(event) =>
        showMenu(event, item.name, [...buildNodeMenu(item.nodes), ...(isOp ? [] : [toggleItem])])
      }
    >
      <div className="box-title">
        {(breakpointCoverage === "all" || breakpointCoverage === "some") && (
          <i className={`dot ${breakpointCoverage}`} title="Breakpoint" />
        )}
        <span className="truncate" title={item.name}>
          {item.label}
        </span>
        {hasOpFlag(NodeFlag.hasNote) && <Info size={12} className="note-icon" aria-label="Has a note" />}
        {!isOp && <span className="secondary">{formatItemSize(item)}</span>}
        {(!isOp || isConstant) && pill}
        {!isOp && (
          <Button
            iconOnly
            className="expand-toggle"
            icon={box.open ? Minus : Plus}
            label={toggleItem.label}
            onClick={toggleItem.action}
          />
        )}
      </div>
      {isOp && !isConstant && (
        <div className="box-detail">
          <span className="truncate" title={graph.getOpType(item.nodes[0])}>
            {formatOpType(item.label, graph.getOpType(item.nodes[0]))}
          </span>
          {nodeHealth?.shape && (
            <span className="box-shape" title={nodeHealth.shape}>
              {nodeHealth.shape}
            </span>
          )}
          {pill}
        </div>
      )}
      {children}
    </fieldset>
  );
}
