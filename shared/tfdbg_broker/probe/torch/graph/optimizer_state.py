"""Identifies the state tensors of an optimizer during its step."""

from collections.abc import Iterator
from typing import NamedTuple

import torch


class OptimizerStateKey(NamedTuple):
    """The location of a tensor in `Optimizer.state`."""

    parameter: torch.Tensor
    key: str  # such as "exp_avg"


class OptimizerStep:
    """One call of `Optimizer.step` in progress."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        self.update_outputs: set[str] = set()  # the outputs of the nodes that are updates of its state
        self._states: dict[int, OptimizerStateKey] = {}
        self._parameter_count = 0

    def find_state(self, tensor_id: int) -> OptimizerStateKey | None:
        """Return the location of the state tensor whose `id` is `tensor_id`, or None."""
        states = self.optimizer.state
        # The first step creates its state incrementally.
        if self._parameter_count != len(states):
            self._parameter_count = len(states)
            self._states = {id(tensor): state for state, tensor in self.iterate_states()}
        state = self._states.get(tensor_id)
        # Another tensor may reuse the id of a state tensor that this step replaced.
        return state if state and id(states.get(state.parameter, {}).get(state.key)) == tensor_id else None

    def iterate_states(self) -> Iterator[tuple[OptimizerStateKey, torch.Tensor]]:
        """Yield each tensor in the optimizer's state, after its parameter and key."""
        for parameter, state in self.optimizer.state.items():
            if isinstance(parameter, torch.Tensor) and isinstance(state, dict):
                for key, tensor in state.items():
                    if isinstance(tensor, torch.Tensor):
                        yield OptimizerStateKey(parameter, key), tensor
