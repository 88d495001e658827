import msgspec
import numpy as np

from tfdbg_broker.probe.core.transport.batch_encoding import encode_batch
from tfdbg_broker.proto.events import Entry, EntryBatch, Notice
from tfdbg_broker.proto.probe import Batch, PauseRequest


def test_segments_concatenate_to_the_plain_encoding():
    random = np.random.default_rng(0)
    sizes = (5 << 20, 3, 0, (4 << 20) + 1)
    entries = [Entry("x:0", "", 0, "uint8", (size,), memoryview(random.bytes(size))) for size in sizes]
    batch = Batch(
        7, [EntryBatch(entries), Notice("code", "text"), EntryBatch(entries[:1])], PauseRequest("tensor", 0)
    )
    encoded = encode_batch(batch)
    assert b"".join(encoded.segments) == msgspec.msgpack.encode(batch)
    assert encoded.byte_count == len(msgspec.msgpack.encode(batch))
    assert encoded.segments[1].obj is entries[0].data.obj
