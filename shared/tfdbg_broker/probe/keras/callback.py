"""The callback that debugs a Keras 3 model, independently of its backend."""

import sys
import traceback
from types import CodeType
from typing import Any

import keras

from tfdbg_broker.errors import UserError
from tfdbg_broker.probe.core import DEFAULT_ADDRESS, Endpoint, Recorder, ScopeContext, Tls
from tfdbg_broker.probe.keras.backend import KerasProbe

_FIT_ABORTED_NOTICE = (
    "the recording ended before fit returned: fit was interrupted, or it raised an exception outside a step, "
    "for example in another callback."
)


class DebugCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Debugs `fit`, `evaluate` and `predict`. One callback makes one recording, with one run per batch."""

    def __init__(
        self,
        address: str | int = DEFAULT_ADDRESS,
        *,
        label: str = "",
        token: str | None = None,
        tls: Tls = None,
    ) -> None:
        """Configure the connection to the broker at `address`, which opens when the first batch begins.

        `label` names the recording. `token` and `tls` authenticate and encrypt the connection.
        """
        super().__init__()
        _load_probe_class()  # rejects an unsupported backend before training starts
        self._endpoint_arguments = address, token, tls
        self._endpoint = Endpoint.parse(*self._endpoint_arguments)
        self._label = label
        self._probe: KerasProbe | None = None
        self._training_loop: CodeType | None = None  # the function that called `on_train_begin`
        self._is_validating = False

    def __getstate__(self) -> dict[str, Any]:
        """Return the settings without the connection. A copy starts its own recording when it is used."""
        state = {**vars(self), "_probe": None, "_training_loop": None, "_is_validating": False}
        del state["_endpoint"]  # TLS credentials cannot be copied
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._endpoint = Endpoint.parse(*self._endpoint_arguments)

    def scope(self, name: str) -> ScopeContext:
        """Return a scope called `name`, like `probe.scope`, for use in a layer, a loss or `train_step`."""
        return ScopeContext(name)

    def report(self, **values: Any) -> None:
        """Report the scalar `values`, like `probe.report`. It has no effect before the first batch."""
        if self._probe:
            self._probe.report(**values)

    report.autograph_info__ = None  # type: ignore[attr-defined]  # AutoGraph skips it

    def close(self) -> None:
        """End the recording. Otherwise it ends when the callback is collected or the program exits."""
        probe, self._probe = self._probe, None
        if probe:
            probe.__exit__(None, None, None)

    def on_train_begin(self, logs: Any = None) -> None:
        """Store the function that runs the training loop, to detect validation later."""
        callers = (code for code in _list_callers() if code.co_name != "on_train_begin")
        self._training_loop = next(callers, None)

    def on_test_begin(self, logs: Any = None) -> None:
        """Determine whether this evaluation is the validation phase of `fit`."""
        # Keras notifies no callback when `fit` raises, so only the stack shows whether it is running.
        self._is_validating = any(code is self._training_loop for code in _list_callers())

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Observe the next training step."""
        self._wrap_next_step("train_function", "train")
        self._set_fit_running(self._training_loop is not None)

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Observe the next evaluation step."""
        self._wrap_next_step("test_function", "evaluate")

    def on_predict_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Observe the next prediction step."""
        self._wrap_next_step("predict_function", "predict")

    def on_train_end(self, logs: Any = None) -> None:
        """Wait until the runs of `fit` are stored."""
        self._training_loop = None
        self._set_fit_running(False)
        self._drain_recorder()

    def on_test_end(self, logs: Any = None) -> None:
        """Wait until the runs of `evaluate` are stored, unless `fit` continues."""
        if not self._is_validating:
            self._drain_recorder()

    def on_predict_end(self, logs: Any = None) -> None:
        """Wait until the runs of `predict` are stored."""
        self._drain_recorder()

    def _set_fit_running(self, is_running: bool) -> None:
        """Give the recording a notice for the case that it ends now if `is_running`, or else clear it.

        No callback sees `fit` raise.
        """
        if self._probe:
            self._probe.recorder.set_closing_notice(
                "fit-aborted", _FIT_ABORTED_NOTICE if is_running else None
            )

    def _drain_recorder(self) -> None:
        if self._probe:
            self._probe.recorder.drain()

    def _wrap_next_step(self, attribute: str, phase: str) -> None:
        """Replace the model's step function `attribute`, for one call, by a wrapper that records `phase`."""
        probe = self._probe or self._connect_probe()
        # Keras's `__setattr__` would track the wrapper as part of the model.
        attributes = self.model.__dict__
        function = getattr(attributes[attribute], "original_function", attributes[attribute])
        report_prefix = "val_" if self._is_validating and phase == "evaluate" else ""

        def run_observed_step(data: Any) -> Any:
            attributes[attribute] = function
            try:
                return probe.run_step(function, data, phase, report_prefix)
            except Exception:
                self._set_fit_running(False)  # the exception itself is stored
                probe.recorder.drain()  # no `on_..._end` follows
                raise

        run_observed_step.original_function = function  # type: ignore[attr-defined]
        attributes[attribute] = run_observed_step

    def _connect_probe(self) -> KerasProbe:
        endpoint, label = self._endpoint, self._label
        self._probe = _load_probe_class()(lambda: Recorder(endpoint, "keras", label)).__enter__()
        self._probe.register_variables(self.model.variables)
        self._probe.recorder.close_on_collection(self)
        return self._probe


def _list_callers() -> list[CodeType]:
    """Return the code of each function on the stack, from the caller outwards."""
    return [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe(1))]


def _load_probe_class() -> type[KerasProbe]:
    """Import and return the probe for the active Keras backend, so that no other framework is imported."""
    if (backend := keras.backend.backend()) == "tensorflow":
        from tfdbg_broker.probe.keras.tensorflow_backend import TensorFlowKerasProbe

        return TensorFlowKerasProbe
    hint = ", or use tfdbg_broker.probe.torch.attach" if backend == "torch" else ""
    raise UserError(
        f"DebugCallback needs Keras on TensorFlow, not {backend}: set KERAS_BACKEND=tensorflow{hint}"
    )
