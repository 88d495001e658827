import { SearchCheck } from "lucide-react";
import { useEffect } from "react";
import type { ExceptionReport, ExplainResponse } from "../api/generated";
import { formatCount, getBaseName } from "../lib/format";
import { NON_FINITE_FLAGS } from "../lib/health";
import { useClient } from "../state/live";
import { useQuery } from "../state/query";
import { useDisplayedRecording } from "../state/recording";
import { Banner } from "../ui/Banner";
import { Button } from "../ui/controls";
import { formatExceptionTitle } from "./ExceptionCard";
import { openException, openFinding, openVerdict, useExplanation } from "./findings";

function ExplainButton({ danger, onClick }: { danger: boolean; onClick: () => void }) {
  return (
    <Button
      icon={SearchCheck}
      label="Explain"
      shortcut="E"
      className={danger ? "danger" : ""}
      onClick={onClick}
    />
  );
}

function FileAndLine({ file, line }: { file: string | null; line: number | null }) {
  return file && <code>{`${getBaseName(file)}:${line}`}</code>;
}

function ExceptionBanner({ exception, isOnlyBanner }: { exception: ExceptionReport; isOnlyBanner: boolean }) {
  const showException = () => openException(exception);
  const action = isOnlyBanner ? (
    <ExplainButton danger onClick={showException} />
  ) : (
    <Button label="Show exception" onClick={showException} />
  );
  return (
    <Banner severity="error" actions={action}>
      <div className="truncate">
        <b>{formatExceptionTitle(exception)}:</b> {exception.summary}{" "}
        <FileAndLine file={exception.file} line={exception.line} />
      </div>
    </Banner>
  );
}

function VerdictBanner({ explanation, running }: { explanation: ExplainResponse; running: boolean }) {
  const { verdict, summary, gaps, findings } = explanation;
  const firstFinding = findings.at(0);
  const suspect = firstFinding?.harmful === false ? undefined : firstFinding;
  // A running program is usually inside a run, and that gap must not make the banner change color each step.
  const isWarning = verdict === "inconclusive" && (!running || !!suspect);
  const severity = verdict === "harm" ? "error" : isWarning ? "warning" : "info";
  const action = (
    <ExplainButton
      danger={verdict === "harm"}
      onClick={() => (firstFinding ? openFinding(firstFinding) : openVerdict())}
    />
  );
  return (
    <Banner key={severity} severity={severity} closable={verdict !== "harm"} actions={action}>
      <div className="truncate">
        {verdict === "inconclusive" && <b>Inconclusive. </b>}
        {suspect ? (
          <>
            <b>
              Run {suspect.run}
              {suspect.rank !== null && ` on rank ${suspect.rank}`}:
            </b>{" "}
            {suspect.summary} <FileAndLine file={suspect.file} line={suspect.line} />
          </>
        ) : verdict === "inconclusive" ? (
          <>
            {gaps[0]}{" "}
            {gaps.length > 1 && <span className="muted">{formatCount(gaps.length - 1, "more gap")}</span>}
          </>
        ) : (
          summary
        )}
      </div>
    </Banner>
  );
}

/** Fetch the explanation of the displayed recording, and show its verdict and fatal exception as banners. */
export function ExplainBanner() {
  const { recording, strip, exception_count: exceptionCount } = useDisplayedRecording().frame;
  const running = useClient((client) => client?.status === "running");
  const isVerdictFinal = useExplanation(({ explanation }) => explanation?.verdict === "harm");
  const hasNonFiniteRun = strip.flags.some((flags) => flags & NON_FINITE_FLAGS);
  // Later runs cannot change which harm came first.
  const { data, error } = useQuery(
    "explain",
    hasNonFiniteRun || exceptionCount > 0 || recording.status !== "live" ? {} : null,
    isVerdictFinal && running ? "final" : recording.version,
  );
  useEffect(() => {
    useExplanation.setState({ explanation: data });
    return () => useExplanation.setState({ explanation: undefined });
  }, [data]);

  if (error)
    return (
      <Banner severity="warning">The recording could not be analyzed, so it has no verdict: {error}</Banner>
    );
  if (!data) return null;
  const failure = data.exceptions.find((exception) => exception.fatal);
  const hasVerdictBanner = failure
    ? data.findings.some((finding) => finding.harmful !== false)
    : data.findings.length > 0 || data.verdict !== "clean";
  return (
    <>
      {hasVerdictBanner && <VerdictBanner explanation={data} running={running} />}
      {failure && <ExceptionBanner exception={failure} isOnlyBanner={!hasVerdictBanner} />}
    </>
  );
}
