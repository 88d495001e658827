"""The object to which an adapter reports runs, ops and tensor values."""

import os
import secrets
import socket
import sys
import threading
import time
import weakref
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager

from msgspec.structs import replace

from tfdbg_broker import health
from tfdbg_broker.policy.plan import CapturePlan
from tfdbg_broker.probe.core import process_hooks
from tfdbg_broker.probe.core.console import print_message
from tfdbg_broker.probe.core.containment import ErrorBoundary, describe_error
from tfdbg_broker.probe.core.diagnostics import DiagnosticLog
from tfdbg_broker.probe.core.entry_buffer import EntryBuffer, NumpyBackend, Sample, SampleBackend
from tfdbg_broker.probe.core.exceptions import ExceptionTracker, get_uncaught_exception, is_failure
from tfdbg_broker.probe.core.flush_timer import FLUSH_INTERVAL_SECONDS, FlushTimer, try_acquire_lock
from tfdbg_broker.probe.core.graph.builder import GraphBuilder, GraphOp, OutputSlot, Subgraph
from tfdbg_broker.probe.core.graph.call_stacks import CallStack
from tfdbg_broker.probe.core.graph.node_names import NodeNamer
from tfdbg_broker.probe.core.interrupts import InterruptibleExecutor
from tfdbg_broker.probe.core.jobs import detect_job
from tfdbg_broker.probe.core.run_sender import RunSender
from tfdbg_broker.probe.core.transport.connection import IDLE_PLAN, BrokerConnection
from tfdbg_broker.probe.core.transport.endpoint import Endpoint
from tfdbg_broker.proto import events as ev
from tfdbg_broker.proto.control import Keep
from tfdbg_broker.proto.probe import PauseRequest


class Recorder:
    """One recording, from the program's side.

    The methods that name nodes and build the graph run for every op, so they take no lock: call them from
    one thread at a time. All others may be called from any thread. The attributes are read-only.
    """

    def __init__(
        self, endpoint: Endpoint, client: str, label: str = "", backend: SampleBackend | None = None
    ) -> None:
        """Connect to `endpoint` as a `client` such as "torch", and open a recording called `label`.

        `backend` reads the adapter's samples. By default they are NumPy arrays.
        """
        self.run = -1  # the latest that began
        self.in_run = False
        self.op_count = 0  # the ops and subgraphs of the current run
        self.closed = False  # also after a fault in the probe, and in a forked child
        self.periodic_flush_suspended = False
        identity, job = secrets.token_hex(16), detect_job()
        opened = ev.RecordingOpened(
            label or get_program_name(), client, time.time(), socket.gethostname(), identity
        )
        opened = replace(opened, job_keys=job.keys, rank=job.rank, world_size=job.world_size)
        self._lock = threading.RLock()
        self._namer = NodeNamer()
        self._graph = GraphBuilder()
        self._run_kind = ev.RunKind()
        self._entries = EntryBuffer(backend or NumpyBackend())
        self._diagnostics = DiagnosticLog()
        self._exceptions = ExceptionTracker()
        self._connection = BrokerConnection(endpoint, opened)
        self._sender = RunSender(self._connection, self._graph, self._entries, self._diagnostics)
        self._drained_run = -1  # the latest that had begun when `drain` was called
        self._run_at_last_tick: int | None = None
        self._flush_callback: Callable[[], object] | None = None
        self._inspected_plan = IDLE_PLAN  # the latest that `_load_health_kernels` has seen
        self._timer = FlushTimer(self._flush_periodically)
        self._executor = InterruptibleExecutor(self._sender.cancel_pauses)
        self._error_boundary = ErrorBoundary(self.abort)
        process_hooks.register_handlers(self, Recorder._close_at_exit, Recorder._disable_in_child)
        self._connection.open()
        self._timer.start()

    @property
    def active(self) -> bool:
        """Whether the current run, or the next, is recorded. If not, an adapter need only mark the runs."""
        return not self.closed and (self._sender.is_recording if self.in_run else self._connection.accepting)

    @property
    def plan(self) -> CapturePlan:
        """The capture plan. It is a new object whenever the broker changes it, which can be at any time."""
        return self._connection.plan if self.active else IDLE_PLAN

    @property
    def paused(self) -> bool:
        """Whether a thread is waiting for the broker to release a pause."""
        return self._sender.is_paused

    @property
    def progress(self) -> int:
        """A counter that increases with each run and each pause."""
        return self.run + 1 + self._sender.pause_count

    # Runs

    def begin_run(self) -> None:
        """Begin a run, unless one is open. It may pause, so first add the nodes that are known."""
        with self._lock:
            if self.in_run or self.closed:
                return
            self._diagnostics.begin_run()
            self._exceptions.clear()
            self._sender.begin_run()
            self.run, self.in_run = self._sender.run, True
            if self._sender.is_recording:
                self._load_health_kernels()
                if self._connection.plan.get_stop_reason_before_run(self.run):
                    self._flush(PauseRequest("start", self.run))

    def end_run(self, complete: bool = True) -> None:
        """End and send the open run, if there is one. `complete` is False if it was aborted. It may pause."""
        with self._lock:
            try:
                if self.in_run:
                    has_exception = self._diagnostics.final_exception is not None
                    if complete and not has_exception:
                        for exception in self._exceptions.take_caught(self.run, self._graph.path):
                            self._diagnostics.add_caught_exception(exception)
                    is_checked = (complete or has_exception) and bool(self.plan.run_checks)
                    self._flush(PauseRequest("end", self.run) if is_checked else None, complete)
            finally:
                self.in_run, self._run_kind = False, ev.RunKind()
                self._namer.end_run()
                self._discard_run_data()

    def mark_run(self, call_stack: CallStack, phase: str) -> None:
        """Note that the program, at `call_stack`, marks a run of `phase`. `Probe.run` calls it."""
        with self._lock:
            self._namer.origin, self._namer.is_origin_marked = call_stack, True
            self._run_kind = replace(self._run_kind, phase=phase)

    def set_run_kind(self, kind: ev.RunKind) -> None:
        """Set the feeds, fetches, targets and phase of the open or next run to those of `kind`."""
        with self._lock:
            self._run_kind = kind

    def set_run_defaults(self, fetches: tuple[str, ...], phase: str) -> None:
        """Set the run's results to `fetches` and its phase to `phase`, each unless it is set already."""
        with self._lock:
            kind = self._run_kind
            self._run_kind = replace(kind, fetches=kind.fetches or fetches, phase=kind.phase or phase)

    def add_result(self, tensor: str) -> None:
        """Mark `tensor`, such as the loss, as a result of the current run."""
        with self._lock:
            if tensor not in self._run_kind.fetches:
                self._run_kind = replace(self._run_kind, fetches=(*self._run_kind.fetches, tensor))

    # Names and graph

    def assign_name(self, call_stack: CallStack, scope: str, base_name: str) -> str:
        """Return `scope`/`base_name` for an op at `call_stack`, unique in the run and stable across runs."""
        return self._namer.assign_name(call_stack, scope, base_name)

    def reserve_name(self, name: str) -> str:
        """Return `name`, with a suffix if it is taken, and reserve it permanently, as for a weight."""
        return self._namer.reserve_name(name)

    def reuse_names(self, call_stack: CallStack, names: Collection[str]) -> bool:
        """Claim `names` from an earlier run at `call_stack`. Return False if this run has used any."""
        return self._namer.reuse_names(call_stack, names)

    def set_default_run_call_stack(self, call_stack: CallStack) -> None:
        """Treat `call_stack` as the start of the run for naming, unless the run has an origin already."""
        self._namer.origin = self._namer.origin or call_stack

    def add_op(self, node: ev.Node, call_stack: CallStack | None) -> GraphOp:
        """Add `node`, created at `call_stack`, to the open or next run. Do not modify `node` afterwards."""
        self.op_count += 1
        return self._graph.add_op(node, call_stack)

    def reuse_op(self, op: GraphOp, call_stack: CallStack) -> bool:
        """Add `op` of an earlier run again at `call_stack`. Return False if this run has used its name."""
        if not self._namer.reuse_name(call_stack, op.node.name):
            return False
        self.op_count += 1
        self._graph.path.append(op)
        return True

    def add_subgraph(self, subgraph: Subgraph) -> None:
        """Add `subgraph` to the open or next run. Passing the same object again resends nothing."""
        self.op_count += 1
        self._graph.path.append(subgraph)

    # Values

    def observe(self, slot: OutputSlot, sample: Sample) -> None:
        """Record `sample` as the value of `slot`. It may pause, so call it before any consumer runs.

        `sample` is read later, so it must not be modified afterwards.
        """
        with self._lock:
            plan = self.plan
            if plan.is_idle or not self.in_run:
                return
            tensor, op = slot.tensor, slot.node.op
            keep, may_stop, _, conditions = plan.get_action(tensor, op)
            if conditions:
                self._entries.add(slot, sample, keep)
                stops = plan.get_stop_cause(tensor, op, self._entries.build_last_entry(self.run).health)
            else:
                stops = (may_stop or plan.config.interrupt) and plan.get_stop_cause(tensor, op, None)
                self._entries.add(slot, sample, "values" if stops else keep)
            if stops:
                self._entries.keep_value(self._entries.build_last_entry(self.run), sample)
                self._flush(PauseRequest("tensor", self.run, op))
            elif self._entries.is_full:
                self._flush()

    def observe_many(
        self, slots: Sequence[OutputSlot], samples: Sequence[Sample], keeps: Sequence[Keep]
    ) -> None:
        """Record `samples` as the values of `slots`, in execution order, at the levels `keeps`.

        It never pauses, so consumers of the tensors may have run already.
        """
        with self._lock:
            if self.in_run and self.active:
                self._entries.extend(slots, samples, keeps)
                if self._entries.is_full:
                    self._flush()

    def add_report(self, scope: str, values: dict[str, float]) -> None:
        """Attach `values` to `scope` for the open run or, between runs, the last."""
        with self._lock:
            if not self.closed and self._sender.is_recording:
                self._sender.add_report(ev.Report(self.run, scope, values), send_now=not self.in_run)

    # Notices and errors

    def add_notice(self, code: str, text: str, echo: bool = False) -> None:
        """Add a notice with `text` to the recording, once for each `code`. With `echo`, also print it."""
        with self._lock:
            if not self.closed and self._diagnostics.add_notice(code, text) and echo:
                print_message(text)

    def set_closing_notice(self, code: str, text: str | None) -> None:
        """Add the notice `code` with `text` on closing, unless an exception ends the recording.

        A `text` of None cancels it.
        """
        with self._lock:
            self._diagnostics.set_closing_notice(code, text)

    def add_failed_op(
        self,
        error: BaseException,
        node: str | None,
        op: str,
        inputs: Sequence[ev.OpInput],
        call_stack: CallStack | None,
    ) -> None:
        """Note that `op`, called on `inputs` at `call_stack`, raised `error`. Add its `node` first.

        The details are stored if `error`, or one chained from it, reaches `record_exception` before the
        next run begins. See `track_caught_errors` for an `error` that the program catches.
        """
        with self._lock:
            self._exceptions.add_failed_op(error, node, op, inputs, call_stack, len(self._graph.path))

    def track_caught_errors(self, is_stored: Callable[[BaseException], bool]) -> None:
        """Store a failed op's caught error if it aborted its step and the bound method `is_stored` agrees."""
        self._exceptions.caught_error_filter = weakref.WeakMethod(is_stored)

    def record_exception(self, error: BaseException | None) -> None:
        """Store `error` for the open run, once per exception object. Call it before `end_run`.

        The recording's outcome is `failed` unless another run begins. An `error` that is not a failure,
        such as KeyboardInterrupt or StopIteration, is ignored.
        """
        if error is None or not is_failure(error):
            return
        with self._error_boundary, self._lock:
            if self.closed:
                return
            if exception := self._exceptions.convert_once(error, self.run if self.in_run else None):
                self._diagnostics.add_exception(exception)

    def contain_errors(self) -> ErrorBoundary:
        """Return a context for the probe's own work, whose errors go to `abort` instead of the program."""
        return self._error_boundary

    def abort(self, error: Exception) -> None:
        """End the recording because of `error`, a fault in the probe, so that the program can continue."""
        text = f"the probe failed, so the program continues unwatched ({describe_error(error)})"
        self.add_notice("probe-failed", text, echo=True)
        with self._lock:
            self._discard_run_data()
        self.close()

    # Threads

    def exclude_flushes(self) -> AbstractContextManager[object]:
        """Return a re-entrant context during which no other thread flushes or changes the run."""
        return self._lock

    def set_periodic_flush(self, callback: Callable[[], object] | None) -> None:
        """Set the `callback` through which the flush timer collects the samples that an adapter buffers.

        The timer flushes a long run with or without one. `callback` runs on the timer's thread, outside
        `exclude_flushes`, and never pauses there.
        """
        self._flush_callback = callback

    def suspend_periodic_flush(self) -> None:
        """Wait for a flush in progress and prevent further ones, as a CUDA graph capture requires."""
        with self._lock:
            self.periodic_flush_suspended = True

    def resume_periodic_flush(self) -> None:
        """Undo `suspend_periodic_flush`."""
        self.periodic_flush_suspended = False

    def call_interruptibly[T](self, function: Callable[[], T]) -> T:
        """Call `function`, native code that may pause on other threads, such that Ctrl+C ends its pauses."""
        return self._executor.call_function(function)

    # Closing

    def drain(self) -> None:
        """Wait until the runs that have ended can be read from the store."""
        if not self.closed:
            with self._lock:
                self._drained_run = self.run
                if not (self.closed or (self.in_run and self._sender.is_recording)):
                    self._sender.send_diagnostics()
            self._connection.drain()

    def close_on_collection(self, owner: object) -> None:
        """Close the recording when `owner` is garbage-collected."""

        def close_with_error(error: BaseException | None) -> None:
            self.record_exception(error)
            self.close()

        def start_closing() -> None:
            # A finalizer may run on any thread, the connection's own included.
            if not self.closed:
                # Keras strips its frames from an exception that leaves `fit`, which frees the callback.
                # A `fit` that ended normally has called `drain`.
                error = sys.exception() if self._drained_run != self.run else None
                threading.Thread(target=close_with_error, args=(error,), name="tfdbg-broker close").start()

        weakref.finalize(owner, start_closing).atexit = False

    def close(self) -> None:
        """End the recording and wait until it is stored. A run that is still open ends as incomplete."""
        if self.closed:
            return
        self._sender.cancel_pauses()  # another thread may be paused while it holds the lock
        try:
            with self._lock:
                if self.closed:
                    return
                outcome: ev.Outcome = "gone" if self.in_run else "finished"
                self.end_run(complete=False)
                self._diagnostics.end_recording()
                self.closed = True
                self._sender.send_closed("failed" if self._diagnostics.final_exception else outcome)
        finally:
            self.closed = True
            self._timer.stop()
            self._connection.close()
            self._executor.close()

    def _close_at_exit(self) -> None:
        """Close the recording from an exit handler, as `failed` if an uncaught exception ends the program."""
        try:
            if is_failure(error := get_uncaught_exception()) and not (self.closed or self.paused):
                with self._error_boundary:
                    if self._flush_callback:
                        self._flush_callback()
                    self.record_exception(error)
                    self.end_run(complete=False)
        finally:
            self.close()

    def _disable_in_child(self) -> None:
        """Stop recording in a forked child, which shares the connection and may inherit a held lock."""
        self.closed, self.in_run, self._lock = True, False, threading.RLock()

    def _discard_run_data(self) -> None:
        self.op_count = 0
        self._entries.end_run()
        self._graph.end_run()

    def _load_health_kernels(self) -> None:
        """Load the kernels if the plan measures health, since loading them would delay the timer's flush."""
        if (plan := self._connection.plan) is not self._inspected_plan:
            self._inspected_plan, policy = plan, plan.config.policy
            if policy.health_only or policy.conditions or any(rule.keep == "health" for rule in policy.rules):
                health.load_kernels()

    def _flush(self, pause_request: PauseRequest | None = None, complete: bool | None = None) -> None:
        """Send the run so far, then wait at `pause_request`. A `complete` other than None ends the run."""
        if self.closed or not self._sender.is_recording:
            self._entries.end_run()
        else:
            may_pause = not self._timer.is_current_thread
            self._sender.send_run(self._run_kind, pause_request if may_pause else None, complete)

    def _flush_periodically(self) -> None:
        """Send the open run's buffered entries and unsent diagnostics. It runs on the timer's thread."""
        sender = self._sender
        run = self.run if self.in_run and sender.is_recording else None
        is_long_run = run is not None and run == self._run_at_last_tick
        self._run_at_last_tick = run
        if self.closed or self.paused or self.periodic_flush_suspended:
            return
        with self._error_boundary:
            if is_long_run and (callback := self._flush_callback):
                callback()
            with try_acquire_lock(self._lock, FLUSH_INTERVAL_SECONDS) as acquired:
                if not acquired or self.closed or self.periodic_flush_suspended:
                    return
                if not (self.in_run and sender.is_recording):
                    sender.send_diagnostics()
                elif is_long_run and run == self.run and sender.has_unsent_events:
                    self._flush()


def get_program_name() -> str:
    """Return the file name of the running script, which is the default label of a recording."""
    return os.path.basename(sys.argv[0] if sys.argv else "").removeprefix("-c") or "python"
