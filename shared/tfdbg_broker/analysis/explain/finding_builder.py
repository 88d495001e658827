"""Builds the `Finding` of a traced non-finite value, with its sentences, source line and evidence."""

import re
from collections.abc import Iterator

from tfdbg_broker.analysis.dataflow.run_dataflow import TensorInstance
from tfdbg_broker.analysis.dataflow.source_lines import get_source_line, select_run_stacks
from tfdbg_broker.analysis.explain.advice import find_contextual_cause
from tfdbg_broker.analysis.explain.backward_trace import OriginTracer, PropagationPath, get_largest_finite
from tfdbg_broker.analysis.explain.causes import NumericalCause
from tfdbg_broker.analysis.explain.elements import find_nonfinite_elements
from tfdbg_broker.analysis.explain.forward_trace import ForwardTrace, trace_forward
from tfdbg_broker.analysis.explain.harm import HarmResult
from tfdbg_broker.analysis.explain.masked_rows import describe_masked_rows
from tfdbg_broker.analysis.explain.results import Finding, LocatedStep, Origin, PathStep
from tfdbg_broker.analysis.explain.source_locations import find_library_location
from tfdbg_broker.analysis.explain.steps import StepCounter
from tfdbg_broker.analysis.explain.trends import compute_trends
from tfdbg_broker.analysis.explain.variables import KnownKind, describe_variable, get_variable_kind
from tfdbg_broker.analysis.phrases import format_names, format_number
from tfdbg_broker.graph import get_scope
from tfdbg_broker.health import NOT_OBSERVED
from tfdbg_broker.health.formatting import format_nonfinite_fraction

MASK_INPUT_ADVICE = "Masking an op's output does not mask its gradient: mask its input instead."
_MASKED_ROW_ADVICE = (
    "A fully masked row has no softmax: leave one element unmasked, or mask with a finite number."
)
_MASK_PRODUCT_ADVICE = "0 times infinity is NaN: apply the mask with a where, or use a finite number."
_CALLER_LINE_TEXT = (
    "TensorFlow sends no stacks for the ops inside a function, loop or branch, so the line is its caller's."
)
_PASS_SCOPE = re.compile(r"(^|/)(backward|recomputed|optimizer|gradients(_\d+)?)(/.*)?$|gradient_tape/?")
_MAX_INPUTS = 16


class FindingBuilder:
    """Builds the findings of one recording."""

    def __init__(self, tracer: OriginTracer, steps: StepCounter) -> None:
        self._tracer = tracer
        self._steps = steps
        self._recording = tracer.recording

    def build_harmful_finding(self, result: HarmResult) -> Finding:
        """Build the finding for the harmful `result`."""
        tracer, propagation = self._tracer, result.propagation
        finding = self._build_finding(propagation, propagation.path, True, "")
        finding.reached = result.reached
        target = self._describe_target(result)
        nan_step = finding.turned.step if finding.turned else None
        masked_rows = nan_step and describe_masked_rows(
            tracer, TensorInstance(nan_step.run, nan_step.tensor, nan_step.row)
        )
        if nan_step and masked_rows:
            clause = finding.summary.removesuffix(".")
            finding.summary = (
                f"{clause}, and {nan_step.op} received {masked_rows} with -inf in every element."
            )
            finding.advice = _MASKED_ROW_ADVICE
        if not masked_rows and self._is_masked_in_forward_pass(result):
            finding.outcome = f"The forward pass masked it, but it propagated to {target}."
            finding.advice = MASK_INPUT_ADVICE
        elif nan_step:
            finding.outcome = f"{nan_step.op} converted it to NaN, which propagated to {target}."
            if tracer.is_deliberate(propagation) and tracer.semantics.has_class(
                nan_step.op, "multiplication"
            ):
                finding.advice = _MASK_PRODUCT_ADVICE
        elif propagation.path[-1] != propagation.start:
            finding.outcome = f"It propagated to {target}."
        else:
            finding.outcome = "" if result.reached == "exception" else f"That is {target}."
        finding.outcome = " ".join(filter(None, [finding.outcome, *self._list_consequences(result)]))
        return finding

    def describe_gradient_outcome(self, forward: HarmResult, backward: HarmResult) -> str:
        """Return a sentence on the variable that `backward` reached, or "" if `forward` reached its kind."""
        variable, forward_variable = backward.corrupted_weight, forward.corrupted_weight
        if variable is None or (
            forward_variable
            and self._get_variable_kind(forward_variable) == self._get_variable_kind(variable)
        ):
            return ""
        return f"The op's gradient is also non-finite, and propagated to {self._describe_write(variable)}."

    def _get_variable_kind(self, instance: TensorInstance) -> KnownKind:
        return get_variable_kind(self._tracer.get_dataflow(instance.run), self._tracer.get_node(instance))

    def _describe_target(self, result: HarmResult) -> str:
        end = result.propagation.path[-1]
        if result.reached == "result":
            target = f"the result {end.tensor}"
        elif result.reached == "gradient":
            target = f"the gradient of '{self._get_weight_name(end)}'"
        else:
            target = end.tensor if result.reached == "exception" else self._describe_write(end)
        target += f" in run {end.run}" if end.run != result.propagation.start.run else ""
        if result.corrupted_weight and result.corrupted_weight != end:
            variable = self._describe_write(result.corrupted_weight)
            if result.reached == "gradient":
                variable = variable.replace(f"the weight '{self._get_weight_name(end)}'", "that weight")
            target += f", and also {variable}"
        return target

    def _describe_write(self, instance: TensorInstance) -> str:
        variable = self._describe_variable(instance)
        return variable if instance.row is not None else f"the update of {variable}"

    def _describe_variable(self, instance: TensorInstance) -> str:
        return describe_variable(self._tracer.get_dataflow(instance.run), self._tracer.get_node(instance))

    def _list_consequences(self, result: HarmResult) -> Iterator[str]:
        dataflow = self._tracer.get_dataflow(result.propagation.path[-1].run)
        if result.raised:
            exception = next(
                error for error in reversed(self._recording.exceptions) if error.run == dataflow.run
            )
            yield f"It caused {exception.op or 'the program'} to raise {exception.type}."
        overflow_flags = [
            self._tracer.get_health(dataflow.resolve_read(f"{node.name}:0", dataflow.end_row))
            for node in dataflow.run_graph.nodes.values()
            if dataflow.semantics.has_class(node.op, "overflow_flag")
        ]
        if overflow_flags and all(health and health.positive > 0 for health in overflow_flags):
            yield "The loss scaler skipped the optimizer's step."

    def _is_masked_in_forward_pass(self, result: HarmResult) -> bool:
        """Return whether a forward value in `result` reached a gradient but not the run's results."""
        path = result.propagation.path
        dataflow = self._tracer.get_dataflow(path[-1].run)
        fetched = [dataflow.resolve_read(tensor, dataflow.end_row) for tensor in dataflow.info.kind.fetches]
        has_finite_results = bool(fetched) and all(
            dataflow.was_measured(instance) and not dataflow.is_nonfinite(instance) for instance in fetched
        )
        origin = self._tracer.get_node(path[0])
        return (
            result.reached == "gradient"
            and has_finite_results
            and origin.forward is None
            and origin.role in ("op", "feed")
            and not dataflow.run_graph.is_backward(origin)
            and any(node.forward for node in map(self._tracer.get_node, path[1:]))
            and is_masked(self._tracer, path[0])
        )

    def build_harmless_finding(self, result: HarmResult) -> Finding:
        """Build the finding for `result`, which propagated to a sink without causing harm."""
        end = result.propagation.path[-1]
        if result.skipped:
            outcome = "No weight was updated with it: the step was skipped, as under a loss scaler."
        elif self._tracer.get_node(end).role in ("weight", "update"):
            outcome = f"It is stored in {self._describe_variable(end)}, and reaches no result or gradient."
        else:
            outcome = "No op in the run uses it."
        return self._build_finding_without_harm(result.propagation, result.propagation.path, outcome)

    def build_traced_finding(self, propagation: PropagationPath, trace: ForwardTrace) -> Finding:
        """Build the finding for the origin of `propagation`, whose outcome is the forward `trace`."""
        end = trace.path[-1]
        if trace.end_reason == "unwatched":
            outcome = f"It may have propagated to {end.tensor}, which was not watched."
            return self._build_finding(propagation, trace.path, None, outcome)
        outcomes = {
            "absorbed": f"It stops propagating at {end.tensor}, which is finite.",
            "tested": f"The program checks for it at {end.tensor}, and it does not propagate further.",
            "unused": f"It does not propagate beyond {end.tensor}.",
            "mixed": "It is combined with a harmful value, but is not its cause.",
        }
        return self._build_finding_without_harm(propagation, trace.path, outcomes[trace.end_reason])

    def _build_finding_without_harm(
        self, propagation: PropagationPath, path: list[TensorInstance], outcome: str
    ) -> Finding:
        """Build a finding for `propagation` along `path`, as harmless with the text `outcome`.

        If the last run of `path` is incomplete, the outcome is unknown instead, unless the value is
        deliberate.
        """
        info = self._tracer.get_dataflow(path[-1].run).info
        if info.complete or self._tracer.is_deliberate(propagation):
            return self._build_finding(propagation, path, False, outcome)
        is_open = info.ended is None and self._recording.status == "live"
        outcome = (
            f"Run {info.run} {'has not ended' if is_open else 'is incomplete'}, so the outcome is unknown."
        )
        return self._build_finding(propagation, path, None, outcome)

    def _get_weight_name(self, instance: TensorInstance) -> str:
        node = self._tracer.get_node(instance)
        return node.weight or node.name

    def _build_step(self, instance: TensorInstance) -> PathStep:
        op, health = self._tracer.get_node(instance).op, self._tracer.get_health(instance)
        return PathStep(instance.tensor, op, instance.run, instance.row, health)

    def _list_informative_inputs(self, instance: TensorInstance) -> list[TensorInstance]:
        """List the inputs of `instance`, except handles and unmeasured integers."""
        dataflow = self._tracer.get_dataflow(instance.run)
        return [
            source
            for source in dataflow.get_inputs(instance)
            if dataflow.was_measured(source) or dataflow.may_be_nonfinite(source.tensor)
        ]

    def _build_finding(
        self, propagation: PropagationPath, path: list[TensorInstance], harmful: bool | None, outcome: str
    ) -> Finding:
        tracer, start = self._tracer, propagation.start
        node, origin = tracer.get_node(start), tracer.classify_origin(propagation)
        inputs = [] if origin in ("feed", "weight") else self._list_informative_inputs(start)[:_MAX_INPUTS]
        cause = find_contextual_cause(tracer, propagation) if origin in ("op", "backward", "update") else None
        line = get_source_line(self._recording, start.run, node)
        stack = select_run_stacks(self._recording, start.run).get_line_stack(node)
        finding = Finding(
            recording=self._recording.id,
            rank=self._recording.rank,
            tensor=start.tensor,
            op=node.op,
            run=start.run,
            row=start.row,
            step=self._steps.count_steps_before(start.run),
            phase=tracer.get_dataflow(start.run).info.kind.phase or None,
            layer=self._get_layer(start),
            file=line.file,
            line=line.line,
            function=line.function,
            source=line.source,
            library_frame=find_library_location(self._recording, stack),
            harmful=harmful,
            origin=origin,
            summary=self._summarize_origin(start, origin, cause),
            outcome=outcome,
            horizon=" ".join(self._list_observation_limits(propagation, origin)) or None,
            health=tracer.get_health(start),
            forward=node.forward,
            inputs=list(map(self._build_step, inputs)),
            elements=find_nonfinite_elements(self._recording, start, node, inputs, propagation.nan),
            path=list(map(self._build_step, path)),
            turned=self._find_nan_conversion(propagation, path),
        )
        if harmful is not False and origin not in ("constant", "feed", "weight", "collective"):
            finding.lead_up, advice = compute_trends(tracer, tracer.get_inputs(start), cause)
            finding.advice = " ".join(filter(None, [cause and cause.advice, advice])) or None
        return finding

    def _get_layer(self, instance: TensorInstance) -> str | None:
        node = self._tracer.get_node(instance)
        owner = node.forward or (node.weight if node.role == "update" else None)
        node = self._recording.graph.nodes.get(owner or "", node)
        return _PASS_SCOPE.sub("", get_scope(node)) or None

    def _summarize_origin(self, start: TensorInstance, origin: Origin, cause: NumericalCause | None) -> str:
        node = self._tracer.get_node(start)
        values = format_nonfinite_fraction(self._tracer.get_health(start)) or "a non-finite value"
        if origin == "feed":
            return f"The input {start.tensor} contained {values}."
        if origin == "weight":
            healthy, _ = self._tracer.find_last_healthy(start)
            time = f"after it was finite in run {healthy.run}" if healthy else "when it was first observed"
            variable = self._describe_variable(start).removeprefix("the ")
            return f"The {variable} held {values} {time}; no observed op wrote that."
        if origin == "collective":
            return (
                f"{start.tensor} received {values} through a collective op, "
                "so another rank may have produced it."
            )
        if origin == "constant":
            return (
                f"{node.op} wrote {values}."
                if node.inputs
                else f"The constant {start.tensor} holds {values}."
            )
        if origin == "unseen":
            return f"The first watched non-finite tensor is {start.tensor}, with {values}."
        predicate = f"produced {values} {cause.text if cause else 'from finite inputs'}"
        if cause and cause.fault == "large" and start.row is not None:
            dtype = self._recording.entry(start.row).dtype
            predicate += f": the largest finite {dtype} is {format_number(get_largest_finite(dtype), 5)}"
        if origin == "update" and start.tensor.endswith(":0"):  # a fused update's other outputs are state
            return f"{node.op}, updating '{self._get_weight_name(start)}', {predicate}."
        if self._recording.graph.is_custom_backward(node):
            return f"In a custom backward function, {node.op} {predicate}."
        if origin == "backward":
            forward = self._tracer.get_dataflow(start.run).get_node(node.forward or "")
            return f"In the gradient of {forward.op or forward.name}, {node.op} {predicate}."
        return f"{node.op} {predicate}."

    def _list_observation_limits(self, propagation: PropagationPath, origin: Origin) -> Iterator[str]:
        """Yield a sentence for each thing that was not observed at the start of `propagation`.

        `origin` is the classification of that start.
        """
        tracer, start = self._tracer, propagation.start
        node = tracer.get_node(start)
        if origin == "unseen" and (node.inputs or not node.opaque):
            yield self._describe_unwatched_inputs(start)
        if node.opaque:
            yield node.note or f"It originated inside {node.name}, whose ops were not observed."
        healths = map(tracer.get_health, tracer.get_inputs(start) if origin != "feed" else ())
        if propagation.nan and any(health and health.pos_inf == NOT_OBSERVED for health in healths):
            yield "Its inputs were watched only for NaN, so an infinity may have preceded it."
        if self._recording.graph.uses_caller_line(node):
            yield _CALLER_LINE_TEXT

    def _describe_unwatched_inputs(self, instance: TensorInstance) -> str:
        upstream = self._tracer.get_upstream(instance)
        if not upstream.unobserved:
            return "The op that wrote it was not observed."
        tensors = list(dict.fromkeys(upstream.unobserved))
        noun, verb = ("input", "was") if len(tensors) == 1 else ("inputs", "were")
        text = (
            f"It may have originated earlier, because its {noun} {format_names(tensors)} {verb} not watched."
        )
        if upstream.nonfinite:
            names = format_names([segment[0].tensor for segment in upstream.nonfinite])
            return f"{text} Upstream, the non-finite value in {names} may be unrelated."
        if upstream.healthy:
            names = format_names([source.tensor for source in upstream.healthy])
            return f"{text} Upstream, all values are finite at {names}."
        return f"{text} Nothing upstream was watched."

    def _find_nan_conversion(
        self, propagation: PropagationPath, path: list[TensorInstance]
    ) -> LocatedStep | None:
        """Return the step of `path` at which the infinity of `propagation` became NaN, if it did."""
        if propagation.nan or propagation.start.row is None:
            return None
        first_nan = next((step for step in path if self._tracer.get_dataflow(step.run).has_nan(step)), None)
        if first_nan is None or first_nan == propagation.start:
            return None
        line = get_source_line(self._recording, first_nan.run, self._tracer.get_node(first_nan))
        return LocatedStep(self._build_step(first_nan), line.file, line.line, line.source)


def is_masked(tracer: OriginTracer, start: TensorInstance) -> bool:
    """Return whether an op that selects elements discards the non-finite value at `start`.

    The value is followed forward through its run's dataflow, which `tracer` provides.
    """
    return trace_forward(tracer.get_dataflow(start.run), start, set(), absorbing_class="mask").is_absorbed
