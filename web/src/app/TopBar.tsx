import { GitCompareArrows, Keyboard, SunMoon } from "lucide-react";
import { Fragment, useEffect, useState } from "react";
import { create } from "zustand";
import { persist } from "zustand/middleware";
import icon from "../icon.svg";
import { useRecordingOptions, useRecordings } from "../state/recordings";
import { openRecording, setView, useView } from "../state/view";
import { Button, Dialog, Select } from "../ui/controls";
import { RunControls } from "./RunControls";
import { ClientStatus } from "./Status";
import { listShortcuts } from "./shortcuts";

const useTheme = create(persist(() => ({ flipped: false }), { name: "theme" }));

function ThemeButton() {
  const isInverted = useTheme((theme) => theme.flipped);
  useEffect(() => {
    document.documentElement.classList.toggle("inverted-theme", isInverted);
  }, [isInverted]);
  const toggleTheme = () => useTheme.setState({ flipped: !isInverted });
  return <Button iconOnly icon={SunMoon} label="Toggle the color theme" shortcut="T" onClick={toggleTheme} />;
}

function HelpButton() {
  const [shortcuts, setShortcuts] = useState<[string, string][] | null>(null);
  return (
    <>
      <Button
        iconOnly
        icon={Keyboard}
        label="Keyboard shortcuts"
        shortcut="?"
        onClick={() => setShortcuts(listShortcuts())}
      />
      {shortcuts && (
        <Dialog title="Keyboard shortcuts" onClose={() => setShortcuts(null)}>
          <dl className="key-values shortcuts">
            {shortcuts.map(([keys, label]) => (
              <Fragment key={keys}>
                <dt>
                  <kbd>{keys.replace("ArrowLeft", "←").replace("ArrowRight", "→")}</kbd>
                </dt>
                <dd>{label}</dd>
              </Fragment>
            ))}
          </dl>
        </Dialog>
      )}
    </>
  );
}

function CompareButton() {
  const recording = useView((view) => view.recording);
  const isComparing = useView((view) => !!view.compare);
  const recordings = useRecordings((state) => state.recordings) ?? [];
  const recordingIndex = recordings.findIndex(({ id }) => id === recording);
  const otherRecording =
    recordingIndex < 0 ? undefined : (recordings[recordingIndex - 1] ?? recordings[recordingIndex + 1]);
  return (
    <Button
      icon={GitCompareArrows}
      label="Compare"
      title={
        otherRecording
          ? "Find where this recording and another diverge"
          : "Comparing needs two recordings in the store"
      }
      aria-pressed={isComparing}
      disabled={!otherRecording && !isComparing}
      onClick={() => setView({ compare: isComparing ? "" : (otherRecording?.id ?? "") })}
    />
  );
}

/** Show the recording selector, the run controls, the client status and the global buttons. */
export function TopBar() {
  const recording = useView((view) => view.recording);
  const options = useRecordingOptions();
  const isListed = options.some(([id]) => id === recording);
  return (
    <header className="top-bar">
      <h1>
        <img src={icon} alt="" width={18} height={18} /> tfdbg-broker
      </h1>
      {options.length > 0 && (
        <Select
          label="Recording"
          className="picker"
          value={recording}
          options={isListed ? options : [[recording, "Choose a recording"], ...options]}
          onChange={openRecording}
        />
      )}
      <RunControls />
      <ClientStatus />
      <CompareButton />
      <ThemeButton />
      <HelpButton />
    </header>
  );
}
