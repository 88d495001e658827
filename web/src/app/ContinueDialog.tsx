import { type SyntheticEvent, useState } from "react";
import { create } from "zustand";
import { getErrorMessage } from "../api/http";
import { useClient } from "../state/live";
import { type ResumeOptions, resumeUntilCondition } from "../state/runControl";
import { Button, Dialog, ErrorMessage, Select, TextInput } from "../ui/controls";

const CONDITIONS = [
  ["bad", "has NaN or infinity"],
  ["nan", "has NaN"],
  ["inf", "has infinity"],
  ...["max", "min", "range", "mean", "std"].flatMap((name) =>
    [">", "<"].map((operator) => [name + operator, `${name} ${operator}`] as const),
  ),
  ["harm", "does harm with a non-finite value"],
] as const;

// Stored outside the component, so that the form keeps its values when it is reopened.
const useFormState = create(() => ({
  byRuns: true,
  runs: "1",
  condition: "bad",
  threshold: "",
  pattern: "",
  breakpoints: true,
}));

/** Show a form that resumes the client for a number of runs, or until a condition matches. */
export function ContinueDialog({ onClose }: { onClose: () => void }) {
  const { byRuns, runs, condition, threshold, pattern, breakpoints } = useFormState();
  const updateForm = useFormState.setState;
  const paused = useClient((client) => !!client?.stop);
  const [error, setError] = useState("");
  const hasThreshold = /[<>]$/.test(condition);

  function buildResumeTarget(): ResumeOptions {
    const patternSuffix = pattern.trim() && condition !== "harm" ? ` in ${pattern}` : "";
    if (!byRuns) return { until: [condition + (hasThreshold ? threshold : "") + patternSuffix], breakpoints };
    if (!/^[1-9]\d{0,11}$/.test(runs.trim()))
      throw new Error("The number of runs must be a positive integer.");
    return { runs: Number(runs), breakpoints };
  }

  async function submitForm(event: SyntheticEvent) {
    event.preventDefault();
    try {
      await resumeUntilCondition(buildResumeTarget());
      onClose();
    } catch (submitError) {
      setError(getErrorMessage(submitError));
    }
  }

  return (
    <Dialog title="Continue" onClose={onClose}>
      <form className="form" onSubmit={submitForm}>
        <div className="flex-row">
          <label>
            <input
              type="radio"
              name="target"
              checked={byRuns}
              onChange={() => updateForm({ byRuns: true })}
            />{" "}
            For
          </label>
          <TextInput
            aria-label="Number of runs"
            data-autofocus={byRuns || undefined}
            size={6}
            value={runs}
            onFocus={(event) => event.target.select()}
            onChange={(event) => updateForm({ runs: event.target.value, byRuns: true })}
          />
          runs
        </div>
        <div className="flex-row">
          <label>
            <input
              type="radio"
              name="target"
              checked={!byRuns}
              onChange={() => updateForm({ byRuns: false })}
            />{" "}
            Until a tensor
          </label>
          <Select
            label="Condition"
            value={condition}
            options={CONDITIONS}
            onChange={(selectedCondition) => updateForm({ condition: selectedCondition, byRuns: false })}
          />
          {hasThreshold && (
            <TextInput
              aria-label="Threshold"
              size={7}
              placeholder="1e3"
              value={threshold}
              onChange={(event) => updateForm({ threshold: event.target.value, byRuns: false })}
            />
          )}
        </div>
        <label className="flex-row indented">
          among
          <TextInput
            aria-label="Tensors to test"
            className="grow"
            data-autofocus={!byRuns || undefined}
            placeholder="all tensors, or a regex such as ^dense"
            disabled={condition === "harm"}
            value={pattern}
            onChange={(event) => updateForm({ pattern: event.target.value, byRuns: false })}
          />
        </label>
        <label>
          <input
            type="checkbox"
            checked={breakpoints}
            onChange={() => updateForm({ breakpoints: !breakpoints })}
          />{" "}
          Also pause at breakpoints
        </label>
        {error && <ErrorMessage>{error}</ErrorMessage>}
        {!paused && <ErrorMessage>The client is no longer paused.</ErrorMessage>}
        <footer>
          <Button label="Cancel" onClick={onClose} />
          <Button type="submit" className="primary" label="Continue" disabled={!paused} />
        </footer>
      </form>
    </Dialog>
  );
}
