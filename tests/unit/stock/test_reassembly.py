import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.support import wire
from tfdbg_broker.common import limits, tensors
from tfdbg_broker.common.shared_memory import SharedMemoryArena
from tfdbg_broker.errors import UserError
from tfdbg_broker.stock.events import GraphChunk, TensorChunk, parse_event
from tfdbg_broker.stock.reassembly import MemoryQuota, Reassembler
from tfdbg_broker.stock.template_parser import TemplateParser
from tfdbg_broker.stock.tensors import build_entry


def create_reassembler(quota=None):
    return Reassembler(quota or MemoryQuota(), SharedMemoryArena(None).allocate)


@given(st.lists(st.tuples(st.integers(1, 60_000), st.integers(1, 5)), min_size=1, max_size=4), st.randoms())
def test_interleaved_chunks_are_reassembled(chunkings, random):
    values = {
        f"t{index}": np.arange(index, index + size, dtype=np.float32)
        for index, (size, _) in enumerate(chunkings)
    }
    queues = []
    for (name, value), (_, count) in zip(values.items(), chunkings, strict=True):
        fragments = np.array_split(value.view(np.uint8), count)
        queues.append(
            [
                wire.build_tensor_event(name, fragment.tobytes(), value.shape, 1, index, count)
                for index, fragment in enumerate(fragments)
            ]
        )
    quota, reassembled = MemoryQuota(), {}
    reassembler = create_reassembler(quota)
    while queues := [queue for queue in queues if queue]:
        chunk = parse_event(random.choice(queues).pop(0))
        if payload := reassembler.add_tensor(chunk):
            reassembled[chunk.key.split(":")[0]] = tensors.decode(*payload).tolist()
    assert reassembled == {name: value.tolist() for name, value in values.items()}
    assert quota == MemoryQuota()


numbers = st.one_of(st.integers(-1, 4), st.sampled_from([2**31 - 1, 2**40, 2**62]))
arbitrary_tensor_events = st.builds(
    wire.build_tensor_event,
    st.sampled_from("ab"),
    st.one_of(st.binary(max_size=16), st.just(bytes(70_000))),
    st.lists(numbers, max_size=3),
    st.sampled_from([0, 1, 2, 7, 20, 21, 99]),
    numbers,
    numbers,
    st.lists(st.binary(max_size=3), max_size=3),
)


@st.composite
def generate_corrupted_event(draw):
    message = bytearray(
        draw(
            st.one_of(
                arbitrary_tensor_events,
                st.sampled_from([wire.build_graph_event("a"), wire.build_run_event()]),
            )
        )
    )
    for _ in range(draw(st.integers(0, 2))):
        message[draw(st.integers(0, min(len(message) - 1, 120)))] = draw(st.integers(0, 255))
    return bytes(message[: draw(st.one_of(st.none(), st.integers(0, 200)))])


@given(
    st.lists(
        st.one_of(arbitrary_tensor_events, generate_corrupted_event(), st.binary(max_size=40)), max_size=8
    )
)
def test_arbitrary_input_yields_valid_tensor_or_user_error(messages):
    quota = MemoryQuota(limits.MIB)
    reassembler = create_reassembler(quota)
    for message in map(parse_event, messages):
        payload = None
        with contextlib.suppress(UserError):
            if isinstance(message, GraphChunk):
                reassembler.add_graph(message)
            elif isinstance(message, TensorChunk):
                payload = reassembler.add_tensor(message)
        if payload and payload.data is not None:
            assert tensors.decode(*payload).shape == message.shape
            for debug_op in ("DebugNanCount", "DebugNumericSummary"):
                with contextlib.suppress(UserError):
                    build_entry("a:0", "", 0, debug_op, payload)
    reassembler.close()
    assert quota.free_bytes == limits.MIB


@pytest.mark.parametrize(
    ("shape", "free_bytes", "error_text"),
    [
        ([2**31], limits.UNFINISHED_BYTES, "larger than the limit"),
        ([1000], 100, "incomplete messages is reached"),
    ],
)
def test_tensor_above_limit_is_rejected_before_allocation(shape, free_bytes, error_text):
    reassembler = Reassembler(MemoryQuota(free_bytes), lambda size: pytest.fail("allocate was called"))
    with pytest.raises(UserError, match=error_text):
        reassembler.add_tensor(parse_event(wire.build_tensor_event("a", b"1234", shape, count=2)))
    assert (
        reassembler.add_tensor(parse_event(wire.build_tensor_event("a", b"1234", shape, index=1, count=2)))
        is None
    )


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["a", "a/b"]), st.lists(st.floats(width=32), max_size=2), st.floats(1, 1e16)
        ),
        max_size=12,
    ),
    st.integers(0, 200),
    st.integers(0, 255),
)
def test_template_parser_matches_parse_event(tensors, offset, byte):
    parser = TemplateParser()
    messages = [
        wire.build_tensor_event(name, np.float32(numbers).tobytes(), [len(numbers)], time=time)
        for name, numbers, time in tensors
    ]
    corrupted = [message[:offset] + bytes([byte]) + message[offset + 1 :] for message in messages]
    for message in messages + corrupted:
        assert repr(_to_comparable(parser.parse(message))) == repr(_to_comparable(parse_event(message)))


def _to_comparable(message):
    if isinstance(message, TensorChunk):
        return replace(message, content=bytes(message.content), strings=list(message.strings))
    return message
