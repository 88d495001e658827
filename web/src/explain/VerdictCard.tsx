import { X } from "lucide-react";
import type { ExplainResponse } from "../api/generated";
import { setView } from "../state/view";
import { Button } from "../ui/controls";

/** Render the button that closes the explanation. */
export function CloseExplanationButton() {
  return (
    <Button
      iconOnly
      icon={X}
      label="Close the explanation"
      shortcut="Escape"
      onClick={() => setView({ finding: "" })}
    />
  );
}

/** Show the verdict of the whole recording, and each gap in what it observed. */
export function VerdictCard({ explanation, closable }: { explanation: ExplainResponse; closable: boolean }) {
  const { verdict, summary, gaps } = explanation;
  return (
    <article className={`card finding ${verdict}`} aria-label="Verdict">
      <header>
        <span className="grow">Verdict</span>
        {closable && <CloseExplanationButton />}
      </header>
      <p>{summary}</p>
      {gaps.length > 0 && (
        <section>
          <h3>Gaps</h3>
          <ul className="gap-list" aria-label="Gaps">
            {gaps.map((gap) => (
              <li key={gap}>{gap}</li>
            ))}
          </ul>
        </section>
      )}
    </article>
  );
}
