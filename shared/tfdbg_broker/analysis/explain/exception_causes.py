"""Decides whether a non-finite value caused an exception, and which entries held it."""

import math
import re
from collections.abc import Iterator

from tfdbg_broker.analysis.dataflow.run_dataflow import RunDataflow, TensorInstance
from tfdbg_broker.analysis.explain.forward_trace import trace_forward
from tfdbg_broker.analysis.op_semantics import OpClass
from tfdbg_broker.analysis.phrases import strip_graph_stack
from tfdbg_broker.proto.events import ProgramException

_NAN_MESSAGE = re.compile(r"\bnans?\b", re.IGNORECASE)
_INFINITY_MESSAGE = re.compile(r"\binfs?\b|infinit|(non-?|not )finite", re.IGNORECASE)
# Messages with which ops reject a NaN input without naming it.
_DOMAIN_MESSAGE = re.compile(
    r"between 0 and 1|positive.definite|converge|singular|invertible|probabilit|expects .*[<>]=? ?0",
    re.IGNORECASE,
)
_INDEX_MESSAGE = re.compile(r"ind(ex|ices)|out of (range|bounds)|valid range|class values", re.IGNORECASE)
# No tensor value causes these.
_PROGRAMMING_ERRORS = frozenset(
    {"AttributeError", "ImportError", "ModuleNotFoundError", "NameError", "TypeError", "UnboundLocalError"}
)
_MAX_RAISE_DISTANCE = 8  # lines from a condition to its raise statement


def find_exception_causes(dataflow: RunDataflow) -> list[TensorInstance]:
    """Find the non-finite entries that caused an exception in the run of `dataflow`.

    An exception that only follows one, such as a shape error after an attention mask, has none.
    """
    exceptions = [exception for exception in dataflow.recording.exceptions if exception.run == dataflow.run]
    return [instance for exception in exceptions for instance in _find_causes(dataflow, exception)]


def _find_causes(dataflow: RunDataflow, exception: ProgramException) -> list[TensorInstance]:
    if exception.type in _PROGRAMMING_ERRORS:
        return []
    message = strip_graph_stack(exception.message)
    if exception.op is not None or exception.node is not None:
        causes = _find_op_causes(dataflow, exception, message)
    else:
        causes = _find_condition_causes(dataflow, exception)
    return causes or _find_named_causes(dataflow, message)


def _find_op_causes(dataflow: RunDataflow, exception: ProgramException, message: str) -> list[TensorInstance]:
    """Find the non-finite inputs in `dataflow` of the op that raised `exception` with `message`.

    They reach the op directly, or through an index or a condition.
    """
    tensors = [operand.tensor for operand in exception.inputs if operand.tensor]
    tensors = tensors or list(dataflow.get_node(f"{exception.node}:0").inputs)
    inputs = [dataflow.resolve_read(tensor, dataflow.end_row) for tensor in tensors]
    if dataflow.semantics.has_class(exception.op or "", "assertion"):
        return list(_find_float_sources(dataflow, inputs))
    if _NAN_MESSAGE.search(message) or _INFINITY_MESSAGE.search(message) or _DOMAIN_MESSAGE.search(message):
        return list(filter(dataflow.is_nonfinite, inputs))
    return list(_find_float_sources(dataflow, inputs, "cast")) if _INDEX_MESSAGE.search(message) else []


def _find_condition_causes(dataflow: RunDataflow, exception: ProgramException) -> list[TensorInstance]:
    """Find the non-finite operands in `dataflow` of a condition tested just before `exception`."""
    if not exception.frames or dataflow.end_row <= dataflow.info.first_row:
        return []
    entry, raise_frame = dataflow.recording.entry(dataflow.end_row - 1), exception.frames[-1]
    if entry.dtype != "bool" or math.prod(entry.shape) != 1:
        return []
    is_adjacent = any(
        (frame.file, frame.function) == (raise_frame.file, raise_frame.function)
        and 0 <= raise_frame.line - frame.line <= _MAX_RAISE_DISTANCE
        for frame in dataflow.recording.graph.stack(dataflow.get_node(entry.watch.tensor))
    )
    condition = TensorInstance(dataflow.run, entry.watch.tensor, entry.row)
    return list(_find_float_sources(dataflow, [condition])) if is_adjacent else []


def _find_named_causes(dataflow: RunDataflow, message: str) -> list[TensorInstance]:
    """Find the last entry in `dataflow` with the kind of value that `message` names.

    Return nothing if a later op made it finite.
    """
    mentions_nan, mentions_infinity = _NAN_MESSAGE.search(message), _INFINITY_MESSAGE.search(message)
    for instance in reversed(dataflow.nonfinite_instances):
        if mentions_infinity or (mentions_nan and dataflow.has_nan(instance)):
            return [] if trace_forward(dataflow, instance, set()).end_reason == "absorbed" else [instance]
    return []


def _find_float_sources(
    dataflow: RunDataflow, instances: list[TensorInstance], op_class: OpClass | None = None
) -> Iterator[TensorInstance]:
    """Yield the non-finite sources of the integer or boolean `instances`, which an op of `op_class` read.

    The sources are traced through `dataflow`. Without `op_class`, any op counts.
    """
    pending = [instance for instance in instances if not dataflow.may_be_nonfinite(instance.tensor)]
    visited = set(pending)
    while pending:
        instance = pending.pop()
        node = dataflow.get_node(instance.tensor)
        for source in dataflow.get_inputs(instance) if node.role != "feed" else ():
            if dataflow.is_nonfinite(source) and (
                op_class is None or dataflow.semantics.has_class(node.op, op_class)
            ):
                yield source
            elif source not in visited and not dataflow.may_be_nonfinite(source.tensor):
                visited.add(source)
                pending.append(source)
