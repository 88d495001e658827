"""Traces non-finite values back to their origins, through ops, unwatched tensors, weights and runs."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from tfdbg_broker.analysis.dataflow.run_dataflow import (
    RunDataflow,
    TensorInstance,
    get_output_names,
    get_preferred_watches,
    iter_earlier_rows,
)
from tfdbg_broker.analysis.explain import causes
from tfdbg_broker.analysis.explain.causes import NumericalCause
from tfdbg_broker.analysis.explain.results import Origin
from tfdbg_broker.analysis.op_semantics import get_op_semantics
from tfdbg_broker.common.tensors import get_node_name, get_numpy_dtype
from tfdbg_broker.proto.events import Health, Node
from tfdbg_broker.store import Recording

_WRITE_SEARCH_RUNS = 8  # runs searched for the write of a non-finite weight, before its first such entry

# A non-finite instance, followed by the unobserved instances through which it propagates.
_PathSegment = list[TensorInstance]
# An instance, and whether its NaN is being traced as opposed to its infinity.
_TraceState = tuple[TensorInstance, bool]


class Upstream(NamedTuple):
    """The nearest observed sources of an instance."""

    nonfinite: list[_PathSegment]
    unobserved: list[str]  # direct inputs that were not observed, and could have been non-finite
    healthy: list[TensorInstance]  # the nearest finite tensors upstream of those


class PropagationPath(NamedTuple):
    """The path from the origin of a non-finite value to an instance that it propagated to."""

    path: list[TensorInstance]
    nan: bool  # whether it originated as a NaN
    received_nonfinite: bool  # the op at its start also received a non-finite value of another origin

    @property
    def start(self) -> TensorInstance:
        """The origin."""
        return self.path[0]


class OriginTracer:
    """Traces the non-finite values of one recording, and caches what it reads."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.semantics = get_op_semantics(recording)
        self._dataflows: dict[int, RunDataflow] = {}
        self._upstreams: dict[TensorInstance, Upstream] = {}
        self._healths: dict[int, Health | None] = {}

    def get_dataflow(self, run: int) -> RunDataflow:
        """Return the dataflow of `run`."""
        if run not in self._dataflows:
            self._dataflows[run] = RunDataflow(self.recording, run)
        return self._dataflows[run]

    def get_node(self, instance: TensorInstance) -> Node:
        """Return the node that produced `instance`."""
        return self.get_dataflow(instance.run).get_node(instance.tensor)

    def get_health(self, instance: TensorInstance) -> Health | None:
        """Return the health of `instance`, or None if it was not measured."""
        if instance.row is None:
            return None
        if instance.row not in self._healths:
            self._healths[instance.row] = self.recording.entry(instance.row).health
        return self._healths[instance.row]

    def has_nan(self, instance: TensorInstance) -> bool:
        """Return whether `instance` has a NaN. An unobserved update has one if one of its sources has."""
        if instance.row is None:
            segments = self.get_upstream(instance).nonfinite
            return any(self.has_nan(segment[0]) for segment in segments if segment[0].row is not None)
        return self.get_dataflow(instance.run).has_nan(instance)

    def get_inputs(self, instance: TensorInstance) -> list[TensorInstance]:
        """Return the instances that the op of `instance` read."""
        return self.get_dataflow(instance.run).get_inputs(instance)

    def trace_origins(
        self, ends: Iterable[TensorInstance], *, follow_all: bool = False
    ) -> dict[TensorInstance, PropagationPath]:
        """Return the origins of the non-finite values at `ends`, each with its shortest path to one of them.

        A NaN is attributed to a NaN input if there is one, and only otherwise to an infinity, so that a mask
        is not reported for an unrelated NaN. `follow_all` follows every non-finite input.
        """
        successors: dict[_TraceState, tuple[_PathSegment, _TraceState | None]] = {
            (end, self.has_nan(end)): ([end], None) for end in ends
        }
        queue, origins = deque(successors), {}
        while queue:
            instance, is_nan = state = queue.popleft()
            sources = self._select_sources(instance, is_nan, follow_all)
            for segment, is_source_nan in sources:
                if (segment[0], is_source_nan) not in successors:
                    successors[segment[0], is_source_nan] = segment, state
                    queue.append((segment[0], is_source_nan))
            if instance not in origins and (not sources or self._is_also_origin(instance, is_nan, sources)):
                path: list[TensorInstance] = []
                current: _TraceState | None = state
                while current is not None:
                    segment, current = successors[current]
                    path += segment
                origins[instance] = PropagationPath(path, is_nan, bool(sources))
        return origins

    def _select_sources(
        self, instance: TensorInstance, is_nan: bool, follow_all: bool
    ) -> list[tuple[_PathSegment, bool]]:
        """Return the segments that can explain the value at `instance`, and whether each carries a NaN.

        `is_nan` prefers NaN sources to infinite ones. `follow_all` selects every non-finite source.
        """
        segments = self.get_upstream(instance).nonfinite
        nans = [(segment, True) for segment in segments if self.has_nan(segment[0])]
        infinities = [
            (segment, False)
            for segment in segments
            if segment[0].row is None or self.get_dataflow(segment[0].run).has_infinity(segment[0])
        ]
        if follow_all:
            return nans + infinities
        if is_nan:
            return nans or infinities
        # No op converts a NaN to an infinity, but unwatched tensors or earlier runs can hold both.
        return infinities or [
            (segment, True) for segment, _ in nans if len(segment) > 1 or segment[0].run != instance.run
        ]

    def _is_also_origin(
        self, instance: TensorInstance, is_nan: bool, sources: list[tuple[_PathSegment, bool]]
    ) -> bool:
        """Return whether the op of `instance` produced a non-finite value besides those of `sources`.

        `is_nan` selects the NaN of `instance`, as opposed to its infinity.
        """
        received_nan = is_nan and any(is_source_nan for _, is_source_nan in sources)
        return (
            not received_nan
            and causes.has_restricted_domain(self.semantics, self.get_node(instance).op)
            and bool(self._find_op_cause(instance, is_nan))
        )

    def _find_op_cause(self, instance: TensorInstance, is_nan: bool) -> NumericalCause | None:
        node, health = self.get_node(instance), self.get_health(instance)
        # The last op of a fused node did not read the node's inputs.
        inputs = [] if node.opaque else [self.get_health(source) for source in self.get_inputs(instance)]
        return health and causes.find_cause(self.semantics, node.op, inputs, health, is_nan)

    def find_cause(self, propagation: PropagationPath) -> NumericalCause | None:
        """Return why the op at the start of `propagation` produced a non-finite value, if that is known."""
        start = propagation.start
        cause = self._find_op_cause(start, propagation.nan)
        if cause or start.row is None:
            return cause
        magnitudes = [causes.get_magnitude(self.get_health(source)) for source in self.get_inputs(start)]
        # Products, squares and long sums overflow from about the square root of the dtype's limit.
        if (
            magnitudes
            and max(magnitudes) ** 0.5 * 4
            >= get_largest_finite(self.recording.entry(start.row).dtype) ** 0.25
        ):
            return causes.build_overflow_cause(magnitudes.index(max(magnitudes)))
        return None

    def classify_origin(self, propagation: PropagationPath) -> Origin:
        """Return the kind of origin at the start of `propagation`."""
        start, has_class = propagation.start, self.semantics.has_class
        node = self.get_node(start)
        if node.role in ("feed", "weight"):
            return "feed" if node.role == "feed" else "weight"
        if self._is_from_collective(start):
            return "collective"
        is_unseen = self.get_upstream(start).unobserved and not self._find_op_cause(start, propagation.nan)
        is_computation = node.op and not (
            has_class(node.op, "pass_through")
            or self.get_dataflow(start.run).run_graph.containers.is_read(node)
        )
        if is_unseen or not is_computation or (node.opaque and not node.inputs):
            return "unseen"
        if node.role == "update" and not has_class(node.op, "fill"):
            return "update"
        if node.forward is not None:
            return "backward"
        return "constant" if has_class(node.op, "fill") or not node.inputs else "op"

    def _is_from_collective(self, instance: TensorInstance) -> bool:
        """Return whether `instance` is a collective's output, or the first observed view or copy of one."""
        dataflow, pending, visited = self.get_dataflow(instance.run), [instance.tensor], {instance.tensor}
        while pending:
            node = dataflow.get_node(pending.pop())
            if self.semantics.has_class(node.op, "collective"):
                return True
            unobserved = {
                tensor
                for tensor in node.inputs
                if dataflow.may_be_nonfinite(tensor) and not dataflow.get_rows(tensor)
            }
            if node.name == get_node_name(instance.tensor) or self.semantics.has_class(
                node.op, "pass_through", "untracked_write"
            ):
                pending += unobserved - visited
                visited |= unobserved
        return False

    def is_deliberate(self, propagation: PropagationPath) -> bool:
        """Return whether `propagation` starts at a literal infinity, or at one that a weight always held."""
        origin = self.classify_origin(propagation)
        is_initial_value = origin == "weight" and self.find_last_healthy(propagation.start)[0] is None
        return not propagation.nan and (is_initial_value or origin == "constant")

    def is_additive_mask(self, instance: TensorInstance) -> bool:
        """Return whether every element of `instance` is 0 or -inf."""
        health = self.get_health(instance)
        return bool(health and health.min == health.max == health.nan == health.pos_inf == 0)

    def is_mask_origin(self, propagation: PropagationPath) -> bool:
        """Return whether `propagation` starts at a deliberate infinity, or at a mask that was fed."""
        return self.is_deliberate(propagation) or (
            self.classify_origin(propagation) == "feed" and self.is_additive_mask(propagation.start)
        )

    def get_upstream(self, instance: TensorInstance) -> Upstream:
        """Return the nearest observed sources of `instance`."""
        if instance not in self._upstreams:
            self._upstreams[instance] = self._find_upstream(instance)
        return self._upstreams[instance]

    def _find_upstream(self, instance: TensorInstance) -> Upstream:
        node = self.get_node(instance)
        if node.role == "weight":
            write = self._find_corrupting_write(instance)
            return Upstream([] if write == instance else [[write]], [], [])
        if node.role == "feed":
            # The op that produced the feed in an earlier run has often run again in this one.
            sources = [
                self._find_previous_nonfinite(tensor, instance.run, instance.row)
                or self._find_previous_nonfinite(tensor, instance.run)
                for tensor in node.inputs
            ]
            return Upstream([[source] for source in sources if source], [], [])
        return self._search_inputs(instance)

    def _search_inputs(self, instance: TensorInstance) -> Upstream:
        """Search breadth-first from the inputs of `instance`, through unobserved tensors."""
        dataflow, upstream = self.get_dataflow(instance.run), Upstream([], [], [])
        consumers: dict[TensorInstance, TensorInstance | None] = dict.fromkeys(dataflow.get_inputs(instance))
        queue = deque(consumers)
        while queue:
            source = queue.popleft()
            consumer = consumers[source]
            if source.row is None and get_node_name(source.tensor) not in dataflow.run_graph.nodes:
                source = self._find_previous_nonfinite(source.tensor, instance.run) or source
            if self.get_dataflow(source.run).is_nonfinite(source):
                segment = [self.get_dataflow(source.run).find_first_equivalent(source)]
                while consumer is not None:
                    segment.append(consumer)
                    consumer = consumers[consumer]
                upstream.nonfinite.append(segment)
            elif dataflow.was_measured(source):
                if consumer and dataflow.may_be_nonfinite(source.tensor):
                    upstream.healthy.append(source)
            elif dataflow.may_be_nonfinite(source.tensor):
                if not consumer:
                    upstream.unobserved.append(source.tensor)
                inputs = dataflow.get_inputs(source, instance.row)
                for candidate in chain.from_iterable(map(dataflow.get_candidate_iterations, inputs)):
                    if candidate not in consumers and candidate != instance:
                        consumers[candidate] = source
                        queue.append(candidate)
        return upstream

    def _get_instance(self, row: int) -> TensorInstance:
        entry = self.recording.entry(row)
        return TensorInstance(entry.run, entry.watch.tensor, row)

    def _find_previous_nonfinite(
        self, tensor: str, run: int, row: int | None = None
    ) -> TensorInstance | None:
        """Return the last entry of `tensor` before `row`, or else before `run`, if it is non-finite."""
        stop = self.get_dataflow(run).info.first_row if row is None else row
        if not self.get_dataflow(run).may_be_nonfinite(tensor):
            return None
        for rows in iter_earlier_rows(self.recording, get_preferred_watches(self.recording, tensor), stop):
            is_nonfinite = self.recording.index.take("bad", rows[-1:])[0]
            return self._get_instance(int(rows[-1])) if is_nonfinite else None
        return None

    @cached_property
    def _tensors_by_weight(self) -> dict[str, list[str]]:
        """The tensors that hold the whole value of each weight."""
        tensors = defaultdict(list)
        for node in self.recording.graph.nodes.values():
            if node.role in ("weight", "update") and not self.semantics.has_class(
                node.op, "variable_handle", "sparse_read"
            ):
                tensors[node.weight or node.name].append(f"{node.name}:0")
        return tensors

    def _get_weight_watches(self, instance: TensorInstance) -> list[int]:
        node = self.get_node(instance)
        tensors = self._tensors_by_weight.get(node.weight or node.name) or [instance.tensor]
        return [watch for tensor in tensors for watch in get_preferred_watches(self.recording, tensor)]

    def _iter_weight_history(self, instance: TensorInstance) -> Iterator[tuple[list[int], list[bool]]]:
        """Yield the earlier rows of the weight at `instance` and their non-finite flags, latest first."""
        for rows in iter_earlier_rows(self.recording, self._get_weight_watches(instance), instance.row or 0):
            rows = rows[self.recording.index.take("initialized", rows)]
            if rows.size:
                yield rows.tolist(), self.recording.index.take("bad", rows).tolist()

    def was_healthy(self, instance: TensorInstance) -> bool:
        """Return whether the weight at `instance` was finite in its previous entry."""
        return next((not flags[-1] for _, flags in self._iter_weight_history(instance)), False)

    def is_healthy_later(self, write: TensorInstance) -> bool:
        """Return whether the variable of the unobserved `write` is finite at its next run's first read."""
        if write.run + 1 >= self.recording.run_count:
            return False
        rows = self.recording.get_run_rows(write.run + 1)
        rows = rows[np.isin(self.recording.index.take("watch", rows), self._get_weight_watches(write))]
        return bool(rows.size) and not self.recording.index.take("bad", rows[:1])[0]

    def find_last_healthy(self, instance: TensorInstance) -> tuple[TensorInstance | None, TensorInstance]:
        """Return the last finite entry of the weight at `instance`, if any, and the entry that follows it."""
        first_nonfinite_row = instance.row or 0
        for rows, flags in self._iter_weight_history(instance):
            for row, is_nonfinite in zip(reversed(rows), reversed(flags), strict=True):
                if not is_nonfinite:
                    return self._get_instance(row), self._get_instance(first_nonfinite_row)
                first_nonfinite_row = row
        return None, self._get_instance(first_nonfinite_row)

    def _find_corrupting_write(self, instance: TensorInstance) -> TensorInstance:
        """Return the write that made the weight at `instance` non-finite, or else its first such read."""
        last_healthy, first_nonfinite = self.find_last_healthy(instance)
        if self.get_node(first_nonfinite).role == "update":
            return first_nonfinite
        node = self.get_node(instance)
        first_run, last_run = last_healthy.run if last_healthy else 0, first_nonfinite.run
        runs = sorted({first_run, *range(max(first_run, last_run - _WRITE_SEARCH_RUNS), last_run + 1)})
        writes = [
            TensorInstance(run, get_output_names(writer)[0], None)
            for run in runs
            for writer in self.get_dataflow(run).run_graph.writers.get(node.weight or node.name, ())
            if writer.weight != node.weight or not self.get_dataflow(run).was_observed(writer)
        ]
        for write in writes:
            # A value that was computed from the non-finite weight cannot be its cause.
            sources = [segment[0] for segment in self.get_upstream(write).nonfinite]
            if sources and all((source.row or 0) < (first_nonfinite.row or 0) for source in sources):
                return write
        earlier_writes = [write for write in writes if write.run < last_run]
        return earlier_writes[-1] if last_healthy and earlier_writes else first_nonfinite


def get_largest_finite(dtype: str) -> float:
    """Return the largest finite value of `dtype`, or infinity if it is not a floating-point type."""
    numpy_dtype = get_numpy_dtype(dtype)
    if issubclass(numpy_dtype.type, np.inexact):
        return float(np.finfo(numpy_dtype).max)
    import ml_dtypes  # slow to load

    try:
        return float(ml_dtypes.finfo(numpy_dtype).max)
    except ValueError:
        return np.inf
