"""An in-process server that passes the tensors of a session's debug ops to the recorder.

Debug ops block if their server is absent and fail if it dies. This server is always available.
"""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import grpc
import numpy as np
from msgspec.structs import replace

from tfdbg_broker.common import tensors
from tfdbg_broker.common.tensors import Array
from tfdbg_broker.errors import UserError
from tfdbg_broker.policy.plan import CapturePlan
from tfdbg_broker.probe.core import (
    MAX_BUFFERED_BYTES,
    CallStack,
    OutputSlot,
    Recorder,
    Subgraph,
    build_output_slots,
    get_keep_levels,
    select_taps,
)
from tfdbg_broker.probe.tensorflow import failures
from tfdbg_broker.probe.tensorflow.function.function_def import get_op_stack
from tfdbg_broker.probe.tensorflow.variable_kinds import classify_graph_variables
from tfdbg_broker.proto.events import GraphPart, Node, OpInput, RunKind
from tfdbg_broker.stock.events import GraphChunk, MalformedMessage, RunMetadata, TensorChunk
from tfdbg_broker.stock.gates import (
    DISABLED,
    READ_ONLY,
    READ_WRITE,
    GateState,
    RunSignature,
    build_run_signature,
    encode_gate_changes,
    get_gate_key,
)
from tfdbg_broker.stock.graph.merge import PartitionMerger, build_optimizer_notices
from tfdbg_broker.stock.reassembly import MemoryQuota, Reassembler
from tfdbg_broker.stock.template_parser import TemplateParser

_MAX_SOCKET_PATH_BYTES = 100  # `sun_path` holds 104 on macOS and 108 on Linux
_SHORT_TEMPORARY_DIRECTORIES = ("/tmp", "/var/tmp", "/dev/shm")


@dataclass(eq=False)
class SessionExecutor:
    """The graph that TensorFlow runs for one set of feeds and fetches, and sends only once."""

    subgraph: Subgraph
    kind: RunKind
    gates: dict[str, OutputSlot]  # by gate key

    def begin_run(self, recorder: Recorder) -> None:
        """Begin a run of this executor on `recorder`, unless a run is open."""
        with recorder.exclude_flushes():
            if not recorder.in_run:
                recorder.add_subgraph(self.subgraph)
                recorder.set_run_kind(self.kind)
        recorder.begin_run()


class LocalEventServer:
    """Serves TensorFlow's debug protocol on a Unix socket, for one run at a time."""

    def __init__(self, recorder: Recorder, graph: Any) -> None:
        self.executor: SessionExecutor | None = None  # of the latest run
        self._recorder = recorder
        self._graph = graph
        self._partitions = PartitionMerger()
        self._parser = TemplateParser()
        self._parts: list[GraphPart] = []
        self._executors: dict[RunSignature, SessionExecutor] = {}
        self._gate_states: dict[str, GateState] = {}  # of the gates that are not closed
        self._latest_values: dict[str, Array] = {}  # of the current run, the oldest first
        self._latest_bytes = 0
        self._gate_configuration: tuple[SessionExecutor, CapturePlan] | None = None

        socket_directory = _create_socket_directory()
        options = [("grpc.max_receive_message_length", -1)]
        server = grpc.server(ThreadPoolExecutor(2, "tfdbg-broker events"), options=options)
        methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            "SendEvents": grpc.stream_stream_rpc_method_handler(self._serve_events)
        }
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler("tensorflow.EventListener", methods)]
        )
        self.close = weakref.finalize(self, _stop_server, server, socket_directory)
        server.add_insecure_port("unix:" + quote(f"{socket_directory}/s"))
        server.start()
        self.url = "grpc://unix:" + quote(f"{socket_directory}/s", safe="")

    def reset_run_state(self) -> None:
        """Release the values that were cached for the current run."""
        self._latest_values, self._latest_bytes = {}, 0

    def add_failed_op(self, error: Any) -> None:
        """Pass the op that raised the OpError `error` to the recorder, if the message names one."""
        nodes = {node.name: node for node in self.executor.subgraph.nodes} if self.executor else {}
        for name in failures.parse_node_names(error.message):
            if node := nodes.get(name):
                inputs = [self._describe_input(tensor, nodes) for tensor in node.inputs]
                call_stack = self._find_call_stack(name)
                self._recorder.add_failed_op(error, name, node.op, list(filter(None, inputs)), call_stack)
                return

    def _describe_input(self, tensor: str, nodes: dict[str, Node]) -> OpInput | None:
        name, _, slot = tensor.rpartition(":")
        outputs = nodes[name].outputs[int(slot) :] if name in nodes else ()
        if outputs and outputs[0] and tensor in self._latest_values:
            return failures.describe_array(tensor, outputs[0], self._latest_values[tensor])
        if self._graph is None:
            return None
        try:
            return failures.describe_symbolic_tensor(tensor, self._graph.get_tensor_by_name(tensor))
        except (KeyError, ValueError):  # the runtime added or renamed it
            return None

    def _cache_value(self, tensor: str, array: Array) -> None:
        """Keep `array` as the value of `tensor`, in case an op that consumes it raises."""
        latest = self._latest_values
        if tensor in latest:
            self._latest_bytes -= latest.pop(tensor).nbytes
        while latest and self._latest_bytes > MAX_BUFFERED_BYTES:
            self._latest_bytes -= latest.pop(next(iter(latest))).nbytes
        latest[tensor] = array
        self._latest_bytes += array.nbytes

    def _serve_events(self, messages: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        """Handle one stream of `messages`.

        Each expected reply is sent even after an error, or the session would block indefinitely.
        """
        reassembler = Reassembler(MemoryQuota(), lambda size: np.empty(size, np.uint8).data)
        for message in map(self._parser.parse, messages):
            reply = b""
            with self._recorder.contain_errors():
                match message:
                    case GraphChunk():
                        if graph := reassembler.add_graph(message):
                            self._parts += self._partitions.add_partition(graph)
                    case RunMetadata():
                        reply = self._begin_run(message)
                    case TensorChunk():
                        self._observe_chunk(message, reassembler)
            if self._needs_reply(message):
                yield reply

    def _needs_reply(self, message: GraphChunk | RunMetadata | TensorChunk | MalformedMessage) -> bool:
        if isinstance(message, RunMetadata | MalformedMessage):
            return True
        is_blocking = isinstance(message, GraphChunk) or self._gate_states.get(message.key) == READ_WRITE
        return is_blocking and message.index == message.count - 1

    def _begin_run(self, metadata: RunMetadata) -> bytes:
        feeds, fetches, targets = metadata.input_names, metadata.output_names, metadata.target_nodes
        key = build_run_signature(feeds, fetches, targets)
        parts, self._parts = self._parts, []
        if parts:
            self._executors[key] = self._build_executor(parts, RunKind((), feeds, fetches, targets))
        self.executor = executor = self._executors[key]
        executor.begin_run(self._recorder)
        return self._update_gates(executor, self._recorder.plan)

    def _build_executor(self, parts: list[GraphPart], kind: RunKind) -> SessionExecutor:
        nodes = {node.name: node for part in parts for node in part.nodes}
        if self._graph is not None:
            kinds = classify_graph_variables(self._graph, self._find_call_stack)
            for name, node in nodes.items():
                if node.role in ("weight", "update") and node.weight in kinds:
                    nodes[name] = replace(node, variable_kind=kinds[node.weight])
        output_slots = {
            output_slot.tensor: output_slot
            for node in nodes.values()
            for output_slot in build_output_slots(node)
            if output_slot
        }
        gates = {
            get_gate_key(gate): output_slots[gate.tensor]
            for part in parts
            for gate in part.gates
            if gate.tensor in output_slots
        }
        for notice in (notice for part in parts for notice in build_optimizer_notices(part)):
            self._recorder.add_notice(notice.code, notice.text)
        call_stacks = {name: call_stack for name in nodes if (call_stack := self._find_call_stack(name))}
        return SessionExecutor(Subgraph(list(nodes.values()), call_stacks), kind, gates)

    def _find_call_stack(self, name: str) -> CallStack | None:
        """Return the stack that created the node `name`, or else its nearest enclosing op.

        The nodes of an inlined function or loop are nested under the name of the op that the user created.
        """
        while name and self._graph is not None:
            try:
                return get_op_stack(self._graph.get_operation_by_name(name))
            except (KeyError, ValueError):
                name = name.rpartition("/")[0]
        return None

    def _update_gates(self, executor: SessionExecutor, plan: CapturePlan) -> bytes:
        if self._gate_configuration == (executor, plan):
            return b""
        taps = select_taps(plan, executor.gates.values())
        changes: dict[str, GateState] = {}
        for key, output_slot in executor.gates.items():
            state: GateState = READ_ONLY if output_slot.tensor in taps else DISABLED
            # If the run can pause, every tensor blocks, since a step command can stop at any of them.
            state = READ_WRITE if plan.may_stop else state
            if state != self._gate_states.get(key, DISABLED):
                changes[key] = state
        self._gate_states.update(changes)
        self._gate_configuration = executor, plan
        return encode_gate_changes(changes.items())

    def _observe_chunk(self, chunk: TensorChunk, reassembler: Reassembler) -> None:
        recorder = self._recorder
        try:
            payload = reassembler.add_tensor(chunk)
        except UserError as error:
            recorder.add_notice("skipped", f"{chunk.key} was skipped: {error}")
            return
        if (
            payload is None
            or payload.data is None
            or not self.executor
            or chunk.key not in self.executor.gates
        ):
            return
        output_slot = self.executor.gates[chunk.key]
        array = tensors.decode(payload.dtype, payload.shape, payload.data)
        self._cache_value(output_slot.tensor, array)
        if self._gate_states.get(chunk.key) == READ_WRITE:
            recorder.observe(output_slot, array)
        else:
            recorder.observe_many([output_slot], [array], get_keep_levels(recorder.plan, [output_slot]))


def _create_socket_directory() -> str:
    """Create a directory that only its owner can enter, and whose path fits a Unix socket address."""
    candidates = [tempfile.gettempdir(), os.environ.get("XDG_RUNTIME_DIR", ""), *_SHORT_TEMPORARY_DIRECTORIES]
    for parent in filter(None, candidates):
        try:
            directory = tempfile.mkdtemp(prefix="tfdbg-", dir=parent)
        except OSError:
            continue
        # With some characters that a URL must escape, TensorFlow 2.19 never connects and the run hangs.
        path = os.fsencode(f"{directory}/s")
        if len(path) <= _MAX_SOCKET_PATH_BYTES and quote(path).encode() == path:
            return directory
        os.rmdir(directory)
    raise UserError(
        "DebugSession found no writable directory whose path is short enough for a Unix socket: "
        "set TMPDIR to a path of at most 80 letters, digits and slashes"
    )


def _stop_server(server: grpc.Server, socket_directory: str) -> None:
    server.stop(None)
    shutil.rmtree(socket_directory, ignore_errors=True)
