"""Checks, for every run, that the tensors which decide harm have an entry with health."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from tfdbg_broker.analysis.dataflow.run_dataflow import get_output_names
from tfdbg_broker.analysis.op_semantics import OpSemantics, get_op_semantics, is_float_dtype
from tfdbg_broker.common.tensors import Array, get_node_name
from tfdbg_broker.proto.events import Node, RunKind
from tfdbg_broker.store import Recording
from tfdbg_broker.store.reader.queries import select_entries

SinkCause = Literal["unwatched", "unreadable", "no-health"]

_MAX_ALIAS_HOPS = 64


class UnobservedSinks(NamedTuple):
    """The sinks that lack health for one cause, and the runs in which any of them does."""

    cause: SinkCause
    runs: list[int]
    tensors: list[str]


class _RequiredSink(NamedTuple):
    name: str
    aliases: tuple[str, ...]  # an entry of any of these observes it
    is_optional: bool  # in a branch or a loop, so a run may not execute it
    is_unreadable: bool


def has_branch_scope(semantics: OpSemantics, node: Node) -> bool:
    """Return whether the name of `node`, or of an input of an update, puts it in a branch or a loop.

    `semantics` has the framework's pattern for such names.
    """
    names = (node.name, *node.inputs) if node.role in ("gradient", "update") else (node.name,)
    return semantics.branch_scope is not None and any(map(semantics.branch_scope.search, names))


class _KindSinks:
    """The sinks of one kind of run."""

    def __init__(self, recording: Recording, kind: RunKind) -> None:
        self._recording = recording
        self._semantics = get_op_semantics(recording)
        self._nodes = nodes = recording.graph.get_run_nodes(kind.graphs) if kind.graphs else {}
        tensors = [*kind.fetches, *(f"{name}:0" for name, node in nodes.items() if node.role == "gradient")]
        sinks = [self._require_tensor(tensor) for tensor in dict.fromkeys(tensors or self._list_unconsumed())]
        for update in nodes.values():
            sinks += self._require_update(update) if update.role == "update" else ()
        self.required = [sink for sink in sinks if sink]

    def _require_update(self, update: Node) -> Iterator[_RequiredSink | None]:
        """Require the output of `update`, or else all its inputs, since many updates have no output."""
        output = f"{update.name}:0"
        if not update.inputs or (any(update.outputs) and not is_float_dtype(update.outputs[0])):
            yield self._require_tensor(output)
            return
        for sink in filter(None, map(self._require_tensor, update.inputs)):
            yield sink._replace(
                name=output if any(update.outputs) else sink.name,
                aliases=(output, *sink.aliases),
                is_optional=sink.is_optional or self._is_optional(update),
            )

    def _list_unconsumed(self) -> list[str]:
        consumed = {tensor for node in self._nodes.values() for tensor in node.inputs}
        return [
            f"{name}:0"
            for name, node in self._nodes.items()
            if node.role == "op"
            and node.outputs
            and node.outputs[0]
            and consumed.isdisjoint(get_output_names(node))
        ]

    def _require_tensor(self, tensor: str) -> _RequiredSink | None:
        """Return the sink for `tensor`, or None if it is a constant or cannot be non-finite."""
        node = self._nodes.get(get_node_name(tensor))
        if node is None:
            return None if self._nodes else _RequiredSink(tensor, (tensor,), False, False)
        has_class = self._semantics.has_class
        dtype = dict(zip(get_output_names(node), node.outputs, strict=False)).get(tensor)
        is_unreadable = dtype is None and bool(node.outputs) and node.note is not None and not node.opaque
        if not (is_unreadable or is_float_dtype(dtype)) or has_class(node.op, "variable_handle"):
            return None
        is_optional, aliases = self._is_optional(node), [tensor]
        while (
            len(aliases) < _MAX_ALIAS_HOPS
            and node
            and node.inputs
            and has_class(node.op, "pass_through", "alias")
        ):
            aliases.append(node.inputs[0])
            node = self._nodes.get(get_node_name(node.inputs[0]))
        if node and has_class(node.op, "constant"):
            return None
        return _RequiredSink(tensor, tuple(aliases), is_optional, is_unreadable)

    def _is_optional(self, node: Node) -> bool:
        return self._is_conditional(node) and self._is_broadly_watched

    def _is_conditional(self, node: Node) -> bool:
        return node.name in self._switched_nodes or has_branch_scope(self._semantics, node)

    @cached_property
    def _is_broadly_watched(self) -> bool:
        """Whether most other tensors have entries. If so, a branch without entries was not taken."""
        watched = [
            bool(self._recording.get_watches(f"{name}:0"))
            for name, node in self._nodes.items()
            if node.outputs and is_float_dtype(node.outputs[0]) and not self._is_conditional(node)
        ]
        return 2 * sum(watched) >= len(watched)

    @cached_property
    def _switched_nodes(self) -> set[str]:
        """The nodes that run only in one branch of a switch."""
        has_class = self._semantics.has_class
        pending = [name for name, node in self._nodes.items() if has_class(node.op, "switch")]
        consumers = defaultdict(list)
        for name, node in self._nodes.items() if pending else ():
            if not has_class(node.op, "merge", "loop_exit"):
                for source in (*map(get_node_name, node.inputs), *node.control_inputs):
                    consumers[source].append(name)
        visited = set(pending)
        while pending:
            unvisited = set(consumers[pending.pop()]) - visited
            visited |= unvisited
            pending += unvisited
        return visited


def find_unobserved_sinks(recording: Recording) -> list[UnobservedSinks]:
    """Find the results, gradients and updates that lack health in a complete run of `recording`."""
    table = recording.runs
    complete_runs = np.flatnonzero(table.complete)
    required = {
        index: _KindSinks(recording, table.kinds[index]).required
        for index in set(table.kind[complete_runs].tolist())
    }
    tensors = {alias for sinks in required.values() for sink in sinks for alias in sink.aliases}
    entries = _SinkEntries(recording, tensors)
    signatures = (
        entries.compute_signatures()[complete_runs] * (len(table.kinds) + 1) + table.kind[complete_runs]
    )
    _, first_indices, groups = np.unique(signatures, return_index=True, return_inverse=True)

    missing: defaultdict[SinkCause, dict[str, None]] = defaultdict(dict)
    affected: defaultdict[SinkCause, set[int]] = defaultdict(set)
    for group in np.argsort(first_indices).tolist():
        run = int(complete_runs[first_indices[group]])
        present, measured = entries.get_tensors(run)
        for sink in required[int(table.kind[run])]:
            if cause := _find_cause(sink, present, measured):
                missing[cause][sink.name] = None
                affected[cause].add(group)
    return [
        UnobservedSinks(cause, complete_runs[np.isin(groups, list(affected[cause]))].tolist(), list(names))
        for cause, names in missing.items()
    ]


def _find_cause(sink: _RequiredSink, present: set[str], measured: set[str]) -> SinkCause | None:
    if not measured.isdisjoint(sink.aliases):
        return None
    if not present.isdisjoint(sink.aliases):
        return "no-health"
    if sink.is_unreadable:
        return "unreadable"
    return None if sink.is_optional else "unwatched"


class _SinkEntries:
    """The index rows of some tensors, read in one scan and sorted by run."""

    def __init__(self, recording: Recording, tensors: set[str]) -> None:
        self._recording = recording
        watches = [watch.id for watch in recording.watches if watch.tensor in tensors]
        self._runs, self._watches, self._is_uncounted = select_entries(
            recording, ("run", "watch", "uncounted"), watches=watches, by_run=True
        )

    def compute_signatures(self) -> Array:
        """Hash each run's entries, so that only one of the runs with the same entries needs a check."""
        codes = np.random.default_rng(0).integers(2**62, size=2 * len(self._recording.watches))
        signatures = np.zeros(self._recording.run_count, np.int64)
        if len(self._runs):
            starts = np.flatnonzero(np.diff(self._runs, prepend=-1))
            signatures[self._runs[starts]] = np.add.reduceat(
                codes[2 * self._watches + self._is_uncounted], starts
            )
        return signatures

    def get_tensors(self, run: int) -> tuple[set[str], set[str]]:
        """Return the tensors with an entry in `run`, and those among them with health."""
        start, stop = self._runs.searchsorted(np.array([run, run + 1], self._runs.dtype))
        watches, descriptions = self._watches[start:stop], self._recording.watches
        present, measured = np.unique(watches), np.unique(watches[~self._is_uncounted[start:stop]])
        return {descriptions[watch].tensor for watch in present}, {
            descriptions[watch].tensor for watch in measured
        }
