"""Selects the runs to trace, and the origins to report as causes."""

from collections import defaultdict

from tfdbg_broker.analysis.dataflow.run_dataflow import TensorInstance, get_preferred_watches
from tfdbg_broker.analysis.explain.backward_trace import OriginTracer, PropagationPath
from tfdbg_broker.analysis.explain.fault_groups import merge_findings
from tfdbg_broker.analysis.explain.finding_builder import MASK_INPUT_ADVICE, FindingBuilder, is_masked
from tfdbg_broker.analysis.explain.forward_trace import trace_forward
from tfdbg_broker.analysis.explain.harm import HarmResult, Sinks, assess_harm, find_sinks
from tfdbg_broker.analysis.explain.nonfinite_index import NonFiniteIndex
from tfdbg_broker.analysis.explain.results import Finding
from tfdbg_broker.analysis.explain.steps import StepCounter
from tfdbg_broker.common.tensors import get_node_name
from tfdbg_broker.store import Recording

MAX_FINDINGS = 50  # applies separately to the harmful findings and to the others
RUNS_AFTER_HARM = 5  # once the weights are non-finite, later runs mostly repeat the same findings


class CauseSearch:
    """One search for the findings of a recording."""

    def __init__(self, recording: Recording, steps: StepCounter) -> None:
        self._recording = recording
        self._nonfinite_index = NonFiniteIndex(recording)
        self._tracer = OriginTracer(recording)
        self._builder = FindingBuilder(self._tracer, steps)
        self._harmful_findings: dict[str, Finding] = {}  # by tensor
        self._harm_results: dict[str, HarmResult] = {}  # of those findings
        self._other_findings: dict[str, Finding] = {}
        self._harmless_tensors: set[str] = set()  # they were non-finite in a complete run without harm
        self.is_truncated = False  # findings beyond MAX_FINDINGS were omitted

    def collect_findings(self) -> list[Finding]:
        """Analyze the runs that can have a new finding, and return the findings with the harmful first."""
        # Both by the results of the run: the watches that were non-finite, and those of them at a sink.
        analyzed_watches: defaultdict[tuple[str, ...], set[int]] = defaultdict(set)
        sink_watches: defaultdict[tuple[str, ...], set[int]] = defaultdict(set)
        remaining_run_count = RUNS_AFTER_HARM
        failed_runs = {exception.run for exception in self._recording.exceptions if exception.run is not None}
        table = self._recording.runs
        for run, watches in self._nonfinite_index.iter_distinct_runs(failed_runs):
            fetches = table.kinds[table.kind[run]].fetches
            if watches <= analyzed_watches[fetches] and (
                self._harmful_findings
                or (sink_watches[fetches].isdisjoint(watches) and run not in failed_runs)
            ):
                continue
            if self._harmful_findings and (remaining_run_count := remaining_run_count - 1) < 0:
                break
            sinks = find_sinks(self._tracer, run)
            self._analyze_run(run, sinks)
            analyzed_watches[fetches] |= watches if table.complete[run] else set()
            update_inputs = [
                source for write in sinks.unobserved_updates for source in self._tracer.get_inputs(write)
            ]
            for instance in (
                *sinks.results,
                *sinks.masked_results,
                *sinks.gradients,
                *sinks.weights,
                *update_inputs,
            ):
                sink_watches[fetches].update(get_preferred_watches(self._recording, instance.tensor))
        return self._sort_findings()

    def _analyze_run(self, run: int, sinks: Sinks) -> None:
        results = assess_harm(self._tracer, run, sinks)
        causes = self._select_root_causes(run, sinks, [result for result in results if result.reached])
        if not self._harmful_findings:
            self._add_other_findings(run, sinks, results, bool(causes))
        else:
            # After the first harm, a non-finite value of unknown origin is assumed to be its consequence.
            causes = [
                cause
                for cause in causes
                if self._tracer.classify_origin(cause.propagation) not in ("weight", "unseen")
            ]
        for cause in sorted(causes, key=lambda cause: self._get_sort_key(cause.propagation.start)):
            tensor = cause.propagation.start.tensor
            if tensor not in self._harmful_findings and self._check_capacity(self._harmful_findings):
                self._harmful_findings[tensor] = self._builder.build_harmful_finding(cause)
                self._harm_results[tensor] = cause

    def _check_capacity(self, findings: dict[str, Finding]) -> bool:
        """Return whether `findings` can take another finding, and set `is_truncated` if not."""
        self.is_truncated |= len(findings) >= MAX_FINDINGS
        return len(findings) < MAX_FINDINGS

    def _get_sort_key(self, instance: TensorInstance) -> tuple[int, bool, bool, bool, int]:
        """Return a key that sorts `instance` by execution order, with backward ops and masks last.

        A backward op can run before the forward op that has the same fault.
        """
        is_backward = self._tracer.get_node(instance).forward is not None
        is_mask = self._tracer.is_additive_mask(instance)
        return instance.run, is_backward, is_mask, instance.row is None, instance.row or 0

    def _is_expected(self, result: HarmResult) -> bool:
        """Return whether the value of `result` is deliberate, or was harmless in an earlier run."""
        propagation = result.propagation
        return propagation.start.tensor in self._harmless_tensors or self._tracer.is_mask_origin(propagation)

    def _select_root_causes(self, run: int, sinks: Sinks, candidates: list[HarmResult]) -> list[HarmResult]:
        """Return the `candidates` to report for `run`, or other origins of its `sinks` if all are expected.

        An expected value is reported only if no new value, and no unwatched input, can be the cause.
        """
        if not candidates:
            return []
        causes = [result for result in candidates if not self._is_expected(result)]
        if not causes:
            results = assess_harm(self._tracer, run, sinks, follow_all=True)
            causes = [result for result in results if result.reached and not self._is_expected(result)]
        if causes:
            return [cause for cause in causes if not cause.propagation.received_nonfinite] or causes
        return [
            result._replace(propagation=self._trim_to_unwatched_input(result.propagation))
            for result in candidates
        ]

    def _trim_to_unwatched_input(self, propagation: PropagationPath) -> PropagationPath:
        """Return `propagation` from the first op at which an unwatched input may have caused the harm."""
        tracer, path = self._tracer, propagation.path
        observed = [(index, instance) for index, instance in enumerate(path) if instance.row is not None]
        for index, instance in observed[1:]:
            if tracer.get_upstream(instance).unobserved and (
                tracer.has_nan(instance) or not tracer.has_nan(path[-1])
            ):
                return PropagationPath(path[index:], tracer.has_nan(instance), True)
        return propagation

    def _add_other_findings(self, run: int, sinks: Sinks, results: list[HarmResult], has_harm: bool) -> None:
        """Add the findings of `run` that are harmless, or whose outcome is unknown.

        `results` are the assessed origins of `sinks`. With `has_harm`, a value that merges into those sinks
        is omitted, unless it is deliberate.
        """
        tracer, dataflow = self._tracer, self._tracer.get_dataflow(run)
        harmless_results = {result.propagation.start: result for result in results if not result.reached}
        new_instances = [
            instance
            for instance in dataflow.nonfinite_instances
            if instance.tensor not in self._harmless_tensors
        ]
        harmed_tensors = sinks.get_tensors() if has_harm else set()
        origins = tracer.trace_origins(new_instances)
        for start in sorted(origins, key=self._get_sort_key):
            propagation, previous = origins[start], self._other_findings.get(start.tensor)
            if (
                (previous and previous.harmful is False)
                or propagation.received_nonfinite
                or not self._check_capacity(self._other_findings)
            ):
                continue
            if start in harmless_results:
                finding = self._builder.build_harmless_finding(harmless_results[start])
            else:
                trace = trace_forward(tracer.get_dataflow(start.run), start, harmed_tensors)
                if trace.end_reason == "mixed" and not tracer.is_deliberate(propagation):
                    continue
                finding = self._builder.build_traced_finding(propagation, trace)
            if previous is None or finding.harmful is False:
                self._other_findings[start.tensor] = finding
        if not has_harm and dataflow.info.complete:
            self._harmless_tensors.update(instance.tensor for instance in new_instances)

    def _sort_findings(self) -> list[Finding]:
        """Merge the findings of each fault, and return them in the order of `Explanation.findings`."""
        harmful_nodes = {get_node_name(tensor) for tensor in self._harmful_findings}
        forward_nodes = {finding.forward for finding in self._harmful_findings.values()}
        # An op and its gradient that both produce a non-finite value are one fault.
        harmful = [
            finding for finding in self._harmful_findings.values() if finding.forward not in harmful_nodes
        ]
        for finding in harmful:
            self._append_gradient_outcome(finding)
        others = []
        for tensor, finding in self._other_findings.items():
            if tensor in self._harmful_findings or finding.forward in harmful_nodes:
                continue
            if get_node_name(tensor) not in forward_nodes:
                others.append(finding)
            for backward in harmful:
                if backward.forward == get_node_name(tensor):
                    self._annotate_masked_forward(backward, finding)
        findings = merge_findings(self._recording, harmful)
        findings += sorted(others, key=lambda finding: finding.harmful is False)
        for finding in findings:
            watches = get_preferred_watches(self._recording, finding.tensor)
            finding.bad_runs = max(len(self._nonfinite_index.find_runs(watches)), 1)
        return findings

    def _append_gradient_outcome(self, forward: Finding) -> None:
        """Add to `forward` the variable that the merged finding of its op's gradient propagated to."""
        for backward in self._harmful_findings.values():
            if backward.forward == get_node_name(forward.tensor) and (
                sentence := self._builder.describe_gradient_outcome(
                    self._harm_results[forward.tensor], self._harm_results[backward.tensor]
                )
            ):
                forward.outcome += f" {sentence}"
                return

    def _annotate_masked_forward(self, backward: Finding, forward: Finding) -> None:
        """State in the `backward` finding that the value of its `forward` op was masked, if it was."""
        if is_masked(self._tracer, TensorInstance(forward.run, forward.tensor, forward.row)):
            backward.outcome += f" The forward op's own non-finite value, at {forward.tensor}, was masked."
            backward.advice = MASK_INPUT_ADVICE
