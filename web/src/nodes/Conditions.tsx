import { X } from "lucide-react";
import { type SyntheticEvent, useState } from "react";
import { useShallow } from "zustand/react/shallow";
import { getErrorMessage, sendCommand } from "../api/http";
import { useLive } from "../state/live";
import { dispatchCommand } from "../state/runControl";
import { Button, ErrorMessage, TextInput } from "../ui/controls";

/** Show and edit the policy's conditions, which pause every client. */
export function Conditions() {
  const conditions = useLive(useShallow(({ broker }) => (broker?.live ? broker.policy.conditions : null)));
  const [text, setText] = useState("");
  const [error, setError] = useState("");
  if (!conditions) return null;
  const addCondition = (event: SyntheticEvent) => {
    event.preventDefault();
    sendCommand({ type: "add_condition", condition: text }).then(
      () => setText(""),
      (submitError) => setError(getErrorMessage(submitError)),
    );
  };
  return (
    <section className="conditions" aria-label="Conditions">
      <h2>Break on</h2>
      {conditions.map((condition) => (
        <div key={condition} className="flex-row">
          <i className="dot all" />
          <code className="truncate grow" title={condition}>
            {condition}
          </code>
          <Button
            iconOnly
            icon={X}
            label={`Remove ${condition}`}
            onClick={() => dispatchCommand({ type: "remove_condition", condition })}
          />
        </div>
      ))}
      <form className="flex-row" onSubmit={addCondition}>
        <TextInput
          className="grow"
          aria-label="Add a condition"
          placeholder="nan, harm, max>1e3 in ^dense"
          value={text}
          onChange={(event) => {
            setText(event.target.value);
            setError("");
          }}
        />
      </form>
      {error && <ErrorMessage>{error}</ErrorMessage>}
    </section>
  );
}
