"""The interface between `DebugCallback` and the probe for one Keras backend."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import keras

from tfdbg_broker.probe.core import Probe, to_scalar


class KerasProbe(Probe):
    """A probe whose hooks are installed only during a step.

    Keras notifies no callback when `fit` raises, so hooks that outlived a step could never be removed.
    """

    @abstractmethod
    def register_variables(self, variables: Iterable[Any]) -> None:
        """Name the nodes of the Keras `variables` by their paths."""

    @abstractmethod
    def install_step_hooks(self) -> AbstractContextManager[object]:
        """Return a context in which the backend's ops are observed."""

    @abstractmethod
    def add_step_result(self, tensor: Any) -> None:
        """Mark `tensor`, which a step function returned, as a result of the current run."""

    def run_step(self, function: Callable[[Any], Any], data: Any, phase: str, report_prefix: str) -> Any:
        """Return `function(data)`, recorded as one run of `phase`.

        The scalar logs that it returns are reported, with `report_prefix` before their names.
        """
        with self.run(phase), self.install_step_hooks():
            results = function(data)
            with self.recorder.contain_errors():
                for tensor in keras.tree.flatten(results):
                    self.add_step_result(tensor)
                if phase != "predict" and isinstance(results, dict):
                    self.recorder.add_report("", _extract_scalars(results, report_prefix))
        return results


def _extract_scalars(logs: dict[str, Any], prefix: str) -> dict[str, float]:
    scalars: dict[str, float] = {}
    for name, value in logs.items():
        if isinstance(value, dict):
            scalars |= _extract_scalars(value, prefix)
        elif (scalar := to_scalar(value)) is not None:
            scalars[f"{prefix}{name}"] = scalar
    return scalars
