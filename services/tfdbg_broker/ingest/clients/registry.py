"""Holds all client sessions, and applies the policy and the user's commands to them. It does no I/O."""

import itertools
import secrets
from collections.abc import Callable

from tfdbg_broker.common.recording_id import generate_recording_id
from tfdbg_broker.ingest.clients.session import ClientSession, EventSink
from tfdbg_broker.ingest.clients.stop_controller import StopController
from tfdbg_broker.proto import control
from tfdbg_broker.proto.control import ClientState, Command, Policy, Reply, ResumeTarget, StopInfo
from tfdbg_broker.proto.events import RecordingOpened, ResumableRecording

_MAX_ENDED_SESSIONS = 100  # the store lists all of them


class ClientRegistry:
    """The sessions of all clients. Each gets `sink` and `on_change`, which `ClientSession` describes."""

    def __init__(self, sink: EventSink, on_change: Callable[[bool], None]) -> None:
        self.policy = Policy()
        self.stop_count = 0
        self.stopping = False
        self.is_store_stalled = False
        self._sink = sink
        self._on_change = on_change
        self._sessions: dict[str, ClientSession] = {}
        self._evicted_skipped_count = 0
        self._disk_full = False
        self._epoch = secrets.token_hex(4)  # so that no stop id is reused after a restart

    @property
    def clients(self) -> list[ClientSession]:
        """The live sessions and the most recently ended ones."""
        return list(self._sessions.values())

    @property
    def live(self) -> list[ClientSession]:
        """The sessions whose recording is open."""
        return [client for client in self._sessions.values() if client.outcome is None]

    @property
    def skipped_count(self) -> int:
        """The number of invalid inputs skipped since ingest started."""
        return self._evicted_skipped_count + sum(client.skipped_count for client in self._sessions.values())

    def create_session(self, opened: RecordingOpened) -> ClientSession:
        """Create the session of a new recording that `opened` describes. `register_connection` opens it."""
        return self._build_session(generate_recording_id(), opened, at_start=True)

    def restore_session(
        self, resumable: ResumableRecording, previous_state: ClientState | None
    ) -> ClientSession:
        """Create the session of `resumable`, whose client may reconnect.

        `previous_state` is control's last state of that client, if only ingest restarted.
        """
        client = self._build_session(
            resumable.recording, resumable.opened, at_start=previous_state is None and not resumable.run_count
        )
        client.run_count, client.row_count = resumable.run_count, resumable.row_count
        if previous_state:
            client.stop_controller.detached = previous_state.detached
            client.stop_controller.target = ResumeTarget() if previous_state.stop else previous_state.goal
        return client

    def register_connection(self, client: ClientSession) -> None:
        """Open or reopen the recording of `client`, which has just connected."""
        if client.outcome is not None:
            self._sessions[client.recording] = client
            client.stop_controller.set_policy(self.policy)
            client.stop_controller.set_disk_full(self._disk_full)
            client.stop_controller.set_store_stalled(self.is_store_stalled)
            client.open()
            ended_sessions = [session for session in self._sessions.values() if session.outcome]
            for ended in ended_sessions[:-_MAX_ENDED_SESSIONS]:
                self._evicted_skipped_count += self._sessions.pop(ended.recording).skipped_count
        if self.stopping:
            client.stop_controller.detach()

    def set_policy(self, policy: Policy) -> None:
        """Apply `policy` to all live and future clients."""
        self.policy = policy
        self._update_controllers(self.live, lambda stop_controller: stop_controller.set_policy(policy))

    def set_disk_full(self, is_full: bool) -> None:
        """Set whether the store's disk is nearly full (`is_full`)."""
        self._disk_full = is_full
        self._update_controllers(self.live, lambda stop_controller: stop_controller.set_disk_full(is_full))

    def set_store_stalled(self, stalled: bool) -> None:
        """Set whether the store has blocked clients for longer than the stall timeout (`stalled`)."""
        if stalled != self.is_store_stalled:
            self.is_store_stalled = stalled
            self._update_controllers(
                self.live, lambda stop_controller: stop_controller.set_store_stalled(stalled)
            )

    def release_all(self) -> None:
        """Detach all live and future clients, because the broker is stopping."""
        self.stopping = True
        self._update_controllers(self.live, StopController.detach)

    def execute_command(self, command: Command) -> Reply:
        """Apply the validated `command` to the connected clients, and return its reply.

        Control has already sent any policy that results from it.
        """
        if self.stopping:
            return Reply("unavailable", "the broker is stopping")
        match command:
            case control.StepCommand() | control.ResumeCommand():
                return self._resume_client(command)
            case control.PauseCommand() | control.DetachCommand():
                clients = [client for client in self.live if command.recording in (None, client.recording)]
                if isinstance(command, control.PauseCommand) and not clients:
                    qualifier = f" for recording {command.recording[:60]!r}" if command.recording else ""
                    return Reply("invalid", f"no client is connected{qualifier}, so there is none to pause")
                self._update_controllers(
                    clients,
                    StopController.pause
                    if isinstance(command, control.PauseCommand)
                    else StopController.detach,
                )
            case control.AddRulesCommand():
                watch_rules = [
                    rule for rule in command.rules if rule.pause or rule.keep in ("health", "values")
                ]
                recordings = {rule.recording for rule in watch_rules}
                self._update_controllers(
                    [session for session in self.live if recordings & {None, session.recording}],
                    StopController.attach,
                )
            case control.AddConditionCommand():
                self._update_controllers(self.live, StopController.attach)
        return Reply()

    def _resume_client(self, command: control.StepCommand | control.ResumeCommand) -> Reply:
        for client in self.live:
            if (stop := client.stop) and stop.id == command.stop:
                if stop.reason == "disk":
                    return Reply("invalid", "the disk is nearly full: free some space, or choose health only")
                client.stop_controller.resume(_build_resume_target(command, stop, client))
                client.propagate_state()
                return Reply()
        return Reply(
            "stale",
            f"stop {command.stop[:60]!r} is no longer active: its client was resumed or has disconnected",
        )

    def _build_session(self, recording: str, opened: RecordingOpened, *, at_start: bool) -> ClientSession:
        stop_ids = (self._generate_stop_id() for _ in itertools.count())
        stop_controller = StopController(recording, self.policy, stop_ids, at_start=at_start)
        return ClientSession(recording, opened, stop_controller, self._sink, self._on_change)

    def _generate_stop_id(self) -> str:
        self.stop_count += 1
        return f"{self._epoch}-{self.stop_count}"

    def _update_controllers(
        self, clients: list[ClientSession], update: Callable[[StopController], None]
    ) -> None:
        """Call `update` on the stop controller of each of `clients`, and propagate the changes."""
        for client in clients:
            update(client.stop_controller)
            client.propagate_state()
        self._on_change(True)


def _build_resume_target(
    command: control.StepCommand | control.ResumeCommand, stop: StopInfo, client: ClientSession
) -> ResumeTarget:
    if isinstance(command, control.StepCommand):
        return ResumeTarget(step="watched" if client.has_watches() else "any")
    run = None if command.runs is None else stop.run + command.runs
    return ResumeTarget(None, run, command.until, command.to, command.breakpoints)
