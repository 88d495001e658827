import { Activity, Eye } from "lucide-react";
import { PolicyFlag } from "../api/generated";
import { getCoverage } from "../lib/policyFlags";
import { useLive } from "../state/live";
import { setBreakpoint, setWatch, usePolicyFlags, watchAllNodes } from "../state/policy";
import { useRecordingState } from "../state/recording";
import { continueToNodes } from "../state/runControl";
import { Button } from "../ui/controls";
import type { MenuItem } from "../ui/Overlays";

interface ToggleProps {
  name: string;
  nodes: readonly number[];
}

/** Render a checkbox that sets a breakpoint on `nodes`. It is indeterminate if only some of them have one. */
export function BreakpointCheckbox({ name, nodes }: ToggleProps) {
  const coverage = usePolicyFlags(({ policyFlags }) =>
    getCoverage(policyFlags, nodes, PolicyFlag.breakpoint),
  );
  return (
    <input
      type="checkbox"
      className="breakpoint"
      aria-label={`Breakpoint on ${name}`}
      title={
        coverage === "unwatchable" ? "The node has no output that can be watched" : `Breakpoint on ${name}`
      }
      checked={coverage === "all"}
      disabled={coverage === "unwatchable"}
      ref={(checkbox) => {
        if (checkbox) checkbox.indeterminate = coverage === "some";
      }}
      onChange={() => setBreakpoint(nodes, coverage !== "all")}
    />
  );
}

/** Render a button that toggles recording the values of `nodes`. It is hidden in replay. */
export function WatchToggle({ name, nodes }: ToggleProps) {
  const coverage = usePolicyFlags(({ policyFlags }) => getCoverage(policyFlags, nodes, PolicyFlag.watched));
  const isHealthOnly =
    usePolicyFlags(({ policyFlags }) => getCoverage(policyFlags, nodes, PolicyFlag.health)) !== "none" &&
    coverage === "none";
  if (!useLive(({ broker }) => broker?.live)) return null;
  return (
    <Button
      iconOnly
      icon={isHealthOnly ? Activity : Eye}
      className={isHealthOnly ? "watch health-only" : "watch"}
      label={`Watch ${name}`}
      title={`Record its values without pausing${isHealthOnly ? ". Currently only its health is recorded" : ""}`}
      aria-pressed={coverage === "all" || (coverage === "some" && "mixed")}
      disabled={coverage === "unwatchable"}
      onClick={() => setWatch(nodes, coverage !== "all")}
    />
  );
}

/** Return the context menu items for `nodes`, which all panes share. */
export function buildNodeMenu(nodes: readonly number[]): MenuItem[] {
  const { policyFlags } = usePolicyFlags.getState();
  const names = useRecordingState.getState().displayed?.graph.names ?? [];
  const breakpointCoverage = getCoverage(policyFlags, nodes, PolicyFlag.breakpoint);
  const isWatched = getCoverage(policyFlags, nodes, PolicyFlag.watched) === "all";
  const disabled = breakpointCoverage === "unwatchable";
  const items = [
    {
      label: breakpointCoverage === "all" ? "Remove breakpoint" : "Set breakpoint",
      action: () => setBreakpoint(nodes, breakpointCoverage !== "all"),
      disabled,
    },
    { label: "Continue to", action: () => continueToNodes(nodes.map((node) => names[node])), disabled },
  ];
  if (useLive.getState().broker?.live) {
    items.push({
      label: isWatched ? "Stop watching" : "Watch",
      action: () => setWatch(nodes, !isWatched),
      disabled,
    });
  }
  return items;
}

/** Render the buttons that record the values or the health of all nodes. */
export function WatchAllButtons() {
  return (
    <div className="flex-row">
      <Button icon={Eye} label="Watch all values" onClick={() => watchAllNodes("values")} />
      <Button
        label="Watch all health"
        title="Counts and statistics, with no values"
        onClick={() => watchAllNodes("health")}
      />
    </div>
  );
}
