"""One stream of a stock client, from its first run or graph on. It does no I/O.

Replies carry no identifier: one too few hangs the client, and one too many skips a breakpoint. So the stream
counts the pending replies, and sends none of them while the client must stay paused.
"""

import time
from collections.abc import Callable

from tfdbg_broker import health
from tfdbg_broker.common import tensors
from tfdbg_broker.errors import UserError
from tfdbg_broker.ingest.clients.stop_controller import CONCURRENT_OPS_CAVEAT, LOOP_FRAME_CAVEAT, BlockedOp
from tfdbg_broker.ingest.stock_protocol.client_state import StockClientState, StockExecutor
from tfdbg_broker.ingest.stock_protocol.gates import DebugOp, GateSettings, GateTable
from tfdbg_broker.proto.events import Entry, Notice
from tfdbg_broker.stock.events import GraphChunk, MalformedMessage, RunMetadata, TensorChunk
from tfdbg_broker.stock.gates import READ_WRITE, encode_gate_reset, parse_gate_key
from tfdbg_broker.stock.reassembly import Reassembler
from tfdbg_broker.stock.tensors import Payload, build_entry

_LOOP_FRAME_OPS = frozenset({"Enter", "RefEnter", "NextIteration", "RefNextIteration"})
_DISCARDED_RUN = -1  # the number of a run that is not in the recording
_UNREAD_REPLY_SECONDS = 0.1  # how long an op may be descheduled between writing and reading its reply

OVERLAPPING_RUNS = Notice(
    "overlapping-runs",
    "Several threads ran the session at once. Their tensors do not identify their run, so those "
    "runs are inferred, and TensorFlow's client can crash this way. Debug one thread: thread_name_filter.",
)
NO_GRAPH = Notice(
    "no-graph",
    "This program sent its graph to an earlier broker with another store, and TensorFlow never sends it "
    "twice. Restart the program to see and watch its nodes.",
)
URL_PATH = Notice(
    "url-path",
    "The debugger address has a path after its port, and with one TensorFlow never sends gated tensors or "
    "pauses on them. Use host:port alone.",
)


class StockStream:
    """The protocol state of one `SendEvents` call of the client with `client_state`.

    It sends replies through `send`. `same_clock` is whether the client's timestamps are comparable with
    ingest's.
    """

    can_stop_after_run = True  # the client's `run()` does not return until the stream ends

    def __init__(
        self,
        client_state: StockClientState,
        reassembler: Reassembler,
        send: Callable[[bytes], None],
        *,
        same_clock: bool,
    ) -> None:
        self.client_state = client_state
        self.client = client_state.client
        self.is_task = False
        self.on_done: Callable[[], None] = lambda: None
        self._reassembler = reassembler
        self._send = send
        self._same_clock = same_clock
        self._gates = client_state.gates
        self._table = client_state.get_table(())
        self._runs: list[tuple[int, RunMetadata, StockExecutor]] = []
        self._pending_reply_count = 0
        self._applied_settings: GateSettings | None = None
        self._keys_to_reset: set[str] = set()  # keys to close in the next reply
        self._unexpected_keys: set[str] = set()  # keys received although this stream did not open them
        self._running = False  # ops may be looking up their gates
        self._are_gates_known = True  # every open gate was opened by this broker
        self._overlapped = False
        self._counted_as_missed = False
        self._is_releasing = False
        self._last_reply_time = 0.0
        self._ended = False
        self.client.streams.append(self)

    def handle_run_start(self, metadata: RunMetadata, new_graphs: list[str]) -> None:
        """Start the run that `metadata` describes. `new_graphs` are the ids of the graphs sent with it."""
        client_state = self.client_state
        executor = client_state.begin_run(metadata, new_graphs)
        if metadata.executor_step_index > 0:
            self.client.stop_controller.cancel_start_pause()
        client_state.is_run_discarded = self._counted_as_missed = self.client.is_suspended
        if client_state.is_run_discarded:
            run = _DISCARDED_RUN
            self.client.count_missed_run()
        else:
            run = self.client.start_run(client_state.build_run_kind(metadata, executor))
        if self._running or self._runs or self._gates.states:
            self._running = self._overlapped = True
            self.client.add_notice(OVERLAPPING_RUNS)
        self._runs.append((run, metadata, executor))
        self._add_graphs(executor.graphs)
        if metadata.grpc_path:
            self.client.add_notice(URL_PATH)
        if client_state.is_run_discarded:
            client_state.unpaused_run = None
            self._are_gates_known &= client_state.awaits_graphs or bool(executor.graphs)
        elif client_state.awaits_graphs:
            client_state.unpaused_run = run
        else:
            if not executor.graphs:
                self._are_gates_known = False
                self.client.add_notice(NO_GRAPH)
            self.client.block_op(BlockedOp(self, "start", run))
        self.add_pending_reply()

    def handle_graph(self, graph: str) -> None:
        """Add a cluster's `graph`, which arrives after its run has started, on the stream of its task."""
        client_state = self.client_state
        if not self._runs and not self.is_task:
            self.is_task, self._gates = True, GateTable({})
        if client_state.executor:
            client_state.executor.graphs = tuple(sorted({*client_state.executor.graphs, graph}))
        self._add_graphs((graph,))
        if client_state.unpaused_run is not None:
            run, client_state.unpaused_run = client_state.unpaused_run, None
            self.client.block_op(BlockedOp(self, "start", run))
        self.add_pending_reply()

    def move_to(self, client_state: StockClientState) -> None:
        """Move this task's stream to `client_state`, since a task outlives the program that used it."""
        self.client.streams.remove(self)
        self.client_state, self.client = client_state, client_state.client
        self._table = client_state.get_table(())
        self.client.streams.append(self)

    @property
    def may_defer(self) -> bool:
        """Whether no tensor waits for a reply, so that tensors can be parsed later."""
        return self._running and self._are_gates_known and not self._gates.awaits_replies

    @property
    def may_end_deferred(self) -> bool:
        """Whether the run can end before its deferred tensors are parsed.

        That requires that nothing at its end depends on them, and that they do not depend on its gates.
        """
        stop_controller = self.client.stop_controller
        return not (
            stop_controller.plan.run_checks or stop_controller.detached or self._reassembler.is_waiting
        )

    def handle_tensor(self, chunk: TensorChunk) -> None:
        """Add `chunk`, and record its tensor and reply to it once that is complete."""
        if not self._running:
            self._begin_running()
        awaits_reply = self._awaits_reply(chunk.key)
        try:
            payload = self._reassembler.add_tensor(chunk)
            if payload is not None:
                self._record_tensor(chunk, payload, awaits_reply)
        except UserError as error:
            self.client.record_skip(f"{chunk.key[:120]}: {error}")
        if awaits_reply and not 0 <= chunk.index < chunk.count - 1:
            self.add_pending_reply()

    def handle_malformed(self, message: MalformedMessage) -> None:
        """Record that `message` was skipped, and reply if the client may be waiting."""
        self.client.record_skip(message.problem)
        if message.kind is TensorChunk:
            needs_reply = bool(message.key) and self._awaits_reply(message.key)
        else:
            # If uncertain, reply: a surplus reply skips at most one stop.
            needs_reply = message.kind is GraphChunk or self._gates.awaits_replies or not self._runs
        if needs_reply:
            self.add_pending_reply()

    def add_pending_reply(self) -> None:
        """Count one more reply that the client waits for, and send it unless the client is at a stop."""
        self._pending_reply_count += 1
        self.send_pending()

    def handle_half_close(self) -> None:
        """Handle the end of the run. The client's `run()` returns once the stream is done."""
        self._ended = True
        self._drop_partial_messages()
        if self._runs and self._runs[0][0] != _DISCARDED_RUN:
            self.client.request_run_check(self, self._runs[0][0])
        self.send_pending()

    @property
    def is_done(self) -> bool:
        """Whether the run has ended and the client may continue."""
        return self._ended and not self.client.must_block_stream(self)

    def build_final_reply(self) -> bytes:
        """Return the reply that closes all gates, unless another thread's run still depends on them."""
        if self._overlapped and not self.client.stop_controller.detached:
            return b""
        return self._gates.close() + (
            encode_gate_reset(self._unexpected_keys) if self._unexpected_keys else b""
        )

    def close(self, *, complete: bool) -> None:
        """End the stream's runs, and remove it. `complete` is whether the client ended it normally."""
        self._drop_partial_messages()
        for run, metadata, executor in self._runs:
            kind = self.client_state.build_run_kind(metadata, executor)
            self.client.end_run(run, complete=complete and not self._is_releasing, kind=kind)
        if not complete and not self.is_task:
            self.client_state.gates = GateTable({})
            self.client_state.may_have_stale_gates = True
            self.client_state.reset_graphs.clear()
        self.client.remove_stream(self)

    def release_client(self) -> None:
        """Close the gates with the next reply, so that a run with nothing more to send can finish."""
        self._is_releasing = self._gates.awaits_replies or self._pending_reply_count > 0

    @property
    def has_pending_change(self) -> bool:
        """Whether the plan requires a gate state that cannot take effect yet."""
        if self._ended:
            return False
        required = self._get_required_settings()
        if self._pending_reply_count and self.client.stop_controller.stop:
            if not self._running:
                return False
            # The reply that ends the stop opens closed gates, but cannot make an ungated tensor wait.
            closed_keys = (key for key in required.states if key not in self._gates.states)
            return any(not self._table.debug_ops[key].gated for key in closed_keys)
        return self._gates.is_missing_gates(required)

    def send_pending(self) -> None:
        """Send the pending replies unless the client is at a stop, and call `on_done` if `is_done`."""
        if self._pending_reply_count and self.client.stop_controller.stop is None:
            self._send(self._build_gate_reply())
            for _ in range(self._pending_reply_count - 1):
                self._send(b"")
            self._pending_reply_count = 0
            if self._running:
                self._last_reply_time = time.time()
        if self._ended and self.is_done:
            self.on_done()

    def _get_required_settings(self) -> GateSettings:
        return self._table.get_gate_settings(
            self.client.stop_controller.plan, lock_step=self._gates.awaits_replies, is_task=self.is_task
        )

    def _build_gate_reply(self) -> bytes:
        """Apply the gate changes that are due, and return the reply that carries them."""
        reply = b""
        if self._keys_to_reset:
            reply = encode_gate_reset(self._keys_to_reset - self._gates.states.keys())
            self._keys_to_reset = set()
        if self._is_releasing:
            # Which tensors still wait is unknown from now on, so each gets a reply.
            self._are_gates_known = False
            return reply + self._gates.close()
        required = self._get_required_settings()
        if required is not self._applied_settings:
            self._applied_settings = required
            reply += self._gates.open(required, self._table, running=self._running and not self.is_task)
        return reply

    def _add_graphs(self, graphs: tuple[str, ...]) -> None:
        client_state, previous_graphs = self.client_state, self._table.graphs
        self._table = client_state.get_table(
            tuple(sorted({*previous_graphs, *graphs})) if previous_graphs else graphs
        )
        if (
            client_state.may_have_stale_gates
            and not self._running
            and not client_state.reset_graphs.issuperset(graphs)
        ):
            self._keys_to_reset.update(self._table.debug_ops)
            client_state.reset_graphs.update(graphs)

    def _begin_running(self) -> None:
        self._running = True
        if not self._runs and not self.is_task:
            # Another thread's run closed the stream that this one began on, or a raw debug op is sending.
            self._overlapped = bool(self._gates.states)
            self._are_gates_known = not self.client_state.may_have_stale_gates
            self._table = self.client_state.get_table(self.client_state.get_graph_ids())

    def _awaits_reply(self, key: str) -> bool:
        """Return whether the op with `key` waits for a reply. If its gate state is unknown, assume so."""
        state = self._gates.states.get(key)
        if state is None and not self._are_gates_known:
            self._unexpected_keys.add(key)
            return True
        return state == READ_WRITE

    def _record_tensor(self, chunk: TensorChunk, payload: Payload, awaits_reply: bool) -> None:
        client = self.client
        debug_op = self._table.debug_ops.get(chunk.key) or _build_unknown_debug_op(chunk.key)
        if debug_op.tensor is None or client.outcome is not None:
            return
        if client.is_suspended or self.client_state.is_run_discarded:
            if not (self._counted_as_missed or self.client_state.is_run_discarded):
                self._counted_as_missed = True
                client.count_missed_run()
            return
        stop_controller = client.stop_controller
        action = stop_controller.plan.get_action(debug_op.tensor, debug_op.op, not debug_op.gated)
        # A tensor that waits behind a stop is evaluated later, against a resume target that is not known yet.
        is_queued = awaits_reply and stop_controller.stop is not None
        crossed_reply = awaits_reply and self._same_clock and chunk.time < self._last_reply_time * 1e6
        if is_queued or crossed_reply:
            self.client_state.sends_in_parallel = True
        keep = action.keep
        if keep == "nothing" and not is_queued:
            if not (stop_controller.detached and self._gates.states.get(chunk.key) not in (None, READ_WRITE)):
                return
            keep = "values"  # a streamed run is kept to its end
        entry = self._build_entry(debug_op.tensor, debug_op.debug_op, chunk, payload)
        if (
            entry.health is None
            and entry.data is not None
            and (keep == "health" or action.conditions or is_queued)
        ):
            entry.health = health.compute_health(tensors.decode(entry.dtype, entry.shape, entry.data))
        ungated = not debug_op.gated
        may_stop = is_queued or (
            awaits_reply
            and stop_controller.plan.get_stop_cause(debug_op.tensor, debug_op.op, entry.health, ungated)
            is not None
        )
        is_origin = stop_controller.plan.run_checks and self.client_state.origin_values.should_keep_value(
            entry, self._table.node_inputs.get(tensors.get_node_name(debug_op.tensor), ())
        )
        if keep == "health" and not (may_stop or is_origin):
            entry.data = None
        row = client.add_entry(entry)
        if may_stop and debug_op.controls_pause:
            caveat = LOOP_FRAME_CAVEAT if debug_op.op in _LOOP_FRAME_OPS else None
            just_replied = time.time() - self._last_reply_time < _UNREAD_REPLY_SECONDS
            if caveat is None and (crossed_reply or (just_replied and self.client_state.sends_in_parallel)):
                caveat = CONCURRENT_OPS_CAVEAT  # it may have consumed another op's reply
            fields = debug_op.tensor, debug_op.op, chunk.device, row, entry.health, ungated, caveat
            client.block_op(BlockedOp(self, "tensor", entry.run, *fields))

    def _build_entry(self, tensor: str, debug_op: str, chunk: TensorChunk, payload: Payload) -> Entry:
        if not self.client.run_count:
            self.client.start_run(self.client_state.build_run_kind(RunMetadata(), StockExecutor((), None)))
        run = self._runs[-1][0] if self._runs else _DISCARDED_RUN
        run = self.client.run_count - 1 if run == _DISCARDED_RUN else run
        entry = build_entry(tensor, chunk.device, run, debug_op, payload)
        entry.inferred = self._overlapped or not self._runs
        return entry

    def _drop_partial_messages(self) -> None:
        if partial_count := self._reassembler.close():
            self.client.record_skip("the stream ended in the middle of a tensor or graph", partial_count)


def _build_unknown_debug_op(key: str) -> DebugOp:
    """Describe the op with `key`, whose graph was never received. It sent without an open gate."""
    fields = parse_gate_key(key)
    if fields is None:
        raise UserError("the key does not have the form node:slot:DebugOp")
    node, slot, debug_op = fields
    return DebugOp(f"{node}:{slot}", "", debug_op, gated=False, controls_pause=True)
