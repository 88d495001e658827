"""Decides whether non-finite values reached a result, a gradient or a variable, or caused an exception."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tfdbg_broker.analysis.dataflow.run_dataflow import RunDataflow, TensorInstance, get_output_names
from tfdbg_broker.analysis.explain import variables
from tfdbg_broker.analysis.explain.backward_trace import OriginTracer, PropagationPath, get_largest_finite
from tfdbg_broker.analysis.explain.exception_causes import find_exception_causes
from tfdbg_broker.analysis.explain.results import Harm
from tfdbg_broker.proto.events import Node
from tfdbg_broker.store import Recording

_NARROW_DTYPE_MAXIMUM = 1e5


class Sinks(NamedTuple):
    """The non-finite instances of a run that decide harm."""

    results: list[TensorInstance]
    gradients: list[TensorInstance]
    weights: list[TensorInstance]  # variables of every kind
    unobserved_updates: list[TensorInstance]  # they have a non-finite input and no observed output
    raised: list[TensorInstance]  # they caused an exception
    masked_results: list[TensorInstance]  # their only non-finite elements are a mask's, so they are harmless

    def get_tensors(self) -> set[str]:
        """Return the names of the tensors at which harm is possible."""
        instances = (*self.results, *self.gradients, *self.weights, *self.unobserved_updates, *self.raised)
        return {instance.tensor for instance in instances}


class HarmResult(NamedTuple):
    """The consequence of one origin."""

    propagation: PropagationPath
    reached: Harm | None  # None: it is harmless, although it propagated to a sink
    corrupted_weight: TensorInstance | None = None  # a variable that it also propagated to
    skipped: bool = False  # an overflow that the program detected, and whose update it skipped
    raised: bool = False  # it caused an exception


def is_run_harmful(recording: Recording, run: int) -> bool:
    """Return whether a non-finite value caused harm in `run` of `recording`."""
    if not recording.index.take("bad", recording.get_run_rows(run)).any():
        return False
    tracer = OriginTracer(recording)
    return any(result.reached for result in assess_harm(tracer, run, find_sinks(tracer, run)))


def find_sinks(tracer: OriginTracer, run: int) -> Sinks:
    """Find the non-finite results, gradients, variables and exception causes of `run`, using `tracer`."""
    dataflow = tracer.get_dataflow(run)
    info, run_graph = dataflow.info, dataflow.run_graph
    sinks = Sinks([], [], [], [], find_exception_causes(dataflow), [])
    for tensor in info.kind.fetches:
        instance = _find_final_instance(dataflow, tensor)
        if dataflow.is_nonfinite(instance):
            (sinks.masked_results if _is_masked_result(tracer, instance) else sinks.results).append(instance)
    listed = {*sinks.results, *sinks.raised}
    sinks.results.extend(loss for loss in _find_guarded_losses(dataflow) if loss not in listed)
    has_implicit_results = not (info.kind.fetches or run_graph.gradients) and info.complete
    for instance in dataflow.nonfinite_instances:
        node = dataflow.get_node(instance.tensor)
        if node.role == "gradient":
            sinks.gradients.append(instance)
        elif node.role == "update":
            if instance.tensor.endswith(":0"):  # a fused optimizer returns its gradient as a later output
                sinks.weights.append(instance)
        elif node.role == "weight" or tracer.semantics.has_class(node.op, "optimizer_state"):
            if tracer.has_nan(instance) or node.role == "feed" or tracer.was_healthy(instance):
                sinks.weights.append(instance)
        elif has_implicit_results and run_graph.consumers.keys().isdisjoint(get_output_names(node)):
            sinks.results.append(instance)
    # An update in a truncated run, or in a branch that was not taken, did not execute.
    # A stock client is checked while it waits at the end of its run, so an open run is not truncated.
    is_truncated = info.ended is not None and not info.complete
    for update in () if is_truncated else run_graph.updates:
        write = TensorInstance(run, get_output_names(update)[0], None)
        if (
            not dataflow.was_observed(update)
            and any(map(dataflow.is_nonfinite, dataflow.get_inputs(write)))
            and not tracer.is_healthy_later(write)
        ):
            sinks.unobserved_updates.append(write)
    return sinks


def _find_final_instance(dataflow: RunDataflow, tensor: str) -> TensorInstance:
    """Return the first non-finite entry of `tensor` in `dataflow`, or else its value at the run's end."""
    return dataflow.find_first_nonfinite(tensor) or dataflow.resolve_read(tensor, dataflow.end_row)


def _is_masked_result(tracer: OriginTracer, result: TensorInstance) -> bool:
    """Return whether `result` is finite except for the -inf of a mask, as masked logits are.

    `tracer` must trace every origin of `result` to a mask.
    """
    health = tracer.get_health(result)
    if (
        health is None
        or health.nan
        or health.pos_inf
        or max(health.negative, health.zero, health.positive) <= 0
    ):
        return False
    return all(map(tracer.is_mask_origin, tracer.trace_origins([result]).values()))


def _find_guarded_losses(dataflow: RunDataflow) -> Iterator[TensorInstance]:
    """Yield the non-finite losses in `dataflow` that Python code tested, as in `if loss.isnan(): continue`.

    Such a loss never starts a backward pass, so no client lists it as a result. It is a scalar of the
    forward pass that depends on a weight, and no floating-point op uses the outcome of the test.
    """
    run_graph = dataflow.run_graph
    for instance in dataflow.nonfinite_instances:
        consumers = run_graph.consumers.get(instance.tensor, ())
        checks = [consumer.name for consumer in consumers if _is_nan_test(dataflow, consumer)]
        if not checks or instance.row is None or math.prod(dataflow.recording.entry(instance.row).shape) != 1:
            continue
        node = dataflow.get_node(instance.tensor)
        if node.role != "op" or node.name not in run_graph.nodes or run_graph.is_backward(node):
            continue
        ancestors = run_graph.reachability.find_ancestors([node.name])
        dependents = run_graph.reachability.find_descendants(checks)
        if any(run_graph.nodes[name].role == "weight" for name in ancestors) and not any(
            dataflow.may_be_nonfinite(f"{name}:0") for name in dependents
        ):
            yield instance


def _is_nan_test(dataflow: RunDataflow, node: Node) -> bool:
    """Return whether `node` is a finiteness check, or the `x == x` into which PyTorch expands `isfinite`.

    The semantics of `dataflow` classify its op.
    """
    has_class = dataflow.semantics.has_class
    is_self_comparison = len(node.inputs) == 2 and node.inputs[0] == node.inputs[1]
    return has_class(node.op, "finiteness_check") or (is_self_comparison and has_class(node.op, "equality"))


def assess_harm(
    tracer: OriginTracer, run: int, sinks: Sinks, *, follow_all: bool = False
) -> list[HarmResult]:
    """Return a result for each origin of the `sinks` of `run`.

    `tracer.trace_origins` finds the origins, and receives `follow_all`.
    """
    result_paths, gradient_paths, exception_paths = (
        tracer.trace_origins(ends, follow_all=follow_all)
        for ends in (sinks.results, sinks.gradients, sinks.raised)
    )
    dataflow, harm_results = tracer.get_dataflow(run), []
    write_paths = _trace_writes(tracer, dataflow, [*sinks.weights, *sinks.unobserved_updates], follow_all)
    for start in {**result_paths, **gradient_paths, **write_paths, **exception_paths}:
        result, gradient, write = result_paths.get(start), gradient_paths.get(start), write_paths.get(start)
        propagation = result or gradient or write or exception_paths[start]
        variable = write.path[-1] if write else None
        reached: Harm = "result" if result else "gradient" if gradient else "exception"
        if variable and not (result or gradient):
            reached = variables.get_harm(variables.get_variable_kind(dataflow, tracer.get_node(variable)))
        is_only_stored = not gradient and not (result and dataflow.info.kind.fetches)
        is_write_observed = variable is not None and variable.row is not None
        if start in exception_paths:
            harm_results.append(HarmResult(propagation, reached, variable, raised=True))
        elif (
            is_only_stored and tracer.is_deliberate(propagation) and not tracer.has_nan(propagation.path[-1])
        ):
            harm_results.append(HarmResult(propagation, None))
        elif not is_write_observed and _is_skipped_overflow(tracer, dataflow, propagation, bool(result)):
            harm_results.append(HarmResult(gradient or propagation, None, skipped=True))
        else:
            harm_results.append(HarmResult(propagation, reached, variable))
    return harm_results


def _trace_writes(
    tracer: OriginTracer, dataflow: RunDataflow, instances: list[TensorInstance], follow_all: bool
) -> dict[TensorInstance, PropagationPath]:
    """Trace the non-finite variables at `instances`, and keep the most severe kind for each origin.

    `dataflow` is that of their run. `tracer.trace_origins` finds the origins, and receives `follow_all`.
    """
    instances_by_kind: dict[variables.KnownKind, list[TensorInstance]] = {
        kind: [] for kind in variables.KINDS_BY_SEVERITY
    }
    for instance in instances:
        instances_by_kind[variables.get_variable_kind(dataflow, tracer.get_node(instance))].append(instance)
    paths: dict[TensorInstance, PropagationPath] = {}
    for ends in instances_by_kind.values():
        observed = [end for end in ends if end.row is not None]
        for group in (observed, [end for end in ends if end.row is None]):
            paths = tracer.trace_origins(group, follow_all=follow_all) | paths
    return paths


def _is_skipped_overflow(
    tracer: OriginTracer, dataflow: RunDataflow, propagation: PropagationPath, ends_at_result: bool
) -> bool:
    """Return whether `propagation` is a loss scaler's overflow, given that it is in no observed weight.

    `tracer` traced it in the run of `dataflow`. `ends_at_result` means that it reaches a result of that run.
    """
    nodes, run_graph = list(map(tracer.get_node, propagation.path)), dataflow.run_graph
    if any(node.role in ("weight", "update") for node in nodes) or not _may_be_overflow(tracer, propagation):
        return False
    if not ends_at_result:
        # The check can be in Python code, or in a later run when gradients are accumulated.
        return _has_nonfinite_check(dataflow) or (
            run_graph.is_backward(nodes[0]) and _has_narrow_dtype(tracer, propagation.start)
        )
    if (
        run_graph.finiteness_checks
        and tracer.semantics.has_class(nodes[0].op, "multiplication")
        and all(tracer.semantics.has_class(node.op, "pass_through") for node in nodes[1:])
    ):
        return True  # the scaled loss itself, which a probe lists as a result
    return any(map(run_graph.is_backward, nodes)) and _has_nonfinite_check(dataflow)


def _has_narrow_dtype(tracer: OriginTracer, instance: TensorInstance) -> bool:
    """Return whether the range of the dtype of `instance` is so small that training needs a loss scaler.

    The dtype is read from the recording of `tracer`.
    """
    if instance.row is None:
        return False
    return get_largest_finite(tracer.recording.entry(instance.row).dtype) < _NARROW_DTYPE_MAXIMUM


def _may_be_overflow(tracer: OriginTracer, propagation: PropagationPath) -> bool:
    """Return whether a smaller loss scale could prevent `propagation`, by the cause that `tracer` finds.

    It cannot fix data or a division.
    """
    origin = tracer.classify_origin(propagation)
    if origin in ("feed", "weight", "constant"):
        return False
    cause = tracer.find_cause(propagation)
    return cause.fault == "large" if cause else not propagation.nan or origin == "unseen"


def _has_nonfinite_check(dataflow: RunDataflow) -> bool:
    """Return whether a finiteness check of the program received a non-finite value in `dataflow`."""
    tensors = (tensor for node in dataflow.run_graph.finiteness_checks for tensor in node.inputs)
    return any(dataflow.is_nonfinite(_find_final_instance(dataflow, tensor)) for tensor in tensors)
