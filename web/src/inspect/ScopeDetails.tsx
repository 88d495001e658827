import { useMemo } from "react";
import type { ScopeStatistics } from "../api/generated";
import { BlockChart } from "../cards/BlockChart";
import { createScopeItem, type GraphItem, getInitiallyOpenGroups, getLevel } from "../graph/items";
import { formatStandardDeviation, ReportLine, TENSOR_ROLES } from "../graph/ScopeLines";
import { formatInteger, formatNumber } from "../lib/format";
import type { Graph } from "../lib/graph";
import { getStatistic, hasNonFinite, STATISTICS } from "../lib/health";
import { findScope, getFullScopeTree, getRelativeName } from "../lib/scopes";
import { goToRun } from "../state/navigation";
import { useQuery } from "../state/query";
import { useDisplayedRecording } from "../state/recording";
import { useStatistics } from "../state/statistics";
import { selectScope } from "../state/view";
import { ErrorMessage, Link, TruncatedName } from "../ui/controls";
import { HealthPill } from "../ui/HealthPill";

function StatisticsTable({ statistics }: { statistics: ScopeStatistics }) {
  const rows = TENSOR_ROLES.flatMap((role) => (statistics[role] ? [{ role, health: statistics[role] }] : []));
  if (!rows.length)
    return <p className="absent">None of its weights, activations or gradients was observed in this run.</p>;
  return (
    <table className="plain-table statistics" aria-label="Statistics">
      <thead>
        <tr>
          <td />
          {STATISTICS.map((name) => (
            <th key={name} className="number">
              {name}
            </th>
          ))}
          <td />
        </tr>
      </thead>
      <tbody>
        {rows.map(({ role, health }) => (
          <tr key={role}>
            <th>{role}s</th>
            {STATISTICS.map((name) => (
              <td key={name} className="number">
                {Number.isNaN(getStatistic(health, name)) ? "–" : formatNumber(getStatistic(health, name), 2)}
              </td>
            ))}
            <td>
              <HealthPill health={health} />
            </td>
          </tr>
        ))}
      </tbody>
    </table>
  );
}

const MAX_LAYER_COUNT = 48;

/** Return the scopes inside `path` that the graph shows initially, in execution order. */
function listLayers(graph: Graph, path: string): string[] {
  const scope = findScope(getFullScopeTree(graph), path);
  if (!scope) return [];
  const root = createScopeItem(graph, scope);
  const open = getInitiallyOpenGroups(graph, root);
  const collectLayers = (item: GraphItem): GraphItem[] =>
    (item.members ?? getLevel(graph, item).children).flatMap((child) =>
      child.members || open.has(child.id)
        ? collectLayers(child)
        : child.scope && !child.backward
          ? child
          : [],
    );
  return collectLayers(root).map(({ name }) => name);
}

/**
 * Show the standard deviations of `layers` in columns, which exposes vanishing gradients and exploding
 * activations.
 */
function LayerTable(props: { scope: string; layers: string[]; statistics: Map<string, ScopeStatistics> }) {
  const { scope, layers, statistics } = props;
  const rows = layers.filter((layer) => Object.keys(statistics.get(layer) ?? {}).length);
  if (rows.length < 2) return null;
  return (
    <table className="plain-table statistics" aria-label="Standard deviation by scope">
      <thead>
        <tr>
          <th>std of</th>
          {TENSOR_ROLES.map((role) => (
            <th key={role} className="number">
              {role}s
            </th>
          ))}
        </tr>
      </thead>
      <tbody>
        {rows.map((layer) => (
          <tr key={layer}>
            <td>
              <Link className="truncate" onClick={() => selectScope(layer)}>
                <TruncatedName text={getRelativeName(layer, scope)} />
              </Link>
            </td>
            {TENSOR_ROLES.map((role) => {
              const health = statistics.get(layer)?.[role];
              return (
                <td key={role} className={`number ${health && hasNonFinite(health) ? "non-finite" : ""}`}>
                  {health && formatStandardDeviation(health)}
                </td>
              );
            })}
          </tr>
        ))}
      </tbody>
      {layers.length > MAX_LAYER_COUNT && (
        <caption className="secondary">
          The first {MAX_LAYER_COUNT} of {formatInteger(layers.length)} scopes
        </caption>
      )}
    </table>
  );
}

/** Show the statistics of `scope` in the cursor's run, and the series that the program reported for it. */
export function ScopeDetailsCard({ scope }: { scope: string }) {
  const { frame, graph } = useDisplayedRecording();
  const { run } = frame;
  const layers = useMemo(() => listLayers(graph, scope), [graph, scope]);
  const { statistics, error } = useStatistics([scope, ...layers.slice(0, MAX_LAYER_COUNT)]);
  const scopeStatistics = statistics.get(scope);
  const reports = frame.reports.filter((report) => report.scope === scope);
  const series = useQuery("series", reports.length ? { scope } : null, frame.recording.version).data;
  return (
    <article className="card" aria-label={`Scope ${scope || "of the whole model"}`}>
      <header>
        <span className="truncate grow">
          <TruncatedName text={scope || "Whole model"} />
        </span>
        <span className="secondary">run {run}</span>
      </header>
      {error && <ErrorMessage>{error}</ErrorMessage>}
      {scopeStatistics && <StatisticsTable statistics={scopeStatistics} />}
      {reports.map((report) => {
        const blocks = series?.find(({ name }) => name === report.name)?.blocks;
        return (
          <div key={report.name} className="series">
            <ReportLine report={report} run={run} />
            {blocks && (
              <BlockChart
                label={`Series ${report.name}`}
                blocks={blocks}
                dtype="float64"
                height={112}
                run={run}
                onSelect={(block) => goToRun(blocks.axes[0].first[block])}
              />
            )}
          </div>
        );
      })}
      <LayerTable scope={scope} layers={layers} statistics={statistics} />
    </article>
  );
}
