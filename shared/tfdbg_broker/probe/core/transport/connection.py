"""The connection to the broker. It keeps batches until they are stored, and reconnects."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import grpc
import msgspec

from tfdbg_broker.common import limits
from tfdbg_broker.policy.plan import CapturePlan
from tfdbg_broker.probe.core.console import print_message
from tfdbg_broker.probe.core.transport.batch_encoding import EncodedBatch, encode_batch
from tfdbg_broker.probe.core.transport.endpoint import Endpoint
from tfdbg_broker.probe.core.transport.handshake import ProbeHandshake, UntrustedListenerError
from tfdbg_broker.probe.core.transport.send_queue import SendQueue
from tfdbg_broker.probe.core.transport.wait_messages import describe_pause_request, describe_stop
from tfdbg_broker.proto import probe as wire
from tfdbg_broker.proto.control import ClientConfig, Policy, StopInfo
from tfdbg_broker.proto.events import EntryBatch, Event, RecordingClosed, RecordingOpened

MAX_UNACKED_BYTES = 256 * limits.MIB
IDLE_PLAN = CapturePlan(ClientConfig("", Policy(), detached=True))

_CONNECT_TIMEOUT_SECONDS = 1.5  # for a broker that is absent
_HANDSHAKE_TIMEOUT_SECONDS = 10.0  # for one that accepted the connection, but is slow to answer
_PAUSE_MESSAGE_SECONDS = 2.0  # a longer pause is explained
_WAIT_MESSAGE_SECONDS = 5.0  # any other longer wait is explained
_STORAGE_TIMEOUT_SECONDS = 25.0  # with the next timeout, below the documented 30 s
_CLOSE_TIMEOUT_SECONDS = 3.0
_SYNCHRONOUS_BYTES = 64 * limits.MIB  # such a batch is stored before the program copies the next value
_MAX_RETRY_SECONDS = 1.0
_REJECTED_RETRY_SECONDS = 3.0  # checking a listener's owner reads the machine's whole socket table
_REFUSAL_CODES = frozenset(
    {
        grpc.StatusCode.UNAUTHENTICATED,
        grpc.StatusCode.PERMISSION_DENIED,
        grpc.StatusCode.FAILED_PRECONDITION,
        grpc.StatusCode.INVALID_ARGUMENT,
    }
)

_decode = msgspec.msgpack.Decoder(wire.ToProbe).decode


class _UnackedBatch(NamedTuple):
    number: int
    batch: EncodedBatch
    has_pause_request: bool


class BrokerConnection:
    """A gRPC stream to `endpoint` for the recording `opened`, which resends after a reconnection."""

    def __init__(self, endpoint: Endpoint, opened: RecordingOpened) -> None:
        self.plan = IDLE_PLAN
        self.epoch = 0  # counts the recordings that brokers have begun; each starts empty
        self.accepting = False  # a batch that is sent now may be stored
        self.run_count = 0  # set by the recorder; a program past its first run is not paused on connection
        self._endpoint = endpoint
        self._opened = opened
        self._changed = threading.Condition()
        self._send_queue: SendQueue | None = None  # None while not connected
        self._cancel_call: Callable[[], object] | None = None
        self._unacked: deque[_UnackedBatch] = deque()
        self._unacked_bytes = 0
        self._last_batch_number = 0
        self._paused_batch: int | None = None  # the batch whose pause is not released
        self._pause_request: wire.PauseRequest | None = None  # of that batch
        self._stop: StopInfo | None = None  # set once the broker has decided that the pause is a stop
        self._authenticated = False  # the listener of the current connection
        self._has_recording = False  # some broker has accepted this probe
        self._timed_out = False  # no further wait for storage until the broker has caught up
        self._close_received = False
        self._has_waited_for_reconnection = False
        self._rejection: str | None = None  # why the handshake failed, which is printed once
        self._failure: str | None = None
        self._reported_absence = False  # a message said that there is no broker
        self._closed = False
        self._thread = threading.Thread(
            target=self._maintain_connection, name="tfdbg-broker connection", daemon=True
        )

    @property
    def connected(self) -> bool:
        """Whether a broker has completed the handshake on the current connection."""
        return self._send_queue is not None

    @property
    def is_awaiting_release(self) -> bool:
        """Whether the last batch has a pause request that is neither released nor cancelled."""
        return self._paused_batch is not None

    def open(self) -> None:
        """Wait briefly for a broker. Without one, print a message and keep trying in the background."""
        self._thread.start()
        with self._changed:
            if not self._changed.wait_for(
                lambda: self.connected or self._closed or self._rejection, _CONNECT_TIMEOUT_SECONDS
            ):
                reason = f"waiting for the listener at {self._endpoint.address} to answer"
                self._wait_with_reason(
                    lambda: self.connected or self._failure, reason, _HANDSHAKE_TIMEOUT_SECONDS
                )
            if not (self.connected or self._closed or self._rejection):
                self._reported_absence = True
                print_message(self._describe_absence())

    def send(self, epoch: int, events: list[Event], pause_request: wire.PauseRequest | None = None) -> bool:
        """Queue a batch of `events` for the recording `epoch`, and return False if it was dropped.

        It waits for buffer space while the broker is connected. The batch that closes the recording is queued
        even into a full buffer, because it reports the runs that were dropped. `pause_request` is sent with
        the batch only while the broker is connected.
        """
        with self._changed:
            if events and isinstance(events[-1], RecordingClosed):
                accepted = self._has_recording and not self._closed
            else:
                if self.accepting and self._unacked_bytes >= MAX_UNACKED_BYTES:
                    self._wait_for_storage(lambda: self._unacked_bytes < MAX_UNACKED_BYTES)
                    self.accepting &= self._unacked_bytes < MAX_UNACKED_BYTES
                accepted = self.accepting
            if epoch != self.epoch or not accepted:
                return False
            pause_request = pause_request if self.connected else None
            batch = encode_batch(wire.Batch(self._last_batch_number + 1, events, pause_request))
            self._last_batch_number += 1
            self._unacked.append(_UnackedBatch(self._last_batch_number, batch, pause_request is not None))
            self._unacked_bytes += batch.byte_count
            self._paused_batch, self._pause_request, self._stop = (
                self._last_batch_number if pause_request else None,
                pause_request,
                None,
            )
            if self._send_queue:
                self._send_queue.put(batch, idle=not any(isinstance(event, EntryBatch) for event in events))
                if pause_request:
                    self._send_queue.flush()
                elif batch.byte_count >= _SYNCHRONOUS_BYTES:
                    self._wait_for_storage(lambda: not self._unacked)
            return True

    def wait_for_release(self) -> None:
        """Wait until the last batch's pause is released, cancelled, or lost with the connection."""
        with self._changed:
            try:
                self._wait_at_pause()
            finally:
                self._paused_batch = None

    def cancel_pause(self) -> None:
        """Make `wait_for_release` return."""
        with self._changed:
            self._paused_batch = None
            self._changed.notify_all()

    def drain(self) -> None:
        """Wait until everything sent is stored, unless the broker is gone or its store is stalled."""
        with self._changed:
            if self._send_queue:
                self._send_queue.flush()
            self._wait_for_storage(lambda: not self._unacked)

    def wait_for_reconnection(self) -> None:
        """Wait briefly, once, for a broker that is being restarted. Call it before the closing batch."""
        with self._changed:
            if self._has_recording and not self._has_waited_for_reconnection:
                self._has_waited_for_reconnection = True
                self._changed.wait_for(lambda: self.connected or self._closed, _CONNECT_TIMEOUT_SECONDS)

    def close(self) -> None:
        """Wait for the queued batches to be stored, then close the connection."""
        try:
            self.wait_for_reconnection()
            self.drain()
            with self._changed:
                if self._unacked and self.connected:
                    # Ingest buffers what it has received until the store recovers.
                    self._changed.wait_for(
                        lambda: self._close_received or not self.connected, _CLOSE_TIMEOUT_SECONDS
                    )
                    print_message(
                        f"the broker at {self._endpoint.address} has not stored the end of this recording yet"
                    )
        finally:
            with self._changed:
                self._closed, self.accepting = True, False
                self._changed.notify_all()
                if self._cancel_call:
                    self._cancel_call()
            if self._thread.is_alive():
                self._thread.join(_CONNECT_TIMEOUT_SECONDS)

    def handle_message(self, message: wire.ToProbe, send_queue: SendQueue) -> None:
        """Apply the broker's `message`, received on the stream that `send_queue` feeds. It does no I/O."""
        with self._changed:
            self._apply_message(message, send_queue)
            self._changed.notify_all()

    def handle_disconnect(self, failure: str, refused: bool) -> None:
        """Note that the stream ended because of `failure`, and whether either side `refused` the other."""
        with self._changed:
            self._apply_disconnect(failure, refused)

    def _wait_with_reason(self, is_done: Callable[[], object], reason: str, timeout: float) -> bool:
        """Wait up to `timeout` seconds for `is_done`, print `reason` if that is slow, and return success."""
        if self._changed.wait_for(is_done, _WAIT_MESSAGE_SECONDS):
            return True
        print_message(reason)
        return bool(self._changed.wait_for(is_done, timeout - _WAIT_MESSAGE_SECONDS))

    def _wait_for_storage(self, is_done: Callable[[], bool]) -> None:
        """Wait for `is_done`, with a timeout unless the user requested a stop or values."""

        def is_wait_finished() -> bool:
            is_stalled = self.plan.config.suspended or (self._timed_out and not self.plan.is_lossless)
            return is_done() or is_stalled or not self.connected

        address = self._endpoint.address
        reason = f"waiting for the broker at {address} to catch up. See its terminal, or stop it to continue"
        if not self._wait_with_reason(is_wait_finished, reason, _STORAGE_TIMEOUT_SECONDS):
            self._changed.wait_for(lambda: is_wait_finished() or not self.plan.is_lossless)
            if not is_wait_finished():
                self._report_timeout()

    def _wait_at_pause(self) -> None:
        def is_released() -> bool:
            return self._paused_batch is None

        def is_requested() -> bool:
            return self.plan.is_lossless or (self._stop is not None and self._stop.reason != "disk")

        pause_request, address = self._pause_request, self._endpoint.address
        deadline = time.monotonic() + _STORAGE_TIMEOUT_SECONDS
        if pause_request is None or self._changed.wait_for(is_released, _PAUSE_MESSAGE_SECONDS):
            return
        printed_message = None
        self._changed.wait_for(
            lambda: is_released() or self._stop, _WAIT_MESSAGE_SECONDS - _PAUSE_MESSAGE_SECONDS
        )
        while not is_released():
            message = (
                describe_stop(self._stop, address)
                if self._stop
                else describe_pause_request(pause_request, address)
            )
            if message != printed_message:
                print_message(printed_message := message)
            if is_requested():
                self._changed.wait()
            elif (remaining_seconds := deadline - time.monotonic()) > 0:
                self._changed.wait(remaining_seconds)
            else:
                self.accepting = False  # otherwise every later run would wait too
                self._report_timeout()
                return

    def _report_timeout(self) -> None:
        self._timed_out = True
        print_message(
            f"the broker at {self._endpoint.address} did not catch up in {_STORAGE_TIMEOUT_SECONDS:.0f} s, "
            "so the program continues. Runs that cannot be buffered are counted as missed"
        )

    def _describe_absence(self) -> str:
        address, command = self._endpoint.address, self._endpoint.start_command
        if self._failure and any(keyword in self._failure.lower() for keyword in ("ssl", "tls", "peer name")):
            return f"TLS to {address} failed, so the program continues unwatched: {self._failure}"
        if self._failure and not any(
            keyword in self._failure.lower() for keyword in ("refused", "unreachable")
        ):
            return (
                f"no broker answers at {address}, so the program continues unwatched. Check that this is its "
                f"debugger port, with `tls=` if it needs that, or start one with: {command}"
            )
        return f"no broker at {address}, so the program continues unwatched. Start one with: {command}"

    def _maintain_connection(self) -> None:
        delay = 0.0
        while not self._closed:
            handshake = ProbeHandshake(self._endpoint)
            send_queue = SendQueue(handshake.challenge)
            failure, refused, self._authenticated = "the broker ended the connection", False, False
            try:
                self._run_stream(handshake, send_queue)
            except grpc.RpcError as error:
                failure, refused = (error.details() or failure)[:500], error.code() in _REFUSAL_CODES
                if refused and not self._authenticated:
                    failure = f"it refused this probe (protocol version {wire.VERSION}): {failure}"
            except UntrustedListenerError as error:
                failure, refused = str(error), True
            except Exception as error:
                failure, refused = f"its response cannot be decoded ({str(error)[:200]})", True
            finally:
                send_queue.close()
            with self._changed:
                delay = 0.05 if self.connected else min(delay + 0.05, _MAX_RETRY_SECONDS)
                self.handle_disconnect(failure, refused)
                self._changed.wait_for(lambda: self._closed, _REJECTED_RETRY_SECONDS if refused else delay)

    def _apply_disconnect(self, failure: str, refused: bool) -> None:
        address = self._endpoint.address
        if refused and not self._closed and not self._authenticated:
            # Connection attempts continue, because the user's own broker may replace this listener.
            if self._rejection is None:
                print_message(
                    f"sending nothing to the listener at {address}; the program runs unwatched: {failure}"
                )
            self._rejection, self._reported_absence = failure, True
        elif refused and not self._closed:
            self._closed, self.accepting = True, False
            print_message(
                f"the broker at {address} refused this program, which continues unwatched: {failure}"
            )
        elif self.connected and not self._closed and not self.plan.config.detached:
            self._reported_absence = True
            print_message(
                f"lost the broker at {address}; the program continues, and reconnects when it is back"
            )
        self._send_queue = self._paused_batch = self._cancel_call = None
        self._failure = failure
        self._changed.notify_all()

    def _run_stream(self, handshake: ProbeHandshake, send_queue: SendQueue) -> None:
        with self._endpoint.open_channel() as channel:
            method: grpc.StreamStreamMultiCallable[bytes, bytes]
            method = channel.stream_stream(f"/{wire.SERVICE}/{wire.METHOD}")
            with self._changed:
                if self._closed:
                    return
                call = method(send_queue.iter_messages())
                self._cancel_call = call.cancel
            # A stream stays on one connection, so all later messages reach the listener that sent this one.
            if (first_message := next(call, None)) is None:
                return
            response = msgspec.msgpack.decode(first_message, type=wire.ChallengeResponse)
            proof = handshake.authenticate_listener(response)
            self._authenticated = True
            send_queue.put_handshake(wire.Handshake(self._opened, proof, self.run_count))
            for message in call:
                self.handle_message(_decode(message), send_queue)

    def _apply_message(self, message: wire.ToProbe, send_queue: SendQueue) -> None:
        match message:
            case wire.HandshakeReply():
                self._handle_handshake_reply(message, send_queue)
            case ClientConfig():
                self._set_plan(CapturePlan(message, self.plan))
            case wire.Paused() if message.batch == self._paused_batch:
                self._stop = message.stop
            case wire.PauseRelease() if message.batch == self._paused_batch:
                self._paused_batch = None
            case wire.CloseReceived():
                self._close_received = True
            case wire.BatchAck():
                self._discard_batches(message.batch)
                self._resume_if_recovered()
                self._timed_out &= not self.accepting

    def _set_plan(self, plan: CapturePlan) -> None:
        was_suspended, self.plan = self.plan.config.suspended, plan
        address = self._endpoint.address
        if plan.config.suspended:
            self.accepting = False
            if not was_suspended:
                print_message(
                    f"the broker at {address} cannot store runs (see its terminal), so the program continues "
                    "unrecorded until it can"
                )
        else:
            self._resume_if_recovered()
            if was_suspended:
                print_message(f"recording to the broker at {address} resumes")

    def _resume_if_recovered(self) -> None:
        # Half of the buffer has to be free, so that a slow store does not cause one timeout after another.
        if self._unacked_bytes < MAX_UNACKED_BYTES // 2 or self.plan.is_lossless:
            self.accepting = not (self._closed or self.plan.config.suspended)

    def _handle_handshake_reply(self, reply: wire.HandshakeReply, send_queue: SendQueue) -> None:
        has_first_batch = bool(self._unacked) and self._unacked[0].number == 1
        if reply.is_resumed:
            self._discard_batches(reply.stored_batch)
        elif not has_first_batch:
            # The remaining batches refer to graphs and runs that the new recording lacks.
            self._discard_batches(self._last_batch_number)
            self._last_batch_number = 0
            self.epoch += 1
        for unacked in self._unacked:
            send_queue.put(
                _remove_pause_request(unacked.batch) if unacked.has_pause_request else unacked.batch
            )
        if self._reported_absence:
            self._reported_absence = False
            print_message(f"connected to the broker at {self._endpoint.address}")
        self._send_queue, self._has_recording, self._rejection = send_queue, True, None
        self._set_plan(CapturePlan(reply.config))
        self.accepting = not (self._closed or reply.config.suspended)

    def _discard_batches(self, last_number: int) -> None:
        """Discard the unacknowledged batches up to and including `last_number`."""
        while self._unacked and self._unacked[0].number <= last_number:
            self._unacked_bytes -= self._unacked.popleft().batch.byte_count


def _remove_pause_request(encoded: EncodedBatch) -> EncodedBatch:
    batch = msgspec.msgpack.decode(b"".join(encoded.segments), type=wire.Batch)
    return encode_batch(wire.Batch(batch.number, batch.events))
