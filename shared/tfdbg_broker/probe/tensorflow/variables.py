"""Converts TensorFlow's tensors to arrays, and its variables to graph nodes."""

import re
from typing import Any

import numpy as np
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import dtypes, ops

from tfdbg_broker.common.tensors import Array
from tfdbg_broker.probe.core import (
    CallStack,
    Recorder,
    build_gradient_node,
    build_update_node,
    build_weight_node,
)
from tfdbg_broker.probe.tensorflow.keras_conventions import get_variable_path
from tfdbg_broker.probe.tensorflow.variable_kinds import classify_variable, is_parameter
from tfdbg_broker.proto.events import Node
from tfdbg_broker.stock.tensors import DTYPE_NAMES

RESOURCE_DTYPE: int = dtypes.resource.as_datatype_enum
# A handle or a variant has no value that Python could read.
WATCHABLE_DTYPES = {
    number: name for number, name in DTYPE_NAMES.items() if name not in ("resource", "variant")
}
READ_OP = "ReadVariableOp"
GATHER_OPS = frozenset({"ResourceGather", "ResourceGatherNd"})
OVERWRITE_OP = "AssignVariableOp"
_read_numpy = ops._EagerTensorBase._numpy  # the unpatched method: the probe's own reads are not results
is_update = re.compile(
    r"Resource(Sparse)?Apply|Assign(Add|Sub)?VariableOp|Resource(Scatter|StridedSliceAssign)"
).match


def to_array(tensor: Any) -> Array:
    """Return the eager `tensor` as an array, sharing its memory where possible.

    That is safe because TensorFlow never writes to a buffer that is still referenced.
    """
    array = _read_numpy(tensor)
    if type(array) is not np.ndarray:
        return np.array(array, object if isinstance(array, bytes) else None)
    # Quantized dtypes are structured dtypes with one field.
    return array.view(array.dtype[0]) if array.dtype.names else array


def find_variable(handle: Any) -> Any:
    """Return the variable of the resource `handle`, or None for another resource, such as an iterator."""
    owner = getattr(handle, "_parent_trackable", None)
    variable = owner and owner()
    return variable if hasattr(variable, "trainable") else None


class TrackedVariable:
    """A variable. Its node is in the scope that first uses it, so its statistics count towards that scope."""

    def __init__(self, name: str, variable: Any) -> None:
        self.name = name
        self.tensor = f"{name}:0"
        self.dtype: int = variable.dtype.as_datatype_enum
        self.shape = variable.shape
        self.trainable = bool(variable.trainable)
        self._is_parameter = is_parameter(variable)
        self._sync_on_read = getattr(variable.synchronization, "name", "") == "ON_READ"
        self.outputs = (WATCHABLE_DTYPES.get(self.dtype),)
        self._node: Node | None = None

    def get_node(self, scope: str, call_stack: CallStack | None = None) -> Node:
        """Return the variable's node.

        The `scope` and `call_stack` of its first use set its scope and kind.
        """
        if self._node is None:
            scope = scope or self.name.rpartition("/")[0]
            kind = classify_variable(self._is_parameter, self._sync_on_read, call_stack)
            self._node = build_weight_node(
                self.name, "Variable", scope=scope, variable_kind=kind, outputs=self.outputs
            )
        return self._node

    def build_gradient_node(self, name: str, source: str, dtype: int, sparse: bool) -> Node:
        """Return the node `name` that marks the tensor `source` as this variable's gradient.

        `dtype` is the type of `source`. With `sparse`, a note says that it has only the accessed rows.
        """
        note = "The gradient is sparse: these are the rows that the step accessed." if sparse else None
        scope, outputs = self.get_node("").scope, (WATCHABLE_DTYPES.get(dtype),)
        return build_gradient_node(
            name, "Identity", weight=self.name, scope=scope, inputs=(source,), outputs=outputs, note=note
        )

    def build_update_node(self, name: str, op: str, inputs: tuple[str, ...]) -> Node:
        """Return the node `name` for a write to this variable by `op` with `inputs`."""
        scope, kind = self.get_node("").scope, self.get_node("").variable_kind
        return build_update_node(
            name, op, weight=self.name, scope=scope, variable_kind=kind, inputs=inputs, outputs=self.outputs
        )

    def read(self, handle: Any) -> Any:
        """Return the current value of `handle`, bypassing tapes and op callbacks."""
        return execute.quick_execute(READ_OP, 1, [handle], ("dtype", self.dtype), context.context())[0]


class VariableRegistry:
    """The variables that a probe has seen, by the id of their handle."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.by_handle: dict[int, TrackedVariable] = {}

    def find_by_handle(self, handle: Any) -> TrackedVariable | None:
        """Return the variable of `handle`, registering it on first use, or None for another resource."""
        weight = self.by_handle.get(handle._id)
        if weight is None and (variable := find_variable(handle)) is not None:
            name = self._recorder.reserve_name(
                get_variable_path(variable) or variable.name.removesuffix(":0")
            )
            weight = self.by_handle[handle._id] = TrackedVariable(name, variable)
        return weight
