import { FastForward, Pause, Play, StepForward, Unplug } from "lucide-react";
import { useState } from "react";
import { isActive, useClient, useLive } from "../state/live";
import { interruptClient, resumeClient, stepClient } from "../state/runControl";
import { Button } from "../ui/controls";
import { ContinueDialog } from "./ContinueDialog";

/** Show the step, continue, pause and detach buttons of a live broker. */
export function RunControls() {
  const live = useLive(({ broker }) => broker?.live);
  const connected = useLive(({ connection }) => connection === "open");
  const paused = useClient((client) => !!client?.stop) && connected;
  const running = useClient((client) => client?.status === "running" && !client.pausing) && connected;
  const attached = useClient((client) => isActive(client) && !client.detached) && connected;
  const [isDialogOpen, setDialogOpen] = useState(false);
  if (!live) return null;
  // Use aria-disabled, because a button that is disabled between two steps would lose keyboard focus.
  const getActionProps = (enabled: boolean, action: () => void) => ({
    "aria-disabled": !enabled,
    onClick: () => enabled && action(),
  });
  return (
    <div className="run-controls" role="toolbar" aria-label="Run control">
      <Button icon={StepForward} label="Step" shortcut="S" {...getActionProps(paused, stepClient)} />
      <Button
        icon={Play}
        label="Continue"
        shortcut="C"
        className="primary"
        {...getActionProps(paused, resumeClient)}
      />
      <Button
        icon={FastForward}
        label="Until…"
        aria-label="Continue until…"
        shortcut="U"
        {...getActionProps(paused, () => setDialogOpen(true))}
      />
      <Button
        icon={Pause}
        label="Pause"
        shortcut="P"
        {...getActionProps(running, () => interruptClient("pause"))}
      />
      <Button
        icon={Unplug}
        label="Detach"
        shortcut="Shift+D"
        {...getActionProps(attached, () => interruptClient("detach"))}
      />
      {isDialogOpen && <ContinueDialog onClose={() => setDialogOpen(false)} />}
    </div>
  );
}
