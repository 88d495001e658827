"""Run control: the policy, the commands that change it, and the state that the gateway publishes."""

from typing import Literal

from msgspec import Struct

Keep = Literal["nothing", "health", "values"]
Reason = Literal["start", "step", "breakpoint", "condition", "runs", "pause", "disk"]


class Selector(Struct, frozen=True, forbid_unknown_fields=True):
    """Tensors that match any of `texts`.

    pattern: a regular expression searched in the tensor's name. tensor: a tensor's or a node's name.
    scope: everything below a scope. op: an op type.
    """

    by: Literal["pattern", "tensor", "scope", "op"]
    texts: tuple[str, ...]


class Rule(Struct, frozen=True, forbid_unknown_fields=True):
    """Sets a watch or a breakpoint on the selected tensors.

    For each of `keep` and `pause`, the last rule that selects a tensor and sets the field applies.
    """

    select: Selector
    keep: Keep | None = None
    pause: bool | None = None  # a breakpoint, which also stores values
    recording: str | None = None  # None: every client, present and future


class Policy(Struct, frozen=True):
    """The watches, breakpoints and conditions of all clients."""

    rules: tuple[Rule, ...] = ()
    conditions: tuple[str, ...] = ()
    pause_at_start: bool = True
    keep_unasked: bool = True  # store a stock client's ungated tensors even if no rule selects them
    health_only: bool = False  # store no values, which lets clients continue on a full disk


class ResumeTarget(Struct, frozen=True):
    """Where a resumed client stops next. It applies until the next stop."""

    step: Literal["watched", "any"] | None = None
    run: int | None = None  # pause before this run
    until: tuple[str, ...] = ()  # conditions
    to: Selector | None = None
    breakpoints: bool = True  # False ignores the policy's breakpoints and conditions


class ClientConfig(Struct, tag="Directive", frozen=True):
    """All inputs that determine what one client sends and where it pauses."""

    recording: str
    policy: Policy
    goal: ResumeTarget = ResumeTarget()
    interrupt: Literal["start", "pause", "disk"] | None = None  # pause as soon as possible
    detached: bool = False
    suspended: bool = False  # the store is stalled: runs are counted as missed, not recorded


class StopInfo(Struct, frozen=True):
    """One pause of one client."""

    id: str
    recording: str
    reason: Reason
    run: int
    tensor: str | None = None  # None at a run's boundary
    device: str | None = None
    row: int | None = None  # the tensor's entry in the recording's index
    condition: str | None = None  # the condition that was met
    caveat: str | None = None  # why consumers of the tensor may have run, and the fix; None when exact


class ClientState(Struct, frozen=True):
    """The published state of one client."""

    recording: str
    label: str
    client: str
    status: Literal["running", "paused", "finished", "gone", "failed"]
    run: int | None = None  # the most recently started run
    stop: StopInfo | None = None
    goal: ResumeTarget = ResumeTarget()
    watched: int = 0  # tensors of its graphs that the policy observes
    pending: bool = False  # a policy change takes effect at its next run
    pausing: bool = False  # a pause is requested and not yet reached
    detached: bool = False


class Counters(Struct, frozen=True):
    """Ingest's totals since it started, and its current backlog."""

    events: int = 0
    entries: int = 0
    bytes: int = 0
    backlog_bytes: int = 0  # received and not yet stored
    skipped: int = 0
    stops: int = 0


class BrokerState(Struct, tag="state", frozen=True):
    """The complete current state, so that a new subscriber needs no earlier message."""

    version: int = 0
    policy: Policy = Policy()
    clients: tuple[ClientState, ...] = ()
    addresses: tuple[str, ...] = ()  # where clients connect, such as "localhost:6064"
    disk: str | None = None  # why the store accepts no more values, with advice
    warnings: tuple[str, ...] = ()
    down: tuple[str, ...] = ()  # services whose heartbeat has timed out
    counters: Counters = Counters()


class Committed(Struct, tag="committed", frozen=True):
    """A hint that a recording has more to read. Hints may be dropped or merged."""

    recording: str
    rows: int
    runs: int


class AddRulesCommand(Struct, tag="add_rules", forbid_unknown_fields=True):
    """Appends `rules` to the policy."""

    rules: tuple[Rule, ...]


class AddConditionCommand(Struct, tag="add_condition", forbid_unknown_fields=True):
    """Adds `condition` to the policy."""

    condition: str


class RemoveConditionCommand(Struct, tag="remove_condition", forbid_unknown_fields=True):
    """Removes `condition` from the policy."""

    condition: str


class StepCommand(Struct, tag="step", forbid_unknown_fields=True):
    """Ends the stop with the id `stop`, and pauses at the next watched tensor."""

    stop: str


class ResumeCommand(Struct, tag="resume", forbid_unknown_fields=True):
    """Ends the stop with the id `stop`. The other fields set the `ResumeTarget`."""

    stop: str
    runs: int | None = None
    until: tuple[str, ...] = ()
    to: Selector | None = None
    breakpoints: bool = True


class PauseCommand(Struct, tag="pause", forbid_unknown_fields=True):
    """Pauses the client of `recording`, or all clients, as soon as possible."""

    recording: str | None = None


class DetachCommand(Struct, tag="detach", forbid_unknown_fields=True):
    """Lets clients continue unwatched, until the next rule, condition or pause."""

    recording: str | None = None


class HealthOnlyCommand(Struct, tag="health_only", forbid_unknown_fields=True):
    """Sets `Policy.health_only`."""

    on: bool = True


Command = (
    AddRulesCommand
    | AddConditionCommand
    | RemoveConditionCommand
    | StepCommand
    | ResumeCommand
    | PauseCommand
    | DetachCommand
    | HealthOnlyCommand
)


class Reply(Struct, frozen=True):
    """The result of a command. An accepted command is reflected in every state from `version` on."""

    refusal: Literal["invalid", "stale", "unavailable"] | None = None
    message: str = ""
    version: int = 0
