import { ChevronFirst, ChevronLast, ChevronLeft, ChevronRight, Redo2, Undo2 } from "lucide-react";
import {
  followLatest,
  goToRun,
  moveByRuns,
  moveToAdjacentEntry,
  seekToStop,
  useSeekCondition,
} from "../state/navigation";
import { useDisplayedRecording } from "../state/recording";
import { useView } from "../state/view";
import { Button, Field, TextInput } from "../ui/controls";
import { showToast } from "../ui/Toasts";
import { RunSlider } from "./RunSlider";

/** Show the controls of the time cursor, which all panes share. */
export function TimeBar() {
  const { frame } = useDisplayedRecording();
  const isCursorPinned = useView((view) => !!(view.run || view.row));
  const condition = useSeekCondition((state) => state.condition);
  const { runs: runCount, rows: rowCount } = frame.recording;
  const goToEnteredRun = (text: string) =>
    /^\d+$/.test(text.trim())
      ? goToRun(Number(text))
      : showToast(`The run must be an integer from 0 to ${runCount - 1}.`);
  return (
    <nav className="time-bar" aria-label="Time">
      <div className="button-group">
        <Button
          iconOnly
          icon={ChevronFirst}
          label="Continue back"
          shortcut="<"
          disabled={!rowCount}
          onClick={() => seekToStop(-1)}
        />
        <Button
          iconOnly
          icon={Undo2}
          label="Step back"
          shortcut=","
          disabled={!rowCount}
          onClick={() => moveToAdjacentEntry(-1)}
        />
        <Button
          iconOnly
          icon={Redo2}
          label="Step forward"
          shortcut="."
          disabled={!rowCount}
          onClick={() => moveToAdjacentEntry(1)}
        />
        <Button
          iconOnly
          icon={ChevronLast}
          label="Continue forward"
          shortcut=">"
          disabled={!rowCount}
          onClick={() => seekToStop(1)}
        />
      </div>
      <TextInput
        aria-label="Condition to search for"
        className="seek-condition"
        placeholder="breakpoints, or: nan"
        title="Where Continue back and Continue forward stop: a condition such as nan or max>1e3 in ^dense. Enter searches forward, and Shift+Enter back."
        value={condition}
        onChange={(event) => useSeekCondition.setState({ condition: event.target.value })}
        onKeyDown={(event) => event.key === "Enter" && seekToStop(event.shiftKey ? -1 : 1)}
      />
      <RunSlider />
      <Button
        iconOnly
        icon={ChevronLeft}
        label="Previous run"
        shortcut="ArrowLeft"
        disabled={frame.run <= 0}
        onClick={() => moveByRuns(-1)}
      />
      <span className="muted">run</span>
      <Field
        aria-label="Run"
        className="run-field"
        disabled={!runCount}
        value={runCount ? String(frame.run) : ""}
        onCommit={goToEnteredRun}
      />
      <Button
        iconOnly
        icon={ChevronRight}
        label="Next run"
        shortcut="ArrowRight"
        disabled={frame.run >= runCount - 1}
        onClick={() => moveByRuns(1)}
      />
      <Button
        label="Latest"
        shortcut="L"
        className={isCursorPinned ? "highlighted" : ""}
        disabled={!isCursorPinned}
        onClick={followLatest}
      />
    </nav>
  );
}
