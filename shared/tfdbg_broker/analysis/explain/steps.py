"""Derives a run's training step from the optimizer updates of the runs before it."""

from functools import cached_property

import numpy as np

from tfdbg_broker.analysis.coverage import has_missed_runs
from tfdbg_broker.analysis.coverage.sinks import has_branch_scope
from tfdbg_broker.analysis.dataflow.run_dataflow import get_preferred_watches
from tfdbg_broker.analysis.op_semantics import get_op_semantics
from tfdbg_broker.common.tensors import Array
from tfdbg_broker.graph.reachability import Reachability
from tfdbg_broker.proto.events import Node
from tfdbg_broker.store import Recording


class StepCounter:
    """Counts the optimizer steps before the runs of one recording."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._semantics = get_op_semantics(recording)
        self._updates_by_kind: dict[int, list[Node]] = {}
        self._steps_by_run: dict[int, int | None] = {}
        self._is_repeated_by_run: dict[int, bool] = {}

    def count_steps_before(self, run: int) -> int | None:
        """Count the runs before `run` with an optimizer update. None when that is not the count of steps."""
        if run not in self._steps_by_run:
            self._steps_by_run[run] = self._count_steps(run)
        return self._steps_by_run[run]

    def _count_steps(self, run: int) -> int | None:
        if has_missed_runs(self._recording):
            return None
        table = self._recording.runs
        kinds = table.kind[: run + 1]
        indices, first_runs = np.unique(kinds, return_index=True)
        is_step = np.zeros(run, bool)
        for index, first_run in zip(indices.tolist(), first_runs.tolist(), strict=True):
            if not table.kinds[index].graphs and first_run < run:
                return None
            updates = self._list_optimizer_updates(index)
            if updates and self._is_update_repeated(first_run, updates):
                return None
            if updates and all(has_branch_scope(self._semantics, update) for update in updates):
                if (runs := self._list_update_runs(updates[0])) is None:
                    return None
                is_step[runs[runs < run]] = True
            elif updates:
                is_step |= kinds[:run] == index
        return int((is_step & table.complete[:run]).sum())

    def _list_update_runs(self, update: Node) -> Array | None:
        """List the runs that executed the conditional `update`. None if it was never observed."""
        watches = get_preferred_watches(self._recording, _get_indicator_tensor(update))
        return self._recording.get_watch_timeline(watches[0]).runs if watches else None

    @cached_property
    def _trained_weights(self) -> set[str | None]:
        return {node.weight for node in self._recording.graph.nodes.values() if node.role == "gradient"}

    def _list_optimizer_updates(self, kind: int) -> list[Node]:
        if kind not in self._updates_by_kind:
            nodes = self._recording.graph.get_run_nodes(self._recording.runs.kinds[kind].graphs)
            updates = [
                node
                for node in nodes.values()
                if node.role == "update"
                and (node.variable_kind == "parameter" or node.weight in self._trained_weights)
            ]
            # An initializer assigns to a parameter too, but uses no gradient.
            if all(self._semantics.has_class(node.op, "assignment") for node in updates):
                backward = Reachability(nodes).find_backward_nodes() if updates else set()
                updates = [node for node in updates if node.name in backward]
            self._updates_by_kind[kind] = updates
        return self._updates_by_kind[kind]

    def _is_update_repeated(self, run: int, updates: list[Node]) -> bool:
        """Return whether a loop inside `run` ran several steps, as Keras's `steps_per_execution` does.

        It did if every watched one of `updates` has several entries in the run.
        """
        if run not in self._is_repeated_by_run:
            recording = self._recording
            counts = np.bincount(
                recording.index.take("watch", recording.get_run_rows(run)), minlength=recording.watch_count
            )
            tensors = map(_get_indicator_tensor, updates)
            repeats = [
                counts[watch] > 1 for tensor in tensors for watch in get_preferred_watches(recording, tensor)
            ]
            self._is_repeated_by_run[run] = bool(repeats) and all(repeats)
        return self._is_repeated_by_run[run]


def _get_indicator_tensor(update: Node) -> str:
    """Return the tensor that has one entry for each execution of `update`: its output, or its last input."""
    return update.inputs[-1] if update.inputs and not any(update.outputs) else f"{update.name}:0"
