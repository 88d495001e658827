/** The explanation of the displayed recording, and the actions that navigate to its findings. */

import { useMemo } from "react";
import { create } from "zustand";
import type { ExceptionReport, ExplainResponse, Finding, PathStep } from "../api/generated";
import { getNodeName } from "../lib/format";
import type { Graph } from "../lib/graph";
import { goToRow, goToRun } from "../state/navigation";
import { revealNode, revealTensor, setView, showSource, useView } from "../state/view";

/** The explanation of the displayed recording, which `ExplainBanner` keeps current. */
export const useExplanation = create<{ explanation?: ExplainResponse }>(() => ({}));

/** Return the key that identifies a finding in the URL. */
export function getFindingKey({ tensor, run }: Finding): string {
  return `${run} ${tensor}`;
}

/** Return the open finding, if there is one. */
export function useFinding(): Finding | undefined {
  const key = useView((view) => view.finding);
  return useExplanation(({ explanation }) =>
    explanation?.findings.find((finding) => getFindingKey(finding) === key),
  );
}

/** Return the nodes of `graph` through which the open finding's non-finite value propagated. */
export function useExplainedPath(graph: Graph): ReadonlySet<number> {
  const finding = useFinding();
  const names = JSON.stringify(
    finding ? [finding, ...finding.path].map(({ tensor }) => getNodeName(tensor)) : [],
  );
  return useMemo(() => new Set(graph.findNodes(JSON.parse(names))), [graph, names]);
}

/** Move the cursor to a step of a propagation path, and reveal its tensor. */
export function showStep({ tensor, run, row }: PathStep): void {
  if (row === null) goToRun(run);
  else goToRow(row);
  revealTensor(tensor);
}

/** Open `finding`, and move the cursor, the selection and the source view to it. */
export function openFinding(finding: Finding): void {
  // Prefer the end of the run, where its effects are visible too, unless a later entry overwrites it.
  const isOverwritten =
    finding.row !== null && useExplanation.getState().explanation?.overwritten.includes(finding.row);
  showStep(isOverwritten ? finding : { ...finding, row: null });
  setView({ finding: getFindingKey(finding), device: "", ...(finding.file ? { tab: "source" } : {}) });
}

/** Open the explanation of the recording as a whole. */
export function openVerdict(): void {
  setView({ finding: "verdict" });
}

/** Open the explanation at the run, the op and the line of an exception. */
export function openException({ run, node, file, line }: ExceptionReport): void {
  if (run !== null) goToRun(run);
  if (node) revealNode(node);
  if (file && line) showSource(file, line);
  openVerdict();
}
