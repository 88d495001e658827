"""Joins one run's entries to its graph: which entry each op read, and which ops read each entry."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from tfdbg_broker.analysis.dataflow.tensor_lists import ContainerIndex
from tfdbg_broker.analysis.op_semantics import OpSemantics, get_op_semantics
from tfdbg_broker.common.tensors import Array, get_node_name
from tfdbg_broker.graph import Graph
from tfdbg_broker.graph.reachability import Reachability
from tfdbg_broker.health import NOT_OBSERVED
from tfdbg_broker.proto.events import Node
from tfdbg_broker.store import Recording

_FINITE_DTYPE_PREFIXES = ("int", "uint", "qint", "quint", "bool", "string", "resource")
# The value of an entry from one of these debug ops is a summary, not the tensor.
SUMMARY_DEBUG_OPS = frozenset({"DebugNanCount", "NO_TENSOR", "CURT_HEALTH", "CONCISE_HEALTH"})
_NAN, _NEG_INF, _POS_INF = 1, 2, 4
_MAX_PASS_THROUGH_HOPS = 256  # bounds the search in a cycle of pass-through ops
_INITIAL_WINDOW_ROWS = 1 << 12
_MAX_WINDOW_ROWS = 1 << 20


class TensorInstance(NamedTuple):
    """A tensor in a run. `row` is None when it was not observed."""

    run: int
    tensor: str
    row: int | None


class RunGraph:
    """The nodes of one kind of run, indexed by their role in the harm analysis."""

    def __init__(self, nodes: dict[str, Node], semantics: OpSemantics) -> None:
        self.nodes = nodes
        self._semantics = semantics
        self.gradients = [node for node in nodes.values() if node.role == "gradient"]
        self.updates = [node for node in nodes.values() if node.role == "update"]
        self.containers = ContainerIndex(nodes, semantics)

    @cached_property
    def trained_weights(self) -> set[str | None]:
        """The weights that have a gradient."""
        return {node.weight for node in self.gradients}

    @cached_property
    def finiteness_checks(self) -> list[Node]:
        """The nodes that test their input for NaN or infinity."""
        return [
            node for node in self.nodes.values() if self._semantics.has_class(node.op, "finiteness_check")
        ]

    @cached_property
    def consumers(self) -> dict[str, list[Node]]:
        """The nodes that read each tensor, directly or from a container."""
        consumers = defaultdict(list)
        for node in self.nodes.values():
            stored = self.containers.get_contents(node) if self.containers.is_read(node) else ()
            for tensor in dict.fromkeys((*node.inputs, *stored)):
                consumers[tensor].append(node)
        return dict(consumers)

    @cached_property
    def reachability(self) -> Reachability:
        """The ancestor and descendant queries for these nodes."""
        return Reachability(self.nodes)

    @cached_property
    def _backward_nodes(self) -> set[str]:
        return self.reachability.find_backward_nodes()

    def is_backward(self, node: Node) -> bool:
        """Return whether `node` is a backward op or depends on one."""
        return node.name in self._backward_nodes

    @cached_property
    def writers(self) -> dict[str, list[Node]]:
        """The updates of each variable. A fused optimizer op also writes the slot variables that it reads."""
        writers, has_class = defaultdict(list), self._semantics.has_class
        for update in self.updates:
            inputs = update.inputs if has_class(update.op, "optimizer_update") else ()
            sources = map(self.nodes.get, map(get_node_name, inputs))
            slots = [node.weight for node in sources if node and has_class(node.op, "variable")]
            for weight in filter(None, dict.fromkeys([update.weight, *slots])):
                writers[weight].append(update)
        return dict(writers)


@lru_cache(maxsize=16)
def _build_run_graph(graph: Graph, graph_names: tuple[str, ...], semantics: OpSemantics) -> RunGraph:
    return RunGraph(graph.get_run_nodes(graph_names), semantics)


def get_output_names(node: Node) -> list[str]:
    """Return the tensor names of the outputs of `node`, or of slot 0 if it declares none."""
    return [f"{node.name}:{slot}" for slot in range(len(node.outputs) or 1)]


def get_preferred_watches(recording: Recording, tensor: str) -> list[int]:
    """Return the ids of the watches of `tensor` in `recording` that use its most informative debug op."""
    watches = recording.get_watches(tensor)
    debug_op = min(
        (watch.debug_op for watch in watches), key=lambda op: (op in SUMMARY_DEBUG_OPS, op), default=""
    )
    return [watch.id for watch in watches if watch.debug_op == debug_op]


def iter_earlier_rows(recording: Recording, watches: Sequence[int], stop: int) -> Iterator[Array]:
    """Yield the rows of `watches` in `recording` below `stop`, latest batch first.

    The batches grow, so that a near row is cheap.
    """
    window_rows = _INITIAL_WINDOW_ROWS
    while stop > 0 and watches:
        start = max(stop - window_rows, 0)
        rows = np.flatnonzero(np.isin(recording.index.read("watch", start, stop), watches, kind="sort"))
        if rows.size:
            yield rows + start
        stop, window_rows = start, min(4 * window_rows, _MAX_WINDOW_ROWS)


class RunDataflow:
    """The entries of one run, joined to the graph of that run."""

    def __init__(self, recording: Recording, run: int) -> None:
        self.recording = recording
        self.run = run
        self.info = recording.run(run)
        self.semantics = get_op_semantics(recording)
        self.run_graph = _build_run_graph(recording.graph, self.info.kind.graphs, self.semantics)
        rows = recording.get_run_rows(run)
        columns = recording.index.select_rows(rows)
        order = np.argsort(columns["watch"], kind="stable")
        self._watches, self._rows = columns["watch"][order], rows[order]
        self._rows_by_tensor: dict[str, list[int]] = {}
        self._first_rows_by_tensor: dict[str, dict[int, int]] = {}
        self.end_row = int(rows.max(initial=self.info.first_row - 1)) + 1

        self._unmeasured_rows = set(rows[columns["nan"] == NOT_OBSERVED].tolist())
        nonfinite_rows = rows[columns["bad"]]
        counts = recording.index.select_rows(nonfinite_rows)
        flags = (counts["nan"] > 0) * _NAN + (counts["neg_inf"] > 0) * _NEG_INF
        flags += (counts["pos_inf"] > 0) * _POS_INF
        flags[flags == 0] = _NAN | _NEG_INF | _POS_INF  # non-finite, but the kind was not observed
        self._flags: dict[int | None, int] = dict(zip(nonfinite_rows.tolist(), flags.tolist(), strict=True))
        self._nonfinite_watches = counts["watch"]

    def is_nonfinite(self, instance: TensorInstance) -> bool:
        """Return whether `instance` was observed with a NaN or an infinity."""
        return instance.row in self._flags

    def was_measured(self, instance: TensorInstance) -> bool:
        """Return whether `instance` has an entry with health. The entry of a tensor list has none."""
        return instance.row is not None and instance.row not in self._unmeasured_rows

    def has_nan(self, instance: TensorInstance) -> bool:
        """Return whether `instance` was observed with a NaN."""
        return bool(self._flags.get(instance.row, 0) & _NAN)

    def has_infinity(self, instance: TensorInstance) -> bool:
        """Return whether `instance` was observed with an infinity."""
        return self._flags.get(instance.row, 0) > _NAN

    @cached_property
    def nonfinite_instances(self) -> list[TensorInstance]:
        """The first non-finite entry of each tensor, in execution order."""
        watches, first_indices = np.unique(self._nonfinite_watches, return_index=True)
        watches = watches[np.argsort(first_indices)]
        tensors = dict.fromkeys(self.recording.watches[watch].tensor for watch in watches)
        return list(filter(None, map(self.find_first_nonfinite, tensors)))

    def get_node(self, tensor: str) -> Node:
        """Return the node that produces `tensor`, or a node without an op if the graph lacks it."""
        name = get_node_name(tensor)
        return self.run_graph.nodes.get(name) or self.recording.graph.nodes.get(name) or Node(name, "")

    def get_rows(self, tensor: str) -> list[int]:
        """Return the rows of `tensor` in this run, in ascending order."""
        if tensor not in self._rows_by_tensor:
            rows: list[int] = []
            for watch in get_preferred_watches(self.recording, tensor):
                start, stop = self._watches.searchsorted(np.array([watch, watch + 1], self._watches.dtype))
                rows += self._rows[start:stop].tolist()
            self._rows_by_tensor[tensor] = sorted(rows)
        return self._rows_by_tensor[tensor]

    def find_first_nonfinite(self, tensor: str) -> TensorInstance | None:
        """Return the first non-finite entry of `tensor` in this run, if there is one."""
        rows = self._get_first_rows(tensor).values()
        return next((TensorInstance(self.run, tensor, row) for row in rows), None)

    def find_first_equivalent(self, instance: TensorInstance) -> TensorInstance:
        """Return the first loop iteration with the same kinds of non-finite value as `instance`.

        Later iterations add no information.
        """
        first_rows = self._get_first_rows(instance.tensor)
        return instance._replace(row=first_rows.get(self._flags[instance.row], instance.row))

    def _get_first_rows(self, tensor: str) -> dict[int, int]:
        """Return the first row of `tensor` for each combination of non-finite flags that it had."""
        if tensor not in self._first_rows_by_tensor:
            first_rows = self._first_rows_by_tensor[tensor] = {}
            for row in self.get_rows(tensor):
                if row in self._flags:
                    first_rows.setdefault(self._flags[row], row)
        return self._first_rows_by_tensor[tensor]

    def was_observed(self, node: Node) -> bool:
        """Return whether any output of `node` has an entry in this run."""
        return any(map(self.get_rows, get_output_names(node)))

    def may_be_nonfinite(self, tensor: str) -> bool:
        """Return whether the dtype of `tensor` is unknown or can hold a non-finite value."""
        node = self.get_node(tensor)
        dtype = dict(zip(get_output_names(node), node.outputs, strict=False)).get(tensor) or ""
        return not (
            self.semantics.has_class(node.op, "variable_handle") or dtype.startswith(_FINITE_DTYPE_PREFIXES)
        )

    def resolve_read(self, tensor: str, before: int, *, allow_late: bool = True) -> TensorInstance:
        """Return the entry with the elements that an op read as `tensor`, when its own entry is at `before`.

        `allow_late` accepts the only entry of a tensor even if it arrived after the op's.
        """
        requested_tensor, has_class = tensor, self.semantics.has_class
        for _ in range(_MAX_PASS_THROUGH_HOPS):
            node, rows = self.get_node(tensor), self.get_rows(tensor)
            index = bisect_left(rows, before)
            has_entry = index or (allow_late and len(rows) == 1)
            if has_entry and not (node.inputs and has_class(node.op, "reported_late")):
                return TensorInstance(self.run, tensor, rows[max(index - 1, 0)])
            is_untaken_branch = has_class(node.op, "switch") and self.was_observed(node)
            if is_untaken_branch or not (node.inputs and has_class(node.op, "pass_through")):
                return TensorInstance(self.run, tensor, rows[index - 1] if index else None)
            tensor = node.inputs[0]
        return TensorInstance(self.run, requested_tensor, None)

    def get_inputs(self, instance: TensorInstance, before: int | None = None) -> list[TensorInstance]:
        """Return the entries that the op of `instance` read. `before` is its row if it was not observed."""
        node = self.get_node(instance.tensor)
        before = next(row for row in (instance.row, before, self.end_row) if row is not None)
        if self.run_graph.containers.is_read(node):
            return [
                iteration
                for tensor in self.run_graph.containers.get_contents(node)
                for iteration in self.get_candidate_iterations(self.resolve_read(tensor, before))
            ]
        if not self.semantics.has_class(node.op, "merge"):
            return [self.resolve_read(tensor, before) for tensor in node.inputs]
        # A merge forwards only the input that was produced last.
        inputs = [self.resolve_read(tensor, before, allow_late=False) for tensor in node.inputs]
        observed = [source for source in inputs if source.row is not None]
        return [max(observed, key=lambda source: source.row or 0)] if observed else inputs

    def get_candidate_iterations(self, latest: TensorInstance) -> list[TensorInstance]:
        """Return the non-finite entries of a tensor up to `latest`, or `latest` if there are none.

        This is for a read whose loop iteration is unknown.
        """
        rows = self._get_first_rows(latest.tensor).values() if latest.row is not None else ()
        return [latest._replace(row=row) for row in rows if row <= (latest.row or 0)] or [latest]
