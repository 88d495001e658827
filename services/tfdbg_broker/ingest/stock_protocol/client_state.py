"""The state of a stock client that persists between runs: its graphs, and which run uses which."""

import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from msgspec.structs import replace

from tfdbg_broker.ingest.clients.session import ClientSession
from tfdbg_broker.ingest.stock_protocol.gates import DebugOpTable, GateTable
from tfdbg_broker.ingest.stock_protocol.origin_values import OriginValueSelector
from tfdbg_broker.proto.events import GraphPart, ResumableRecording, RunKind, SourceFile, Stacks
from tfdbg_broker.stock.events import RunMetadata
from tfdbg_broker.stock.gates import RunSignature, build_run_signature
from tfdbg_broker.stock.graph import merge

_EXECUTORS_PER_SIGNATURE = 64


@dataclass(eq=False)
class StockExecutor:
    """The graphs of one session and run signature. TensorFlow sends them once, and then counts the runs."""

    graphs: tuple[str, ...]
    next_step: int | None  # None after a restart of ingest


class StockClientState:
    """The graphs, executors and gates of the stock client whose session is `client`."""

    def __init__(self, client: ClientSession) -> None:
        self.client = client
        self.partitions = merge.PartitionMerger()
        self.origin_values = OriginValueSelector()
        self.gates = GateTable({})  # of the process that starts runs; empty between runs
        self.last_index: int | None = None  # the `session_run_index` of the latest run
        self.may_have_stale_gates = True
        self.reset_graphs: set[str] = set()  # graphs whose gates are known, though others may be stale
        self.executor: StockExecutor | None = None  # of the latest run
        self.awaits_graphs = False  # a cluster starts a new executor's run first, and sends its graphs after
        self.unpaused_run: int | None = (
            None  # such a run, whose start pause is deferred until its first graph
        )
        self.run_started_at = 0.0  # the latest run, by the monotonic clock
        self.is_run_discarded = False  # the latest run began while the client was suspended
        self.has_code = False
        self.sends_in_parallel = False
        self._source_fingerprints: dict[str, int] = {}
        self.get_table = lru_cache(maxsize=64)(self._build_table)
        self._parts: dict[str, GraphPart] = {}
        self._executors: dict[RunSignature, deque[StockExecutor]] = {}

    def restore(self, resumable: ResumableRecording) -> None:
        """Restore the graphs and executors of `resumable` after a restart of ingest."""
        for part in resumable.graphs:
            self._register_graph(part)
        for kind in resumable.kinds:
            graph_ids = tuple(graph for graph in kind.graphs if graph in self._parts)
            self._get_executors(build_run_signature(kind.feeds, kind.fetches, kind.targets)).append(
                StockExecutor(graph_ids, None)
            )

    def add_graph(self, parts: list[GraphPart]) -> str:
        """Record `parts`, the result of `partitions.add_partition` for one graph, and return its id."""
        first, *amendments = parts
        if first.graph not in self._parts:
            self._register_graph(first)
            self.client.emit_event(first)
            for notice in merge.build_optimizer_notices(first):
                self.client.add_notice(notice)
        for part in amendments:
            self.client.emit_event(part)
        return first.graph

    def add_code(self, events: Iterable[Stacks | SourceFile]) -> None:
        """Record the stacks and source files `events`, except for files that are unchanged."""
        self.has_code = True
        for event in events:
            # The client resends every file whenever the graph has grown.
            if isinstance(event, SourceFile):
                fingerprint = hash(tuple(event.lines))
                if self._source_fingerprints.get(event.path) == fingerprint:
                    continue
                self._source_fingerprints[event.path] = fingerprint
            self.client.emit_event(event)

    def expects_run(self, run: RunMetadata) -> bool:
        """Return whether `run` is exactly the next run of one of the client's executors."""
        executors = self._executors.get(
            build_run_signature(run.input_names, run.output_names, run.target_nodes), ()
        )
        return any(executor.next_step == run.executor_step_index for executor in executors)

    def begin_run(self, run: RunMetadata, new_graphs: list[str]) -> StockExecutor:
        """Return the executor of `run`, creating one if it is new. `new_graphs` were sent with the run."""
        executors = self._get_executors(
            build_run_signature(run.input_names, run.output_names, run.target_nodes)
        )
        step = run.executor_step_index
        self.last_index, self.run_started_at = run.session_run_index, time.monotonic()
        self.awaits_graphs = step == 0 and not new_graphs
        if new_graphs or step == 0 or not executors:
            executor = StockExecutor(tuple(sorted(set(new_graphs))), None)
        else:
            # Sessions at the same step are indistinguishable, so each is given the graphs of all.
            matching = [candidate for candidate in executors if candidate.next_step == step] or list(
                executors
            )
            graph_ids = tuple(sorted({graph for candidate in matching for graph in candidate.graphs}))
            executor = matching[0]
            for candidate in matching:
                candidate.graphs = graph_ids
            executors.remove(executor)
        executor.next_step = step + 1
        executors.append(executor)
        self.executor = executor
        return executor

    def build_run_kind(self, run: RunMetadata, executor: StockExecutor) -> RunKind:
        """Build the kind of `run`, which uses the graphs of `executor`."""
        devices = self.get_table(executor.graphs).devices
        return RunKind(executor.graphs, run.input_names, run.output_names, run.target_nodes, devices)

    def get_graph_ids(self) -> tuple[str, ...]:
        """Return the ids of all graphs of the client, sorted."""
        return tuple(sorted(self._parts))

    def _get_executors(self, signature: RunSignature) -> deque[StockExecutor]:
        return self._executors.setdefault(signature, deque(maxlen=_EXECUTORS_PER_SIGNATURE))

    def _register_graph(self, part: GraphPart) -> None:
        previous = self._parts.get(part.graph)
        if previous:
            part = replace(part, nodes=previous.nodes + part.nodes, gates=previous.gates + part.gates)
        self._parts[part.graph] = part
        self.client.register_graph(part)

    def _build_table(self, graph_ids: tuple[str, ...]) -> DebugOpTable:
        return DebugOpTable([self._parts[graph] for graph in graph_ids])
