"""The Keras conventions that `attach` needs to name the layers, weights and inputs of a Keras model.

They apply with or without `DebugCallback`, so they cannot be part of `probe.keras`. Keras is never imported
here: a program that has not loaded it does not use it.
"""

import re
import sys
from functools import lru_cache
from typing import Any

from tensorflow.python.framework.tensor import TensorSpec
from tensorflow.python.util import nest

from tfdbg_broker.probe.core import CallStack

# The module, class and method through which each family of Keras optimizers applies gradients.
OPTIMIZER_METHODS = (
    ("keras.src.optimizers.base_optimizer", "BaseOptimizer", "apply"),
    ("keras.src.optimizers.loss_scale_optimizer", "LossScaleOptimizer", "apply"),
    ("tf_keras.src.optimizers.optimizer", "Optimizer", "apply_gradients"),
    ("tf_keras.src.optimizers.legacy.optimizer_v2", "OptimizerV2", "apply_gradients"),
)

_PATH_ATTRIBUTE = "_tfdbg_broker_path"
_KERNEL_FUNCTION = re.compile(
    r"(_*(backward|forward)_)*(xla_reduce_mean|_conv_xla|_run_conv|_jit_compiled_convolution_op)(_\d+)*"
)


def list_variable_classes() -> tuple[type, ...]:
    """Return `keras.Variable` and its base classes, or only `object` if Keras is not loaded."""
    return getattr(sys.modules.get("keras"), "Variable", object).__mro__


def register_variable_path(keras_variable: Any) -> None:
    """Store the path of `keras_variable` on the TensorFlow variable that it wraps.

    The TensorFlow variable's own name can omit layers, and it has no reference to its wrapper.
    """
    if (variable := getattr(keras_variable, "_value", None)) is not None:
        vars(variable)[_PATH_ATTRIBUTE] = keras_variable.path


def get_variable_path(variable: Any) -> str | None:
    """Return the Keras path that was registered for the TensorFlow `variable`, if any."""
    return vars(variable).get(_PATH_ATTRIBUTE)  # type: ignore[no-any-return]


def is_kernel_function(function_name: str) -> bool:
    """Return whether `function_name` is a single op that Keras compiles with XLA.

    Keras does so where the default kernel is inexact or missing.
    """
    return bool(_KERNEL_FUNCTION.fullmatch(function_name))


def is_trainer_stack(call_stack: CallStack | None) -> bool:
    """Return whether `call_stack` ends in Keras's training loop, rather than in a model that it runs."""
    frames = reversed(call_stack.frames if call_stack else ())
    caller_file = next((frame.file for frame in frames if "/tensorflow/python/" not in frame.file), "")
    return caller_file.endswith("/keras/src/backend/tensorflow/trainer.py")


@lru_cache(maxsize=4096)
def get_default_scope(call_stack: CallStack | None) -> str:
    """Return the scope of an op that was created at `call_stack` outside any scope.

    Keras gives its metrics no scope, so their ops would otherwise fill the top level of the graph.
    """
    in_metric = call_stack and any("/keras/src/metrics/" in frame.file for frame in call_stack.frames)
    return "metrics" if in_metric or is_trainer_stack(call_stack) else ""


def list_batch_labels(graph: Any) -> list[str]:
    """Return "x", "y" or "sample_weight" for each batch tensor of `graph`, if it is a Keras step function.

    Keras passes the batch as one argument, which for `predict` is wrapped in a list.
    """
    if not str(graph.name).startswith("one_step_on_data"):
        return []
    (batch, *_), _ = graph.structured_input_signature
    batch = batch[0] if isinstance(batch, list) else batch
    components = batch if isinstance(batch, tuple) else (batch,)
    return [
        label
        for label, component in zip(("x", "y", "sample_weight"), components, strict=False)
        for spec in nest.flatten(component, expand_composites=True)
        if isinstance(spec, TensorSpec)
    ]
