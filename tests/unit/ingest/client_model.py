"""A model of TensorFlow's stock client, connected to the real run control with no I/O in between.

Each op reads its gate, writes its tensor, reads its gate again, and may then wait for a reply. One lock
covers writing and waiting, and a reply frees whichever op holds it. The test chooses each next action.
"""

import time
from collections import deque

import numpy as np

from tfdbg_broker.common.shared_memory import SharedMemoryArena
from tfdbg_broker.ingest.clients.registry import ClientRegistry
from tfdbg_broker.ingest.stock_protocol.client_state import StockClientState
from tfdbg_broker.ingest.stock_protocol.stream import StockStream
from tfdbg_broker.proto.events import Gate, GraphPart, Node, RecordingOpened
from tfdbg_broker.proto.tfdbg_pb2 import EventReply
from tfdbg_broker.stock.events import RunMetadata, TensorChunk
from tfdbg_broker.stock.gates import DISABLED, READ_WRITE
from tfdbg_broker.stock.reassembly import MemoryQuota, Reassembler


class ManualAckSink:
    """An event sink that acknowledges only when `acknowledge_next` is called."""

    stalled = False

    def __init__(self):
        self.entries, self.stored_count, self.unacked = [], 0, deque()

    def add_event(self, recording, event):
        pass

    def flush_segment(self, recording):
        pass

    def add_entry(self, recording, entry, row):
        assert row == len(self.entries)
        self.entries.append(entry)

    def call_when_stored(self, recording, callback):
        self.unacked.append((len(self.entries), callback))

    def acknowledge_next(self):
        self.stored_count, callback = self.unacked.popleft()
        callback()


def get_expected_value(run, op):
    return float(run * 10 + op)


class SimulatedStockClient:
    """A client whose op i consumes the ops `inputs[i]`, and produces the tensor `n{i}:0`."""

    def __init__(self, inputs, thread_count, gated, run_count):
        self.inputs, self.thread_count, self.gated, self.run_count = inputs, thread_count, gated, run_count
        self.sink = ManualAckSink()
        self.registry = ClientRegistry(self.sink, lambda urgent: None)
        self.client = self.registry.create_session(RecordingOpened("model", "stock", 0))
        self.registry.register_connection(self.client)
        self.client_state = StockClientState(self.client)
        ops = range(len(inputs))
        nodes = [Node(f"n{op}", "Op") for op in ops]
        self.client_state.add_graph(
            [GraphPart("g", nodes, [Gate(f"n{op}", 0, "DebugIdentity", gated, f"n{op}:0") for op in ops])]
        )
        self.gates, self.run, self.stage = {}, -1, "between"
        self.phases, self.lock_holder = {}, None
        self.to_broker, self.replies = deque(), deque()
        self.stream = None

    @property
    def is_finished(self):
        return self.stage == "between" and self.run == self.run_count - 1

    def get_enabled_actions(self):
        """Return the actions that can happen next, other than the user's commands."""
        actions = []
        if self.to_broker:
            actions.append(lambda: self.to_broker.popleft()())
        if self.sink.unacked:
            actions.append(self.sink.acknowledge_next)
        if self.stage == "closing" and self.stream and not self.to_broker and self.stream.is_done:
            actions.append(self._end_run)
        if self.stage == "between" and not self.is_finished:
            actions.append(self._begin_run)
        elif self.stage == "announcing" and self.replies:
            actions.append(self._start_ops)
        elif self.stage == "running":
            actions += self._get_op_actions()
        return actions

    def _get_op_actions(self):
        if all(phase == "done" for phase in self.phases.values()):
            return [self._send_half_close]
        busy_count = sum(phase not in ("new", "done") for phase in self.phases.values())
        is_enabled = {
            "new": lambda op: (
                busy_count < self.thread_count and all(self.phases[i] == "done" for i in self.inputs[op])
            ),
            "writing": lambda op: self.lock_holder is None,
            "written": lambda op: True,
            "locking": lambda op: self.lock_holder is None,
            "waiting": lambda op: bool(self.replies),
            "done": lambda op: False,
        }
        return [
            lambda op=op: self._advance_op(op) for op, phase in self.phases.items() if is_enabled[phase](op)
        ]

    def _advance_op(self, op):
        key = f"n{op}:0:DebugIdentity"
        match self.phases[op]:
            case "new":
                self.phases[op] = "writing" if key in self.gates or not self.gated else "done"
            case "writing":
                content = np.float32([get_expected_value(self.run, op)]).view(np.uint8).data
                chunk = TensorChunk(key, "cpu", time.time() * 1e6, 0, 1, 1, (), content, ())
                self.to_broker.append(lambda: self.stream.handle_tensor(chunk))
                self.phases[op] = "written"
            case "written":
                self.phases[op] = "locking" if self.gates.get(key) == READ_WRITE else "done"
            case "locking":
                self.lock_holder, self.phases[op] = op, "waiting"
            case "waiting":
                self._apply_reply(self.replies.popleft())
                self.lock_holder, self.phases[op] = None, "done"

    def _begin_run(self):
        self.run, self.stage = self.run + 1, "announcing"
        self.phases = dict.fromkeys(range(len(self.inputs)), "new")

        def open_stream():
            reassembler = Reassembler(MemoryQuota(), SharedMemoryArena(None).allocate)
            self.stream = StockStream(self.client_state, reassembler, self.replies.append, same_clock=True)
            self.stream.handle_run_start(RunMetadata(self.run + 1, self.run), [] if self.run else ["g"])

        self.to_broker.append(open_stream)

    def _start_ops(self):
        self._apply_reply(self.replies.popleft())
        self.stage = "running"

    def _send_half_close(self):
        self.stage = "closing"
        self.to_broker.append(lambda: self.stream.handle_half_close())

    def _end_run(self):
        assert not self.replies, "a surplus reply could have skipped a breakpoint"
        self._apply_reply(self.stream.build_final_reply())
        assert not self.gates, "a gate that stays open would hang the client against another broker"
        self.stream.close(complete=True)
        self.stream, self.stage = None, "between"

    def _apply_reply(self, reply):
        for change in EventReply.FromString(reply).changes:
            key = f"{change.node_name}:{change.output_slot}:{change.debug_op}"
            if change.state == DISABLED:
                del self.gates[key]  # the real client logs an error for a gate that is not open
            else:
                self.gates[key] = change.state
