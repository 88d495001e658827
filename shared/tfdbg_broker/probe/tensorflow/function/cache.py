"""Stores state on each traced function. It lasts as long as the function, and all probes share it."""

from collections.abc import Callable, Sequence
from typing import Any

from tensorflow.python.eager.polymorphic_function.atomic_function import AtomicFunction

from tfdbg_broker.probe.tensorflow.function.function_def import FunctionBody
from tfdbg_broker.probe.tensorflow.function.instrument import InstrumentedFunction, RandomKernels

call_flat: Callable[..., Any] = AtomicFunction.call_flat  # the unpatched method

_STATE_ATTRIBUTE = "_tfdbg_broker"
_SEEDED_REASON = (
    "it was traced before the probe was attached and has seeded random ops, whose sequences would "
    "restart. Attach before its first call, or draw from a tf.random.Generator"
)


class FunctionState:
    """The parsed body of a traced function, and the random kernels that all its copies share."""

    def __init__(self, original: Any) -> None:
        self.body = body = FunctionBody(original)
        self.random_kernels = RandomKernels()
        self.opaque_reason = body.get_xla_requirement()  # why its ops cannot be observed
        self.compiled = any(inner.compiled for inner in body.list_all_bodies())
        is_seeded = any(op_node.is_seeded for op_node in body.iter_all_ops())
        if self.opaque_reason and not body.is_keras_kernel:
            self.opaque_reason += ". To observe its ops, set jit_compile=False"
        elif is_seeded and body.metadata is None:
            self.opaque_reason = _SEEDED_REASON
        self.untapped = (
            InstrumentedFunction(original, body, self.random_kernels)
            if is_seeded and not self.opaque_reason
            else None
        )


def get_function_state(original: Any) -> FunctionState:
    """Return the state of the function `original`, creating it on first use."""
    attributes = vars(original)
    if _STATE_ATTRIBUTE not in attributes:
        attributes[_STATE_ATTRIBUTE] = function = FunctionState(original)
        if function.untapped:
            # Its random sequences continue from the shared kernels, even after the probe is detached.
            original.call_flat = lambda *arguments: _call_seeded(original, arguments)
    return attributes[_STATE_ATTRIBUTE]  # type: ignore[no-any-return]


def call_unobserved(original: Any, arguments: Sequence[Any]) -> Any:
    """Call the function `original` on `arguments` without taps, continuing its random sequences."""
    function = vars(original).get(_STATE_ATTRIBUTE)
    if function and function.untapped and original._bound_context.executing_eagerly():
        return function.untapped.run(original, arguments, call_flat)
    return call_flat(original, *arguments)


def _call_seeded(original: Any, arguments: Sequence[Any]) -> Any:
    if AtomicFunction.call_flat is call_flat:
        return call_unobserved(original, arguments)
    return AtomicFunction.call_flat(original, *arguments)
