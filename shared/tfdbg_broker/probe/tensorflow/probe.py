"""The probe for eager code and `tf.function`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import tensorflow as tf

from tfdbg_broker.errors import UserError
from tfdbg_broker.probe.core import (
    DEFAULT_ADDRESS,
    Endpoint,
    Probe,
    Recorder,
    Tls,
    format_scalar_error,
    scopes,
)
from tfdbg_broker.probe.tensorflow import failures, hooks, other_threads
from tfdbg_broker.probe.tensorflow.function import trace_metadata
from tfdbg_broker.probe.tensorflow.hook_handlers import HookHandlers


class TensorFlowProbe(Probe):
    """Observes the eager ops and `tf.function` calls of the thread that enters it."""

    _handlers: HookHandlers

    def install_hooks(self) -> AbstractContextManager[object]:
        """Return the context that hooks TensorFlow. Raises UserError unless execution is eager."""
        if not tf.executing_eagerly():
            raise UserError(
                "attach must be used outside any tf.function, around the code that calls it; "
                "for a tf.compat.v1.Session, use DebugSession"
            )
        self._handlers = HookHandlers(self)
        return self._enter_hooks()

    @contextmanager
    def _enter_hooks(self) -> Iterator[None]:
        with hooks.install_hooks(self._handlers), other_threads.detect_training(self.recorder):
            yield

    def reset_run_state(self) -> None:
        """Mark the run's unconsumed function outputs as results, and clear the per-run state."""
        self._handlers.reset_run_state()

    def is_failure(self, error: BaseException) -> bool:
        """Return whether `error` is stored. The end of a dataset or a queue is not."""
        return super().is_failure(error) and not failures.is_end_of_data(error)

    def convert_report_value(self, value: Any) -> Any:
        """Mark the tensor `value` as a result of the run, and return it unchanged."""
        self._handlers.add_result(value)
        return value

    def run(self, phase: str = "") -> AbstractContextManager[None]:
        """Return a context that marks one run of `phase`. Raises UserError inside a `tf.function`."""
        if not tf.executing_eagerly():
            raise UserError(
                "probe.run() must enclose the call of a tf.function; it cannot be used inside one"
            )
        return super().run(phase)

    def report(self, **values: Any) -> None:
        """Report the scalar `values`. Inside a `tf.function`, each call of the function reports them."""
        if tf.executing_eagerly():
            super().report(**values)
            return
        for name, value in values.items():
            tensor = _convert_to_scalar_tensor(name, value)
            self._handlers.add_result(tensor)
            if metadata := trace_metadata.get_metadata(tensor.graph):
                metadata.reports.setdefault(trace_metadata.get_output_key(tensor), []).append(
                    (scopes.get_current(), name)
                )

    report.autograph_info__ = None  # type: ignore[attr-defined]  # AutoGraph skips it
    run.autograph_info__ = None  # type: ignore[attr-defined]


def attach(
    address: str | int = DEFAULT_ADDRESS, *, label: str = "", token: str | None = None, tls: Tls = None
) -> TensorFlowProbe:
    """Return a probe that observes this thread's eager ops and `tf.function` calls inside a `with` block.

    It connects to the broker at `address`. `label` names the recording. `token` and `tls` authenticate and
    encrypt the connection.
    """
    endpoint = Endpoint.parse(address, token, tls)
    return TensorFlowProbe(lambda: Recorder(endpoint, "tensorflow", label))


def _convert_to_scalar_tensor(name: str, value: Any) -> Any:
    """Return `value`, reported as `name`, as a tensor of the function that is being traced.

    TensorFlow prunes that tensor unless a probe taps it.
    """
    tensor = tf.identity(tf.convert_to_tensor(value), name="report")
    is_real = tensor.dtype.is_floating or tensor.dtype.is_integer or tensor.dtype.is_bool
    if not is_real or tensor.shape.num_elements() not in (1, None):
        actual = f"shape {tensor.shape.as_list()}" if is_real else tensor.dtype.name
        raise UserError(format_scalar_error(name, actual))
    return tensor
