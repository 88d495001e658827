"""Splits a Debugger V2 dump into runs, which it does not mark, and builds the graph of its eager ops.

A run ends after a function that updates weights. It also ends when a top-level graph restarts, or when eager
code repeats a read of a weight that it has updated.
"""

import hashlib
import re
from collections import Counter, OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from tfdbg_broker.common.tensors import decode
from tfdbg_broker.health import compute_health
from tfdbg_broker.importers.debugger_v2.graphs import CALL, DumpGraph, DumpGraphs, DumpSources
from tfdbg_broker.importers.debugger_v2.tensors import build_entry
from tfdbg_broker.proto import debugger_v2_pb2 as v2
from tfdbg_broker.proto import events as ev
from tfdbg_broker.stock.graph.roles import is_data_source, takes_variable

_MAX_EAGER_OPS_PER_RUN = 10_000  # ends a run that has no other boundary
_MAX_CACHED_TENSORS = 200_000
_MAX_CACHED_VALUE_BYTES = 128
_FUNCTION_OP = re.compile(r"__(?:inference|forward|backward)_+(.+)_\d+")


class _EagerTensor(NamedTuple):
    """The output of an eager op, which later ops refer to by id."""

    run: int
    tensor: str
    entry: ev.Entry | None


def _copy_for_cache(entry: ev.Entry) -> ev.Entry:
    """Return a copy of `entry` in which health replaces a large value."""
    if entry.data is None or entry.data.nbytes <= _MAX_CACHED_VALUE_BYTES:
        return replace(entry)
    return replace(entry, data=None, health=compute_health(decode(entry.dtype, entry.shape, entry.data)))


class _InferredRun:
    """The nodes and entries of the run that is being assembled."""

    def __init__(self, number: int, time: float) -> None:
        self.number, self.started, self.ended = number, time, time
        self.nodes: dict[str, ev.Node] = {}  # of eager ops
        self.functions: dict[str, DumpGraph] = {}
        self.entries: list[ev.Entry] = []
        self.results: dict[str, None] = {}
        self.counts: Counter[tuple[bytes, str]] = Counter()
        self.traced: set[tuple[str, str]] = set()  # the (tensor, device) pairs that occur once per run
        self.reads: set[tuple[bytes, int]] = set()
        self.updated: set[int] = set()


class RunSplitter:
    """Converts traces and executions, given in time order, into the events of runs."""

    def __init__(self, graphs: DumpGraphs, sources: DumpSources) -> None:
        self._graphs, self._sources = graphs, sources
        self._run = _InferredRun(0, 0.0)
        self._pending_executions: list[
            tuple[float, v2.Execution, list[ev.Entry | None]]
        ] = []  # since the last update
        # Of a call whose execution record has not been read yet.
        self._pending_traces: list[tuple[DumpGraph, ev.Entry]] = []
        self._last_trace_time = 0.0
        self._eager_tensors: OrderedDict[int, _EagerTensor] = OrderedDict()
        self._weights: dict[int, str] = {}
        self._names: dict[tuple[bytes, str, int], str] = {}
        self._name_counts: Counter[str] = Counter()
        self._new_stacks: dict[str, bytes] = {}
        self._emitted_graphs: set[str] = set()
        self._loop_nodes: dict[str, set[str]] = {}
        self.untraced_call_count = 0

    def add_trace(self, time: float, trace: v2.Trace) -> Iterator[ev.Event]:
        """Add `trace`, a graph op's output at `time`, and yield the events of a run that it ends."""
        function = self._graphs.get_graph(trace.graph_id, self._sources)
        tensor = f"{function.prefix}{trace.node}:{trace.slot}"
        entry = build_entry(tensor, trace.device, trace.mode, trace.tensor)
        if entry is None:
            return
        if function.key not in self._loop_nodes:
            self._loop_nodes[function.key] = function.find_loop_nodes()
        # Input pipelines run their functions ahead of the model, on other threads.
        is_top_level = function.depth <= 1 and not function.name.startswith("Dataset_")
        if is_top_level and trace.node not in self._loop_nodes[function.key]:
            if (tensor, trace.device) in self._run.traced:
                self._flush_traces()
                yield from self._end_run()
            self._run.traced.add((tensor, trace.device))
        self._pending_traces.append((function, entry))
        self._last_trace_time = time
        self._run.started = self._run.started or time

    def add_execution(self, time: float, execution: v2.Execution) -> Iterator[ev.Event]:
        """Add `execution`, an eager op or call at `time`, and yield the events of runs that it ends."""
        entries = self._build_entries(execution)
        handle = execution.input_ids[0] if execution.input_ids and takes_variable(execution.op) else None
        if handle is not None and execution.output_ids:
            if handle in self._run.updated and (execution.stack, handle) in self._run.reads:
                yield from self._end_run()
            self._run.reads.add((execution.stack, handle))
        self._pending_executions.append((time, execution, entries))
        is_update = handle is not None and not execution.output_ids
        is_call = execution.graph_id in self._graphs.by_key
        if is_update or is_call or len(self._pending_executions) > _MAX_EAGER_OPS_PER_RUN:
            self._flush_executions()
            if is_update and handle is not None:
                self._run.updated.add(handle)
            updates_weights = is_call and any(
                function.has_updates for function in self._run.functions.values()
            )
            if updates_weights or len(self._run.nodes) > _MAX_EAGER_OPS_PER_RUN:
                yield from self._end_run()

    def finish(self) -> Iterator[ev.Event]:
        """Yield the events of the last run."""
        self._flush_executions()
        self._flush_traces()
        yield from self._end_run()

    def _build_entries(self, execution: v2.Execution) -> list[ev.Entry | None]:
        """Return an unnamed entry, or None, for each output of `execution`."""
        count = len(execution.output_ids)
        # The dump omits the tensors that its mode skips, and does not record which outputs they were.
        tensors = list(execution.tensors) if len(execution.tensors) == count else [v2.Tensor()] * count
        devices = [self._graphs.devices.get(key, "") for key in execution.device_ids] + [""] * count
        return [build_entry("", devices[slot], execution.mode, tensor) for slot, tensor in enumerate(tensors)]

    def _flush_traces(self) -> None:
        for function, entry in self._pending_traces:
            self._run.functions[function.key] = function
            self._run.entries.append(entry)
            self._run.ended = max(self._run.ended, self._last_trace_time)
        self._pending_traces = []

    def _flush_executions(self) -> None:
        pending, self._pending_executions = self._pending_executions, []
        for time, execution, entries in pending:
            self._run.started, self._run.ended = min(self._run.started or time, time), time
            if execution.op == "VarHandleOp":
                continue
            node = self._build_node(execution)
            node.outputs = tuple(entry.dtype if entry else None for entry in entries)
            node.device = next((entry.device for entry in entries if entry), "")
            self._run.nodes[node.name] = node
            for slot, (key, entry) in enumerate(zip(execution.output_ids, entries, strict=True)):
                tensor = f"{node.name}:{slot}"
                if entry:
                    entry.tensor = tensor
                    self._run.entries.append(entry)
                if node.op == CALL:
                    self._run.results[tensor] = None
                self._eager_tensors[key] = _EagerTensor(
                    self._run.number, tensor, entry and _copy_for_cache(entry)
                )
            while len(self._eager_tensors) > _MAX_CACHED_TENSORS:
                self._eager_tensors.popitem(last=False)

    def _assign_name(self, stack: bytes, base_name: str) -> str:
        """Return a node name that is the same in every run for the n-th op `base_name` at `stack`."""
        key = (stack, base_name, self._run.counts[stack, base_name])
        self._run.counts[stack, base_name] += 1
        if key not in self._names:
            self._names[key] = (
                f"{base_name}_{self._name_counts[base_name]}" if self._name_counts[base_name] else base_name
            )
            self._name_counts[base_name] += 1
            self._new_stacks[self._names[key]] = stack
        return self._names[key]

    def _build_node(self, execution: v2.Execution) -> ev.Node:
        op, stack, keys = execution.op, execution.stack, list(execution.input_ids)
        if match := _FUNCTION_OP.fullmatch(op):
            return self._build_call_node(execution, match[1])
        if is_data_source(op):
            return ev.Node(self._assign_name(stack, op), op, role="feed")
        weight = None
        if keys and takes_variable(op):
            weight = self._weights.setdefault(keys.pop(0), f"variable_{len(self._weights)}")
            self._run.nodes[weight] = ev.Node(
                weight, "VarHandleOp", outputs=(None,), role="weight", weight=weight
            )
        inputs = (*([f"{weight}:0"] if weight else []), *(self._resolve_input(key, stack) for key in keys))
        role: ev.Role = "op" if weight is None else "weight" if execution.output_ids else "update"
        return ev.Node(self._assign_name(stack, op or "op"), op, inputs=inputs, role=role, weight=weight)

    def _resolve_input(self, key: int, stack: bytes) -> str:
        """Return the name of the eager tensor with the id `key`, adding a feed at `stack` if it has none."""
        cached = self._eager_tensors.get(key)
        if key in self._weights:
            return f"{self._weights[key]}:0"
        if cached and cached.run == self._run.number:
            self._run.results.pop(cached.tensor, None)
            return cached.tensor
        return self._add_feed(
            ev.Node(self._assign_name(stack, "input"), "Placeholder", outputs=(None,)), cached
        )

    def _add_feed(self, node: ev.Node, cached: _EagerTensor | None) -> str:
        """Add `node` as a feed of `cached`, and return its tensor name."""
        self._run.nodes[node.name] = replace(node, role="feed", inputs=(cached.tensor,) if cached else ())
        if cached and cached.entry:
            self._run.entries.append(replace(cached.entry, tensor=f"{node.name}:0"))
        return f"{node.name}:0"

    def _build_call_node(self, execution: v2.Execution, name: str) -> ev.Node:
        function, keys = self._graphs.by_key.get(execution.graph_id), execution.input_ids
        name = self._assign_name(execution.stack, f"{name}/call")
        if function is None or not self._pending_traces:
            self.untraced_call_count += bool(
                function and self._run.number == 0 and len(function.nodes) > len(keys) + 2
            )
            inputs = tuple(self._resolve_input(key, execution.stack) for key in keys)
            return ev.Node(
                name,
                CALL,
                inputs=inputs,
                opaque=True,
                note="The dump contains no trace of the ops inside it.",
            )
        if len(parameters := function.parameters) == len(keys):
            for parameter, key in zip(parameters, keys, strict=True):
                if parameter.op == "Placeholder" and (cached := self._eager_tensors.get(key)):
                    self._run.results.pop(cached.tensor, None)
                    self._add_feed(replace(parameter, name=function.prefix + parameter.name), cached)
        self._run.functions[function.key] = function
        self._flush_traces()
        return ev.Node(name, CALL, inputs=function.results)

    def _end_run(self) -> Iterator[ev.Event]:
        """Yield the events of the current run, and start the next one."""
        run = self._run
        if not run.entries:
            # Ops without entries, such as those that create weights, join the next run.
            run.traced.clear()
            return
        self._run = _InferredRun(run.number + 1, 0.0)
        for function in list(run.functions.values()):
            while function.caller is not None and function.outer:
                function = run.functions.setdefault(function.outer.key, function.outer)
        for function in run.functions.values():
            if function.key not in self._emitted_graphs:
                self._emitted_graphs.add(function.key)
                yield from function.build_events()
        graphs = sorted(run.functions)
        if nodes := list(run.nodes.values()):
            graphs.append(hashlib.blake2b(msgspec.msgpack.encode(nodes), digest_size=8).hexdigest())
            if graphs[-1] not in self._emitted_graphs:
                self._emitted_graphs.add(graphs[-1])
                yield ev.GraphPart(graphs[-1], nodes)
        if self._new_stacks:
            yield self._sources.decode_stacks(self._new_stacks)
            self._new_stacks = {}
        for entry in run.entries:
            entry.run = run.number
        devices = tuple(sorted({entry.device for entry in run.entries}))
        yield ev.RunStarted(
            run.number, run.started, ev.RunKind(tuple(graphs), (), tuple(run.results), (), devices)
        )
        yield ev.EntryBatch(run.entries)
        yield ev.RunEnded(run.number, run.ended)
