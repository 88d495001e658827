import { CircleCheck, CircleX, TriangleAlert } from "lucide-react";
import type { Comparison } from "../api/generated";

const ICONS = { same: CircleCheck, different: CircleX, inconclusive: TriangleAlert };

/** Show the verdict of `comparison` and its summary. Only `same` is green. */
export function ComparisonVerdict({ comparison }: { comparison: Comparison }) {
  const { verdict, summary } = comparison;
  const Icon = ICONS[verdict];
  return (
    <p role="status" aria-label="Result of the comparison" className="diff-verdict" data-verdict={verdict}>
      <Icon size={16} aria-hidden />
      {summary}
    </p>
  );
}

/** List what `comparison` did not observe or compare, except the divergence, which has its own section. */
export function ComparisonGaps({ comparison }: { comparison: Comparison }) {
  const gaps = comparison.gaps.filter((gap) => gap !== comparison.divergence?.summary);
  if (!gaps.length) return null;
  return (
    <article className="card" aria-label="Gaps">
      <header>Gaps in the comparison</header>
      <ul className="diff-gaps">
        {gaps.map((gap) => (
          <li key={gap}>{gap}</li>
        ))}
      </ul>
    </article>
  );
}
