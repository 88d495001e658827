"""The records of the `exceptions` log, in which non-finite statistics are strings because JSON has none."""

import math

import msgspec
from msgspec.structs import replace

from tfdbg_broker.health import get_counts, get_statistics
from tfdbg_broker.proto.events import Health, OpInput, ProgramException


def encode_exception(exception: ProgramException) -> object:
    """Return `exception` as a JSON-compatible record that a decoder with `strict=False` restores."""
    record = msgspec.to_builtins(replace(exception, inputs=()))
    record["inputs"] = [_encode_input(op_input) for op_input in exception.inputs]
    return record


def _encode_input(op_input: OpInput) -> dict[str, object]:
    health = None if op_input.health is None else _encode_health(op_input.health)
    return msgspec.structs.asdict(op_input) | {"health": health}


def _encode_health(health: Health) -> list[float | str]:
    counts, statistics = map(int, get_counts(health)), map(float, get_statistics(health))
    return [*counts, *(value if math.isfinite(value) else str(value) for value in statistics)]
