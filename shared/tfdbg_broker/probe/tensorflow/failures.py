"""Finds the op that raised a TensorFlow error, and describes its inputs."""

import inspect
import re
from collections.abc import Iterable, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

from tensorflow.python.framework import errors, op_def_registry, ops

from tfdbg_broker import health
from tfdbg_broker.common.tensors import Array
from tfdbg_broker.probe.core import CallStack, capture_stack
from tfdbg_broker.probe.tensorflow.function.flatten import FlatTensor
from tfdbg_broker.probe.tensorflow.function.function_def import OpNode
from tfdbg_broker.probe.tensorflow.variables import (
    RESOURCE_DTYPE,
    WATCHABLE_DTYPES,
    TrackedVariable,
    to_array,
)
from tfdbg_broker.proto.events import OpInput

# The runtime writes `{{node name}}`, and a session rewrites that to `Node: 'name'`.
_NODE_TAG = re.compile(r"\{\{node ([^}\s]+)\}\}|Detected at node '?([^'\s]+)")
_OP_TAG = re.compile(r"\[Op:(\w+)\]")

_END_OF_DATA = re.compile(r"End of sequence|is closed and has insufficient elements")


class EagerCall(NamedTuple):
    """The arguments of an eager op that raised."""

    op: str
    inputs: list[Any]
    name: str | None
    call_stack: CallStack


def is_end_of_data(error: BaseException) -> bool:
    """Return whether `error` reports an exhausted iterator or queue, which is TensorFlow's StopIteration."""
    return isinstance(error, errors.OutOfRangeError) and bool(_END_OF_DATA.search(error.message))


def parse_node_names(message: str) -> list[str]:
    """Return the names of the nodes that the error `message` refers to, the root cause first."""
    return [tagged or detected for tagged, detected in _NODE_TAG.findall(message)]


def find_failed_op(message: str, op_nodes: Iterable[OpNode], last_reached: OpNode | None) -> OpNode | None:
    """Return the one of `op_nodes` that the error `message` names, or None if that is ambiguous.

    Names are unique only within a function, and inlining adds a prefix. `last_reached` is the last op whose
    checkpoint ran, which decides between equal names.
    """
    op_nodes = [op_node for op_node in op_nodes if not op_node.callees]
    for name in parse_node_names(message):
        matches = [op_node for op_node in op_nodes if f"/{name}".endswith(f"/{op_node.name}")]
        if last_reached in matches:
            return last_reached
        if matches:
            length = max(len(op_node.name) for op_node in matches)
            longest = [op_node for op_node in matches if len(op_node.name) == length]
            return longest[0] if len(longest) == 1 else None
    return None


def find_fast_path_call(frame: FrameType, message: str) -> EagerCall | None:
    """Return the op call that failed with `message`, where `frame` converts its status to an exception.

    TensorFlow runs no op callback for an op that raises, so the arguments come from the generated wrapper.
    """
    wrapper, tags = frame.f_back, _OP_TAG.findall(message)
    if frame.f_code.co_name != "raise_from_not_ok_status" or wrapper is None or not tags:
        return None
    if (definition := op_def_registry.get(tags[-1])) is None:
        return None
    # A generated wrapper lists the op's inputs first.
    variables, parameters = wrapper.f_locals, wrapper.f_code.co_varnames[: len(definition.input_arg)]
    try:
        arguments = _flatten_list_arguments(definition, [variables[name] for name in parameters])
        inputs = [_convert_argument(argument) for argument in arguments]
    except (KeyError, TypeError, ValueError):  # such as a value that converts only to the op's inferred dtype
        inputs = []
    return EagerCall(tags[-1], inputs, variables.get("name"), _capture_stack_from(wrapper))


def describe_array(tensor_name: str | None, dtype: str, array: Array) -> OpInput:
    """Return the input `tensor_name`, whose value is `array` of type `dtype`, with its health."""
    return OpInput(tensor_name, dtype, array.shape, health.compute_health(array))


def describe_tensor(
    tensor_name: str | None, tensor: Any, weight: TrackedVariable | None = None
) -> OpInput | None:
    """Return the input `tensor_name` with the health of `tensor`, or None if it has no readable value.

    A handle is read as `weight`.
    """
    if weight and tensor._datatype_enum() == RESOURCE_DTYPE:
        tensor = weight.read(tensor)
    dtype = WATCHABLE_DTYPES.get(tensor._datatype_enum())
    return describe_array(tensor_name, dtype, to_array(tensor)) if dtype else None


def describe_traced_inputs(
    op_node: OpNode,
    values: Sequence[FlatTensor],
    staged: Mapping[int, Any],
    handles: Mapping[TrackedVariable | None, Any],
) -> list[OpInput]:
    """Return the inputs of the traced op `op_node`, which are `values` in the flat graph.

    `staged` has the tensors that were kept, by input index, and `handles` the handle of each variable.
    Any other input is listed without health, and only if tracing has fixed its shape.
    """
    inputs: list[OpInput | None] = []
    symbolic = list(op_node.source.inputs) if op_node.source is not None else []
    for index, value in enumerate(values):
        if index in staged:
            inputs.append(describe_tensor(value.tensor, staged[index]))
        elif value.weight and value.weight in handles:
            inputs.append(describe_tensor(value.weight.tensor, handles[value.weight], value.weight))
        elif index < len(symbolic):
            inputs.append(describe_symbolic_tensor(value.tensor, symbolic[index]))
    return list(filter(None, inputs))


def describe_symbolic_tensor(tensor_name: str | None, tensor: Any) -> OpInput | None:
    """Return the input `tensor_name` with the dtype and shape of `tensor`, whose value was not observed.

    Return None if its shape is not static, or its dtype cannot be watched.
    """
    dtype = WATCHABLE_DTYPES.get(tensor.dtype.base_dtype.as_datatype_enum)
    if dtype and tensor.shape.is_fully_defined():
        return OpInput(tensor_name, dtype, tuple(tensor.shape.as_list()))
    return None


def _flatten_list_arguments(definition: Any, arguments: list[Any]) -> list[Any]:
    flattened = []
    for parameter, argument in zip(definition.input_arg, arguments, strict=True):
        flattened += list(argument) if parameter.number_attr or parameter.type_list_attr else [argument]
    return flattened


def _convert_argument(argument: Any) -> Any:
    if isinstance(argument, ops.EagerTensor):
        return argument
    # The op has read the variable through a handle, which also identifies its node.
    return argument.handle if hasattr(argument, "trainable") else ops.convert_to_tensor(argument)


def _capture_stack_from(target: FrameType) -> CallStack:
    """Return the stack from `target` outwards, which is the one that the op has when it succeeds."""
    depth, frame = 1, inspect.currentframe()
    while frame and frame is not target:
        depth, frame = depth + 1, frame.f_back
    return capture_stack(depth)
