import type { ReactNode } from "react";
import { formatDevice, formatInteger, getNodeName } from "../lib/format";
import { useDisplayedRecording } from "../state/recording";
import { revealNode } from "../state/view";
import { EmptyState, Link } from "../ui/controls";

const MAX_NAME_COUNT = 8;
const MAX_KIND_COUNT = 200;

function NodeNamesCell({ names }: { names: string[] }) {
  if (!names.length) return <td className="muted">none</td>;
  return (
    <td>
      {names.slice(0, MAX_NAME_COUNT).map((name) => (
        <div key={name}>
          <Link onClick={() => revealNode(getNodeName(name), name === getNodeName(name) ? "" : name)}>
            {name}
          </Link>
        </div>
      ))}
      {names.length > MAX_NAME_COUNT && (
        <span className="muted" title={names.slice(MAX_NAME_COUNT).join("\n")}>
          and {formatInteger(names.length - MAX_NAME_COUNT)} more
        </span>
      )}
    </td>
  );
}

/** Show one row for each run kind, with its run count up to the cursor. */
export function RunsTable({ tabs }: { tabs: ReactNode }) {
  const { kinds, kind: currentKind } = useDisplayedRecording().frame;
  const observedKinds = [...kinds.entries()].filter(([, { count }]) => count);
  const rows = observedKinds.filter(
    ([kindIndex], index) => index >= observedKinds.length - MAX_KIND_COUNT || kindIndex === currentKind,
  );
  const hasPhases = rows.some(([, { kind }]) => kind.phase);
  return (
    <>
      <header>
        {tabs}
        {rows.length < observedKinds.length && (
          <span className="secondary">
            the latest {formatInteger(rows.length)} of {formatInteger(observedKinds.length)} run kinds
          </span>
        )}
      </header>
      {rows.length ? (
        <div className="scroll">
          <table className="plain-table" aria-label="Session runs">
            <thead>
              <tr>
                {hasPhases && <th>Phase</th>}
                <th>Feeds</th>
                <th>Fetches</th>
                <th>Targets</th>
                <th>Devices</th>
                <th className="number">Count</th>
              </tr>
            </thead>
            <tbody>
              {rows.map(([kindIndex, { kind, count }]) => (
                <tr key={kindIndex} aria-current={kindIndex === currentKind}>
                  {hasPhases && <td>{kind.phase}</td>}
                  <NodeNamesCell names={kind.feeds} />
                  <NodeNamesCell names={kind.fetches} />
                  <NodeNamesCell names={kind.targets} />
                  <td>{kind.devices.map(formatDevice).join(", ")}</td>
                  <td className="number">{formatInteger(count)}</td>
                </tr>
              ))}
            </tbody>
          </table>
        </div>
      ) : (
        <EmptyState>No run has started yet.</EmptyState>
      )}
    </>
  );
}
