"""Decides where one client stops. Streams report the blocked ops, and ask whether they may reply. No I/O."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from tfdbg_broker.policy.plan import CapturePlan, StopCause
from tfdbg_broker.proto.control import ClientConfig, Policy, ResumeTarget, StopInfo
from tfdbg_broker.proto.events import Health

CONCURRENT_OPS_CAVEAT = (
    "Several tensors waited at once, so ops that consume this one may have run already. "
    "For exact stops, set inter_op_parallelism_threads=1 in the session's ConfigProto."
)
LOOP_FRAME_CAVEAT = (
    "TensorFlow does not block the consumers of Enter and NextIteration ops, so they may have run "
    "already. For exact stops, pause inside the loop's body and set inter_op_parallelism_threads=1."
)


@dataclass(slots=True)
class BlockedOp:
    """A point at which the client waits for a reply."""

    source: object  # the stream
    location: Literal["start", "tensor", "check"]  # check: the end of a run that triggered a run-level check
    run: int
    tensor: str = ""
    op: str = ""
    device: str = ""
    row: int = 0
    health: Health | None = None
    ungated: bool = False
    caveat: str | None = None
    triggered_checks: tuple[str, ...] = ()


class StopController:
    """The stop state machine of the client of `recording`.

    Each stop takes its id from `stop_ids`. With `at_start`, the client has not started its first run.
    """

    def __init__(self, recording: str, policy: Policy, stop_ids: Iterator[str], *, at_start: bool) -> None:
        self.stop: StopInfo | None = None
        self.pausing: Literal["start", "pause"] | None = (
            "start" if at_start and policy.pause_at_start else None
        )
        self.target = ResumeTarget()
        self.detached = False
        self.plan = CapturePlan(ClientConfig(recording, policy, interrupt=self.pausing))
        self._policy = policy
        self._stop_ids = stop_ids
        self._disk_full = False
        self._store_stalled = False
        self._pause_requested = False  # by the user, while the pause before the first run was pending
        self._last_triggered_runs: dict[str, int] = {}  # by check name
        self._blocked_ops: deque[BlockedOp] = deque()  # during a stop, the first is the one that stopped

    def block_op(self, blocked_op: BlockedOp) -> None:
        """Queue `blocked_op`. Afterwards, the pending replies may be sent if and only if `stop` is None."""
        concurrent_ops = [other for other in self._blocked_ops if other.source is blocked_op.source]
        if concurrent_ops:
            for concurrent_op in (*concurrent_ops, blocked_op):
                concurrent_op.caveat = concurrent_op.caveat or CONCURRENT_OPS_CAVEAT
        self._blocked_ops.append(blocked_op)
        if self.stop is None:
            self._select_next_stop()
        elif self.stop.tensor is not None:
            self.stop = replace(self.stop, caveat=self._blocked_ops[0].caveat)

    def resume(self, target: ResumeTarget) -> None:
        """End the stop, and evaluate each op that is blocked behind it against the new `target`."""
        self._blocked_ops.popleft()
        self.stop, self.target, self.pausing = None, target, None
        self._update_plan()

    def remove_source(self, source: object) -> None:
        """Remove the blocked ops of the stream `source`, which no longer waits for a reply."""
        if self._blocked_ops and self._blocked_ops[0].source is source:
            self.stop = None
        self._blocked_ops = deque(
            blocked_op for blocked_op in self._blocked_ops if blocked_op.source is not source
        )
        if self._store_stalled:
            self._update_plan()  # a stop may have been all that kept the client from being suspended
        self._select_next_stop()

    def set_policy(self, policy: Policy) -> None:
        """Replace the policy with `policy`."""
        self._policy = policy
        self._update_plan()

    def set_disk_full(self, is_full: bool) -> None:
        """Set whether the disk is nearly full (`is_full`), which pauses a client that stores values."""
        self._disk_full = is_full
        self._update_plan()

    def set_store_stalled(self, stalled: bool) -> None:
        """Suspend the client while `stalled` is true, unless the user requested a stop or values."""
        self._store_stalled = stalled
        self._update_plan()

    def cancel_start_pause(self) -> None:
        """Withdraw the pause before the first run, for a program that is past that run."""
        if self.pausing == "start" and self.stop is None:
            self.pausing = "pause" if self._pause_requested else None
            self._update_plan()

    def pause(self) -> None:
        """Attach the client, and stop it as soon as possible."""
        self.detached = False
        if self.stop is None or self.stop.reason == "disk":
            self.pausing = self.pausing or "pause"
            self._pause_requested = True
        self._update_plan()

    def attach(self) -> None:
        """Apply the policy again after `detach`."""
        self.detached = False
        self._update_plan()

    def detach(self) -> None:
        """End any stop, and let the client continue without the policy."""
        self.stop, self.target, self.pausing, self.detached = None, ResumeTarget(), None, True
        self._update_plan()

    def _update_plan(self) -> None:
        is_disk_blocked = self._disk_full and not self._policy.health_only
        interrupt: Literal["start", "pause", "disk"] | None = self.pausing or (
            "disk" if is_disk_blocked else None
        )
        config = ClientConfig(self.plan.config.recording, self._policy, self.target, interrupt, self.detached)
        at_requested_stop = self.stop is not None and self.stop.reason != "disk"
        if self._store_stalled and not at_requested_stop and not CapturePlan(config, self.plan).is_lossless:
            config, is_disk_blocked = replace(config, interrupt=None, suspended=True), False
        if config != self.plan.config:
            self.plan = CapturePlan(config, self.plan)
        if self.stop and self.stop.reason == "disk" and not is_disk_blocked:
            self.stop = None  # the client continues with its previous resume target
        self._select_next_stop()

    def _select_next_stop(self) -> None:
        """Release blocked ops in order, until one has a cause to stop."""
        while self.stop is None and self._blocked_ops:
            blocked_op = self._blocked_ops[0]
            cause = self._get_stop_cause(blocked_op)
            if cause is None:
                self._blocked_ops.popleft()
                continue
            recording = self.plan.config.recording
            stop = StopInfo(
                next(self._stop_ids), recording, cause.reason, blocked_op.run, condition=cause.condition
            )
            if blocked_op.location == "tensor":
                stop = replace(
                    stop,
                    tensor=blocked_op.tensor,
                    device=blocked_op.device,
                    row=blocked_op.row,
                    caveat=blocked_op.caveat,
                )
            self.stop = stop

    def _get_stop_cause(self, blocked_op: BlockedOp) -> StopCause | None:
        if blocked_op.location == "tensor":
            return self.plan.get_stop_cause(
                blocked_op.tensor, blocked_op.op, blocked_op.health, blocked_op.ungated
            )
        if blocked_op.location == "start":
            reason = self.plan.get_stop_reason_before_run(blocked_op.run)
            return StopCause(reason) if reason else None
        # Once the weights are non-finite, every later run triggers a check too, and only the first stops.
        first_checks = [
            name
            for name in blocked_op.triggered_checks
            if self._last_triggered_runs.get(name) != blocked_op.run - 1
        ]
        self._last_triggered_runs.update(dict.fromkeys(blocked_op.triggered_checks, blocked_op.run))
        for name in blocked_op.triggered_checks:
            if name in self.plan.target_run_checks or (name in self.plan.run_checks and name in first_checks):
                return StopCause("condition", name)
        return None
