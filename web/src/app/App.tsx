import { Component, type ReactNode } from "react";
import { DiffView } from "../diff/DiffView";
import { ExplainBanner } from "../explain/ExplainBanner";
import { DisplayedRecordingContext, useRecordingState } from "../state/recording";
import { useView } from "../state/view";
import { TimeBar } from "../time/TimeBar";
import { ErrorMessage, Link } from "../ui/controls";
import { Overlays } from "../ui/Overlays";
import { Toasts } from "../ui/Toasts";
import { BrokerBanners, RecordingBanners } from "./Banners";
import { CaveatBanner } from "./StopCaveat";
import { TopBar } from "./TopBar";
import { WaitingScreen } from "./WaitingScreen";
import { Workspace } from "./Workspace";

class ErrorBoundary extends Component<{ children: ReactNode }, { error?: Error }> {
  state: { error?: Error } = {};

  static getDerivedStateFromError(error: Error) {
    return { error };
  }

  render() {
    if (!this.state.error) return this.props.children;
    return (
      <ErrorMessage>
        The page failed: {this.state.error.message}. The recording and the client are not affected.{" "}
        <Link onClick={() => location.assign(location.pathname)}>Reset the view</Link>
      </ErrorMessage>
    );
  }
}

function RecordingScreen() {
  const recording = useView((view) => view.recording);
  const isComparing = useView((view) => !!view.compare);
  const displayed = useRecordingState((state) => state.displayed);
  if (displayed?.frame.recording.id !== recording) return <WaitingScreen />;
  if (
    !displayed.frame.recording.runs &&
    displayed.frame.recording.status === "live" &&
    !displayed.graph.names.length
  ) {
    return <WaitingScreen />;
  }
  return (
    <DisplayedRecordingContext key={recording} value={displayed}>
      {isComparing ? (
        <DiffView />
      ) : (
        <>
          <TimeBar />
          <RecordingBanners />
          <ExplainBanner />
          <Workspace />
          <CaveatBanner />
        </>
      )}
    </DisplayedRecordingContext>
  );
}

/** Render the whole page. */
export function App() {
  return (
    <ErrorBoundary>
      <TopBar />
      <BrokerBanners />
      <RecordingScreen />
      <Overlays />
      <Toasts />
    </ErrorBoundary>
  );
}
