import type { ScopeStatistics } from "../api/generated";
import { useQuery } from "./query";
import { useDisplayedRecording } from "./recording";

/** Return the statistics of `scopes` in the cursor's run, up to the cursor. */
export function useStatistics(scopes: string[]): {
  statistics: Map<string, ScopeStatistics>;
  error?: string;
} {
  const { run, row, current, graph_version } = useDisplayedRecording().frame;
  const query = scopes.length ? { run, row: current < 0 ? null : row, scopes } : null;
  const { data, error } = useQuery("statistics", query, [row, graph_version]);
  return { statistics: new Map(data), error };
}
