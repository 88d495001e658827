"""The probe for Keras on its TensorFlow backend."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from tfdbg_broker.probe.keras.backend import KerasProbe
from tfdbg_broker.probe.tensorflow import TensorFlowProbe, hooks
from tfdbg_broker.probe.tensorflow.hook_handlers import HookHandlers
from tfdbg_broker.probe.tensorflow.keras_conventions import register_variable_path


class TensorFlowKerasProbe(KerasProbe, TensorFlowProbe):
    """Observes Keras steps through TensorFlow's hooks."""

    def install_hooks(self) -> AbstractContextManager[object]:
        """Create the hook handlers, which `install_step_hooks` installs for each step."""
        self._handlers = HookHandlers(self)
        return nullcontext()

    def register_variables(self, variables: Iterable[Any]) -> None:
        """Register the paths of `variables`, since no hook sees an already traced step read them."""
        for variable in variables:
            register_variable_path(variable)

    def install_step_hooks(self) -> AbstractContextManager[object]:
        """Return a context in which eager ops and `tf.function` calls are observed."""
        return hooks.install_hooks(self._handlers)

    def add_step_result(self, tensor: Any) -> None:
        """Mark `tensor` as a result of the current run."""
        self._handlers.add_result(tensor)
