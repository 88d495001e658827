"""Classifies variables as parameters, buffers, optimizer state or metric state.

A variable has no reference to its owner, and a function may have been traced before any hook was installed.
The stack of the op that first uses the variable is available in every case.
"""

import re
from collections.abc import Callable
from typing import Any

from tfdbg_broker.probe.core import CallStack
from tfdbg_broker.proto.events import VariableKind

_OPTIMIZER_FILE = re.compile(
    r"keras/(src/)?(optimizers/|optimizer_v2/|backend/tensorflow/optimizer\.py|mixed_precision/loss_scale)"
    r"|tensorflow/python/training/(optimizer|experimental/loss_scale\w*)\.py"
)
_METRIC_FILE = re.compile(r"keras/(src/)?metrics/|tensorflow/python/ops/metrics_impl\.py")
_LAYER_FILE = re.compile(r"keras/(src/)?(layers/|engine/base_layer)")
_METRIC_METHODS = frozenset({"update_state", "reset_state", "reset_states"})


def is_parameter(variable: Any) -> bool:
    """Return whether `variable` can have a gradient. Step counters are often integers marked trainable."""
    return bool(variable.trainable and (variable.dtype.is_floating or variable.dtype.is_complex))


def classify_variable(trainable: bool, sync_on_read: bool, call_stack: CallStack | None) -> VariableKind:
    """Return the kind of a variable whose first use has the stack `call_stack`.

    A `trainable` variable is always a parameter. `sync_on_read` is true for
    `VariableSynchronization.ON_READ`, which Keras sets on all metric variables.
    """
    if trainable:
        return "parameter"
    # The innermost owner takes precedence: a metric may call a model, which has buffers of its own.
    for frame in reversed(call_stack.frames if call_stack else ()):
        path = frame.file.replace("\\", "/")
        if _LAYER_FILE.search(path):
            break
        if _OPTIMIZER_FILE.search(path):
            return "optimizer_state"
        if _METRIC_FILE.search(path) or frame.function in _METRIC_METHODS:
            return "metric"
        if sync_on_read and frame.function == "result":
            return "metric"
    return "buffer"


def classify_graph_variables(
    graph: Any, get_call_stack: Callable[[str], CallStack | None]
) -> dict[str, VariableKind]:
    """Return the kind of each variable in the collections of the session's `graph`, by node name.

    `get_call_stack` returns the stack that created the node of a given name.
    """
    kinds: dict[str, VariableKind] = {}
    for variable in (*graph.get_collection("variables"), *graph.get_collection("local_variables")):
        name = variable.name.removesuffix(":0")
        kinds[name] = classify_variable(is_parameter(variable), False, get_call_stack(name))
    return kinds
