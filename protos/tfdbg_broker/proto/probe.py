"""The probe service: one two-way gRPC stream of MessagePack on the debugger port.

The probe sends `Challenge`, and authenticates the sender of the `ChallengeResponse`. Only then does it send
`Handshake`, followed by batches. The broker sends `HandshakeReply`, and then a `ClientConfig` whenever that
changes. The probe applies the configuration itself and waits only where it expects a stop.
"""

from typing import Literal

from msgspec import Struct

from tfdbg_broker.proto.control import ClientConfig, StopInfo
from tfdbg_broker.proto.events import Event, RecordingOpened

SERVICE = "tfdbg_broker.Probe"
METHOD = "Attach"
VERSION = 2


class VersionHeader(Struct):
    """The field that a probe's first message has in every version of the protocol."""

    version: int


class Challenge(Struct, tag="Challenge"):
    """The probe's first message. It contains nothing about the program."""

    version: int
    nonce: bytes


class ChallengeResponse(Struct, tag="ChallengeResponse"):
    """The broker's proof of the token, and its own challenge."""

    nonce: bytes
    probe_address: str  # HOST:PORT of the connection's source, as the broker sees it
    broker_port: int
    proof: bytes  # from `authentication.compute_broker_proof`


class Handshake(Struct, tag="Hello"):
    """The probe's description of its program, and its proof of the token."""

    opened: RecordingOpened  # its `identity` is random, and the same at every reconnection
    proof: bytes = b""  # from `authentication.compute_probe_proof`
    run_count: int = 0  # the number of runs that the program has started


class PauseRequest(Struct, frozen=True):
    """Blocks the probe until `PauseRelease`, while the broker decides whether this is a stop.

    A probe abandons the pause, as after Ctrl+C, by sending its next batch or by ending the stream.
    """

    # start: before run `run`, whose RunStarted was sent. tensor: at the batch's last entry, which
    # carries its value and health. end: after run `run`, whose RunEnded is the batch's last event.
    at: Literal["start", "tensor", "end"]
    run: int
    op: str = ""  # the tensor's op type


class Batch(Struct, tag="Batch"):
    """Consecutive events, which are stored atomically.

    Run numbers are the probe's own. The broker shifts them when a recording begins in mid-training.
    """

    number: int  # from 1, without gaps; the broker ignores a number that it has received
    events: list[Event]  # a RecordingClosed ends the recording
    pause_request: PauseRequest | None = None


class BatchGroup(Struct, tag="Bundle"):
    """Several small batches in one message."""

    batches: list[Batch]


class BatchFragment(Struct, tag="Piece"):
    """Part of an encoded batch that is too large for one message."""

    data: memoryview
    last: bool


class HandshakeReply(Struct, tag="Welcome"):
    """Accepts the probe, and states where its recording continues."""

    config: ClientConfig  # `goal.run` is in the probe's numbering
    stored_batch: int  # batches up to this number are stored; the probe resends the later ones
    is_resumed: bool  # False for a new recording, which needs graphs, stacks and source from the start


class PauseRelease(Struct, tag="Release"):
    """Ends the pause request of `batch`. Any accompanying `ClientConfig` is sent first."""

    batch: int


class Paused(Struct, tag="Paused"):
    """States that the pause request of `batch` is a stop. The probe prints its reason if it lasts."""

    batch: int
    stop: StopInfo


class CloseReceived(Struct, tag="CloseReceived"):
    """States that ingest has every batch up to `RecordingClosed`, which history may not have stored yet."""


class BatchAck(Struct, tag="Stored"):
    """Acknowledges that all batches up to `batch` are stored."""

    batch: int


FromProbe = Challenge | Handshake | Batch | BatchGroup | BatchFragment
ToProbe = ChallengeResponse | HandshakeReply | ClientConfig | Paused | PauseRelease | CloseReceived | BatchAck
