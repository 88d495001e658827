import { formatDevice } from "../lib/format";
import { useClient } from "../state/live";
import { useDisplayedRecording } from "../state/recording";
import { selectScope, setView, useView } from "../state/view";
import { EmptyState, Link, Select } from "../ui/controls";
import { GraphExplorer } from "./Explorer";
import { ReportLine } from "./ScopeLines";

function NoGraph() {
  const status = useClient((client) => client?.status);
  if (status === "paused")
    return <EmptyState>No graph has arrived yet. It is built from what runs, so press Step.</EmptyState>;
  if (status === "running") return <EmptyState>Waiting for the client to send its graph.</EmptyState>;
  return <EmptyState>This recording has no graph. Its tensors are in the table below.</EmptyState>;
}

/** Show the graph explorer, the device selector and the reports on the whole model. */
export function GraphPane() {
  const { graph, frame } = useDisplayedRecording();
  const devices = graph.columns.devices.names;
  const selectedDevice = useView((view) => view.device);
  const device = selectedDevice ? devices.indexOf(selectedDevice) : -1;
  const options = devices.filter(Boolean).map((name) => [name, formatDevice(name)] as const);
  const reports = frame.reports.filter(({ scope }) => !scope).slice(0, 4);
  return (
    <section className="pane" aria-label="Graph">
      <header>
        <h2>Graph</h2>
        {options.length > 1 && (
          <Select
            label="Device"
            value={selectedDevice}
            options={[["", "All devices"], ...options]}
            onChange={(name) => setView({ device: name })}
          />
        )}
        <span className="grow secondary truncate">{frame.kinds[frame.kind]?.kind.phase}</span>
        {reports.map((report) => (
          <Link key={report.name} className="plain" onClick={() => selectScope("")}>
            <ReportLine report={report} run={frame.run} />
          </Link>
        ))}
      </header>
      {graph.names.length ? <GraphExplorer key={device} device={device} /> : <NoGraph />}
    </section>
  );
}
