"""Messages between the services, sent as MessagePack over ZeroMQ."""

from msgspec import Struct

from tfdbg_broker.proto.control import BrokerState, ClientState, Command, Committed, Counters, Policy, Reply
from tfdbg_broker.proto.events import Event, ResumableRecording

# The data path, between ingest and history.


class ResumeRequest(Struct, tag="ResumeRequest"):
    """Asks history, when ingest starts, for the recordings that clients may continue."""

    epoch: str
    pids: list[int]  # alive on ingest's machine, so that history need not load the graphs of ended programs


class ResumeResponse(Struct, tag="ResumeResponse"):
    """The response to `ResumeRequest`."""

    recordings: list[ResumableRecording]


class BufferRef(Struct, array_like=True):
    """Locates the data of a large entry, which is transferred outside its segment."""

    event_index: int
    entry_index: int
    size: int  # in bytes
    offset: int | None  # in the shared memory arena; None for the message's next frame


class Segment(Struct, tag="Segment"):
    """Consecutive events of one recording. History stores all of them or none."""

    epoch: str
    sequence: int  # from 1, without gaps, over all recordings
    recording: str
    batch: int  # the number of the last probe batch in `events`, or 0
    events: list[Event]
    buffers: list[BufferRef]
    urgent: bool  # a client is blocked until this segment is stored
    first_row: int | None  # the row that ingest assigned to the first entry; None without entries


class RunCheckRequest(Struct, tag="RunCheckRequest", frozen=True):
    """Asks history to run `checks` on one run, as soon as segment `sequence` is stored."""

    epoch: str
    id: int  # unique within the epoch
    sequence: int
    recording: str
    run: int
    checks: tuple[str, ...]


class RunCheckResponse(Struct, tag="RunCheckResponse"):
    """The response to the `RunCheckRequest` with the same `id`."""

    id: int
    triggered: tuple[str, ...]  # the checks whose condition the run was shown to meet


class IngestHeartbeat(Struct, tag="IngestHeartbeat"):
    """Ingest's heartbeat, from which history detects lost segments, requests and responses."""

    epoch: str
    attempt: int  # the number of resends so far
    acknowledged: int  # the highest sequence number that history has acknowledged
    sent: int  # the highest sequence number sent
    live: list[str]  # the ids of the open recordings
    pending_checks: list[RunCheckRequest]  # all requests without a response


class EndOfStream(Struct, tag="EndOfStream"):
    """Tells history that ingest sends no further message."""


class ResendRequest(Struct, tag="ResendRequest"):
    """Asks ingest to resend all unacknowledged segments. It serves only the first request of an attempt."""

    attempt: int


class CommitAck(Struct, tag="CommitAck"):
    """History's cumulative acknowledgement, with the state of the store."""

    sequence: int  # all segments up to this one are stored
    disk: str | None  # why the store accepts no more values, with advice
    stalled: bool  # the store accepts no writes at all
    write_errors: dict[str, str]  # by recording id, why nothing can be appended to it


ToHistory = ResumeRequest | Segment | RunCheckRequest | IngestHeartbeat | EndOfStream
FromHistory = ResumeResponse | ResendRequest | CommitAck | RunCheckResponse

# The control path, between control and each other service.


class IngestStatus(Struct, tag="IngestStatus"):
    """Ingest's part of the broker state, which is also its heartbeat."""

    policy_id: str  # empty until ingest has received both `PolicyUpdate` and `ClientRestore`
    clients: tuple[ClientState, ...]
    addresses: tuple[str, ...]
    warnings: tuple[str, ...]
    disk: str | None
    counters: Counters


class PolicyUpdate(Struct, tag="PolicyUpdate"):
    """The current policy, from control to ingest."""

    id: str
    policy: Policy


class ClientRestore(Struct, tag="ClientRestore"):
    """The client states that control last received, for an ingest that has just started."""

    clients: tuple[ClientState, ...]


class CommandRequest(Struct, tag="CommandRequest"):
    """A command, from the gateway to control and from control to ingest."""

    id: str
    command: Command


class CommandResponse(Struct, tag="CommandResponse"):
    """The response to the `CommandRequest` with the same `id`."""

    id: str
    reply: Reply
    status: IngestStatus | None = None  # from ingest: its status after the command


class GatewayHeartbeat(Struct, tag="GatewayHeartbeat"):
    """The gateway's heartbeat, with the version of the state that it has."""

    version: int


class ServiceHeartbeat(Struct, tag="ServiceHeartbeat"):
    """History's heartbeat, and control's response to the gateway's."""

    epoch: str = ""


ToControl = IngestStatus | CommandRequest | CommandResponse | GatewayHeartbeat | ServiceHeartbeat | Committed
FromControl = (
    PolicyUpdate
    | ClientRestore
    | CommandRequest
    | CommandResponse
    | ServiceHeartbeat
    | BrokerState
    | Committed
)
