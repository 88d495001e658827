"""Reports training on a thread that has no probe, which would otherwise leave a silent gap."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tfdbg_broker.probe.core import Recorder
from tfdbg_broker.probe.tensorflow.function.function_def import FunctionBody

_APPLIES_GRADIENTS_ATTRIBUTE = "_tfdbg_broker_trains"
_lock = threading.Lock()
_unnotified_recorders: list[Recorder] = []


@contextmanager
def detect_training(recorder: Recorder) -> Iterator[None]:
    """Add a notice to `recorder` if another thread trains while this context is entered."""
    with _lock:
        _unnotified_recorders.append(recorder)
    try:
        yield
    finally:
        with _lock:
            if recorder in _unnotified_recorders:
                _unnotified_recorders.remove(recorder)


def notify_unobserved_training() -> None:
    """Notify each attached probe, once, that the calling thread trains unobserved."""
    with _lock:
        recorders, _unnotified_recorders[:] = list(_unnotified_recorders), []
    for recorder in recorders:
        text = (
            f"training ran on the thread {threading.current_thread().name!r} and was not observed: a probe "
            "observes only the thread that attached it. Call attach on the thread that trains."
        )
        recorder.add_notice("other-thread", text, echo=True)


def check_function_call(function: Any) -> None:
    """Notify the probes if the traced `function`, which an unobserved thread calls, applies gradients."""
    attributes = vars(function)
    for recorder in _unnotified_recorders[:1]:
        with recorder.contain_errors():
            if _APPLIES_GRADIENTS_ATTRIBUTE not in attributes:
                attributes[_APPLIES_GRADIENTS_ATTRIBUTE] = FunctionBody(function).applies_gradients
            if attributes[_APPLIES_GRADIENTS_ATTRIBUTE]:
                notify_unobserved_training()
