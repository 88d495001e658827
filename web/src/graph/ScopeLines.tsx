import type { Health, ReportedValue, ScopeStatistics } from "../api/generated";
import { formatNumber } from "../lib/format";
import { getStatistic, hasNonFinite } from "../lib/health";

export const TENSOR_ROLES = ["weight", "activation", "gradient"] as const;
export const MAX_REPORTS_PER_BOX = 3;

/** Format the standard deviation of `health`, or its kind of non-finite value if it has one. */
export function formatStandardDeviation(health: Health): string {
  if (hasNonFinite(health)) return health[0] > 0 ? "NaN" : health[0] ? "non-finite" : "inf";
  const std = getStatistic(health, "std");
  return Number.isNaN(std) ? "" : `±${formatNumber(std, 2)}`;
}

/** Show the standard deviations of a scope's weights, activations and gradients on one line. */
export function StatisticsLine({ statistics }: { statistics: ScopeStatistics | undefined }) {
  return (
    <div className="box-line">
      {TENSOR_ROLES.map((role) => {
        const health = statistics?.[role];
        if (!health || !formatStandardDeviation(health)) return null;
        const [mean, std] = [
          formatNumber(getStatistic(health, "mean")),
          formatNumber(getStatistic(health, "std")),
        ];
        return (
          <span
            key={role}
            className={hasNonFinite(health) ? "non-finite" : ""}
            title={`${role}: mean ${mean}, std ${std}`}
          >
            <b>{role[0]}</b> {formatStandardDeviation(health)}
          </span>
        );
      })}
    </div>
  );
}

/** Show the value of `report`, dimmed if it was reported before `run`. */
export function ReportLine({ report, run }: { report: ReportedValue; run: number }) {
  const className = report.run < run ? "faded" : Number.isFinite(report.value) ? "" : "non-finite";
  return (
    <div className={`box-line ${className}`} title={`reported in run ${report.run}`}>
      <span className="truncate">
        <b>{report.name}</b> {report.run < 0 ? "not reported yet" : formatNumber(report.value)}
      </span>
    </div>
  );
}
