"""A probe, ingest and history, connected by queues whose delivery order and faults a test chooses.

The probe's `BrokerConnection`, ingest's `ProbeStream` and `HistoryClient`, history's `SegmentReceiver` and
the store are the real ones. gRPC, ZeroMQ, threads, timers and the training program are simulated.
"""

import asyncio
from collections import deque

import msgspec
import numpy as np

from tfdbg_broker.bus.channel import HEARTBEAT_SECONDS, IncomingMessage, encode
from tfdbg_broker.common.settings import Settings
from tfdbg_broker.common.shared_memory import SharedMemoryArena
from tfdbg_broker.history.check_runner import CheckRunner
from tfdbg_broker.history.receiver import SegmentReceiver
from tfdbg_broker.ingest.clients.registry import ClientRegistry
from tfdbg_broker.ingest.history_client import HistoryClient
from tfdbg_broker.ingest.peer_process import Peer
from tfdbg_broker.ingest.probe_protocol.stream import ProbeStream
from tfdbg_broker.ingest.session_resolver import SessionResolver
from tfdbg_broker.probe.core.transport.connection import BrokerConnection
from tfdbg_broker.probe.core.transport.endpoint import Endpoint
from tfdbg_broker.proto import bus, events
from tfdbg_broker.proto import probe as wire
from tfdbg_broker.proto.control import ResumeCommand
from tfdbg_broker.store import open_store

RUN_COUNT = 10
OPENED = events.RecordingOpened("model", "torch", 0.0, identity="probe")
_LARGE_ELEMENT_COUNT = 16_384  # 64 KiB, which ingest sends as a separate frame


class SimulatedChannel:
    """Ingest's end of the data path. It appends to `queue` until its process is killed."""

    def __init__(self, queue, peer):
        self.queue, self.peer, self.is_alive = queue, peer, True

    def set_handler(self, handler):
        self.handler = handler

    def send(self, message):
        return self.send_frames([encode(message)])

    def send_frames(self, frames):
        if self.is_alive:
            self.queue.append((self.peer, [bytes(frame) for frame in frames]))
        return True


class SimulatedCall:
    """One gRPC stream, which is also the probe's send queue. Each side detects a failure separately."""

    def __init__(self):
        self.to_ingest, self.to_probe = deque(), deque()
        self.stream = None

    def put(self, batch, idle=False):
        self.to_ingest.append(b"".join(batch.segments))

    def flush(self):
        pass


class DeliveryModel:
    """The system under `policy`, with its store at `path`. `rng` makes every choice.

    Run r sends two batches, whose entries are filled with 2r and 2r + 1.
    """

    def __init__(self, path, policy, rng):
        self.path, self.policy, self.rng = path, policy, rng
        self.now = 0.0
        self.to_history, self.from_history, self.workers = deque(), deque(), deque()
        self.connection = BrokerConnection(Endpoint("localhost", 0), OPENED)  # never opened
        self.call, self.dead_calls = None, []
        self.channel = self.receiver = None
        self.ingest_count = 0
        self.next_value = 0
        self.accepted_values, self.missed_values = [], []  # batch n has the value accepted_values[n - 1]
        self.closing_batch, self.acked_batch = None, 0
        self.paused_batches = {}  # by stop id
        self.stops = []  # each with the value of its batch
        self.released_values = []  # of the pause requests that the broker released

    @property
    def is_finished(self):
        """Whether the probe knows that its closing batch is stored."""
        return self.closing_batch is not None and self.acked_batch >= self.closing_batch

    def get_enabled_actions(self):
        """Return the actions that can happen next without a fault."""
        call, is_blocked = self.call, self.connection.is_awaiting_release
        can_send = self.next_value < 2 * RUN_COUNT or (self.connection.connected and not self.closing_batch)
        conditions = {
            self.send_batch: can_send and not is_blocked and self.has_connected,
            self.connect_probe: call is None and not self.is_finished,
            self.deliver_to_ingest: call and call.to_ingest,
            self.deliver_to_probe: call and call.to_probe,
            self.close_dead_stream: self.dead_calls,
            self.deliver_to_history: self.to_history,
            self.deliver_from_history: self.from_history,
            self.run_worker: self.workers,
            self.resume_stop: any(client.stop for client in self.registry.live),
        }
        return [action for action, is_enabled in conditions.items() if is_enabled]

    @property
    def has_connected(self):
        """Whether the probe has completed a handshake. A real program waits for its first."""
        return bool(self.connection.plan.config.recording)

    # The probe.

    def send_batch(self):
        connection, value = self.connection, self.next_value
        if value == 2 * RUN_COUNT:
            assert connection.send(connection.epoch, [events.RecordingClosed("finished", 1.0)])
            self.closing_batch = len(self.accepted_values) + 1
            return
        run, is_second = divmod(value, 2)
        data = np.full(self.rng.choice([1, 1, 1, _LARGE_ELEMENT_COUNT]), value, np.float32)
        health = events.Health(0, 0, 0, 0, data.size, 0, value, value, value, 0.0)
        entry = events.Entry(
            f"t{is_second}:0", "cpu", run, "float32", data.shape, data.data.cast("B"), health
        )
        if is_second:
            batch = [events.EntryBatch([entry]), events.RunEnded(run, 1.0)]
            pause_request = wire.PauseRequest("end", run) if connection.plan.run_checks else None
        else:
            batch = [events.RunStarted(run, 1.0, events.RunKind()), events.EntryBatch([entry])]
            must_pause = connection.plan.get_stop_cause(entry.tensor, "Op", health)
            pause_request = wire.PauseRequest("tensor", run, "Op") if must_pause else None
        is_run_dropped = is_second and value - 1 in self.missed_values
        is_accepted = not is_run_dropped and connection.send(connection.epoch, batch, pause_request)
        (self.accepted_values if is_accepted else self.missed_values).append(value)
        self.next_value += 1

    def connect_probe(self):
        call = self.call = SimulatedCall()

        def send_to_probe(message):
            if isinstance(message, wire.Paused):
                self.paused_batches[message.stop.id] = message.batch
            call.to_probe.append(encode(message))

        probe = self.resolver.probes.resolve_probe(Peer("localhost", 0, None), OPENED)
        call.stream = ProbeStream(probe, self.history, send_to_probe, lambda: None)

    def deliver_to_ingest(self):
        batches = [
            self.call.to_ingest.popleft() for _ in range(self.rng.randint(1, len(self.call.to_ingest)))
        ]
        self.call.stream.receive_batches([msgspec.msgpack.decode(data, type=wire.Batch) for data in batches])

    def deliver_to_probe(self):
        message = msgspec.msgpack.decode(self.call.to_probe.popleft(), type=wire.ToProbe)
        was_blocked = self.connection.is_awaiting_release
        self.connection.handle_message(message, self.call)
        if was_blocked and not self.connection.is_awaiting_release:
            self.released_values.append(self.accepted_values[-1])
        if isinstance(message, wire.BatchAck):
            self.acked_batch = message.batch
        elif isinstance(message, wire.HandshakeReply):
            self.acked_batch = message.stored_batch

    # Ingest.

    async def restart_ingest(self):
        """Kill ingest, if it is running, and start another."""
        if self.channel:
            self.channel.is_alive = False
            self.cut_connection()
        self.dead_calls, self.ingest_count = [], self.ingest_count + 1
        self.channel = SimulatedChannel(self.to_history, b"ingest-%d" % self.ingest_count)
        self.history = HistoryClient(self.channel, SharedMemoryArena(None))
        self.registry = ClientRegistry(self.history, lambda urgent: None)
        self.registry.set_policy(self.policy)
        self.resolver = SessionResolver(self.registry)
        resumable = asyncio.create_task(self.history.request_resumable([]))
        await asyncio.sleep(0)  # lets the task send its request
        while self.to_history:
            self.deliver_to_history()
        while self.from_history:
            self.deliver_from_history()
        self.resolver.restore_sessions(await resumable, ())

    def close_dead_stream(self):
        self.dead_calls.pop().stream.close()

    def deliver_from_history(self):
        peer, data = self.from_history.popleft()
        if peer == self.channel.peer:
            self.channel.handler(
                IncomingMessage(msgspec.msgpack.decode(data, type=bus.FromHistory), None, [])
            )

    def resume_stop(self):
        """Check that the current stop's value can be read, and resume."""
        [stop] = [client.stop for client in self.registry.live if client.stop]
        value = self.accepted_values[self.paused_batches[stop.id] - 1]
        if stop.row is not None:
            assert open_store(self.path).recording(stop.recording).value(stop.row)[0] == value
        self.stops.append((stop, value))
        assert self.registry.execute_command(ResumeCommand(stop.id)).refusal is None

    def fire_timers(self):
        """Advance the clock by one heartbeat, and run the periodic work of both services."""
        self.now += HEARTBEAT_SECONDS
        self.history.flush_all_segments()
        self.history.send_heartbeat([client.recording for client in self.registry.live])
        self.receiver.run_due_tasks()

    # History.

    def restart_history(self, *, is_killed=True):
        """End history, if it is running, and start another. All messages in transit are lost."""
        if self.receiver:
            self.stop_history(is_killed=is_killed)
        for queue in (self.to_history, self.from_history, self.workers):
            queue.clear()
        self.check_runner = CheckRunner(str(self.path), self.workers.append)
        self.receiver = SegmentReceiver(
            Settings(store=str(self.path)),
            self.check_runner,
            lambda message, peer: self.from_history.append((peer, encode(message))),
            lambda commit: None,
            lambda: self.now,
        )

    def stop_history(self, *, is_killed):
        self.check_runner.close()
        if is_killed:
            self.receiver.writer_pool.discard_uncommitted()
        else:
            self.receiver.close()

    def deliver_to_history(self):
        peer, (header, *frames) = self.to_history.popleft()
        message = msgspec.msgpack.decode(header, type=bus.ToHistory)
        self.receiver.receive(IncomingMessage(message, peer, list(map(memoryview, frames))))
        self.receiver.run_due_tasks()

    def run_worker(self):
        self.workers.popleft()()
        self.receiver.run_due_tasks()

    # Faults, besides the restarts.

    def lose_message(self):
        if queue := self.rng.choice([self.to_history, self.from_history]):
            del queue[self.rng.randrange(len(queue))]

    def cut_connection(self):
        if self.call:
            self.dead_calls.append(self.call)
            self.call = None
            self.connection.handle_disconnect("the connection was cut", False)

    def abandon_pause(self):
        self.connection.cancel_pause()

    def expire_idle_sessions(self):
        for client in self.registry.live:
            if not client.streams:
                client.close("gone")

    def toggle_store_stall(self):
        self.registry.set_store_stalled(not self.registry.is_store_stalled)
