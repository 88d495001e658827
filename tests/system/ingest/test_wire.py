"""The debugger port under invalid, oversized and concurrent input."""

import contextlib

import grpc
import pytest

from tests.support import wire
from tests.support.broker import Broker, wait_until
from tfdbg_broker.common import limits
from tfdbg_broker.proto import tfdbg_pb2
from tfdbg_broker.store import open_store

INVALID_TENSORS = {
    "data length is 4 bytes; expected 8": wire.build_tensor_event("y", b"1234", [2]),
    "unknown dtype": wire.build_tensor_event("y", b"1234", [1], dtype=99),
    "chunk index 5 is out of range for chunk count 2": wire.build_tensor_event(
        "y", b"1234", [1], index=5, count=2
    ),
    "chunk 1 of 2 is out of order": wire.build_tensor_event("y", b"1234", [2], index=1, count=2),
    "impossible shape": wire.build_tensor_event("y", b"1234", [-1]),
    "rank 40 is above the limit": wire.build_tensor_event("y", b"1234", [1] * 40),
    "received 1 elements; expected 3": wire.build_tensor_event("y", b"", [3], wire.STRING, strings=[b"one"]),
    "not a TensorFlow event": b"\xff\xff\xff",
}


def begin_run(stream, *names):
    stream.send_and_read_reply(wire.build_graph_event(*names))
    return stream.send_and_read_reply(wire.build_run_event())


def wait_for_recording(broker):
    """Return the only recording of `broker`, once its first run has ended."""
    store = open_store(broker.store)

    def find_ended_recording():
        return next(
            (recording for recording in store.recordings if recording.run_count and recording.run(0).ended),
            None,
        )

    return wait_until(find_ended_recording, "the run to be stored")


def test_invalid_input_is_skipped_counted_and_answered(tmp_path):
    with Broker(tmp_path, "--break-on", "nan") as broker, wire.EventStream(broker.address) as stream:
        debugger = broker.connect()
        assert begin_run(stream, "y").changes[-1].state == tfdbg_pb2.EventReply.READ_WRITE
        store = open_store(broker.store)
        for count, (cause, message) in enumerate(INVALID_TENSORS.items(), start=1):
            stream.send_and_read_reply(message)
            stream.send(wire.build_floats_event("y", float("nan"), count))
            stop = debugger.wait(60)
            [notice] = store.recordings[0].notices
            assert (stop.value[1], notice.count) == (count, count)
            assert cause in notice.text
            stop.resume()
            stream.read_reply()
        assert len(stream.finish()) == 1
        assert (
            len(wait_for_recording(broker)["y:0"]) == debugger.state.counters.skipped == len(INVALID_TENSORS)
        )


def test_disconnect_inside_chunked_tensor_stores_no_partial_value(tmp_path):
    with Broker(tmp_path, "--break-on", "nan in ^y", "--record") as broker:
        with wire.EventStream(broker.address) as stream:
            begin_run(stream, "x", "y")
            stream.send(wire.build_tensor_event("x", b"1234", [2], count=2))
            stream.send_and_read_reply(wire.build_floats_event("y", 1))
        recording = wait_for_recording(broker)
        assert (recording.tensors, recording.run(0).complete) == (["y:0"], False)
        assert "in the middle of a tensor" in recording.notices[0].text


def test_100_mb_traceback_is_stored_and_oversized_message_is_refused(tmp_path):
    log = tfdbg_pb2.OpLog(id_to_string={1: "/home/user/train.py", 2: "main"})
    frames = [tfdbg_pb2.CodeDef.Trace(lineno=line, file_id=1, function_id=2) for line in range(1, 1001)]
    stack = tfdbg_pb2.CodeDef(traces=[frame.SerializeToString() for frame in frames]).SerializeToString()
    for name in ["y", *map(str, range(12_000))]:
        log.log_entries.add(name=name, code_def=stack)
    message = tfdbg_pb2.CallTraceback(graph_traceback=log).SerializeToString()
    assert len(message) > 100e6

    with Broker(tmp_path, "--record") as broker, wire.EventStream(broker.address) as stream:
        with pytest.raises(grpc.RpcError, match="larger than max"):
            wire.call_method(broker.address, "SendTracebacks", bytes(limits.MESSAGE_BYTES + 1))
        wire.call_method(broker.address, "SendTracebacks", message)
        begin_run(stream, "y")
        stream.finish()
        [stacks] = wait_for_recording(broker).stacks
        assert stacks.frames[stacks.stacks[stacks.nodes["y"]][-1]].line == 1000


def test_50_paused_clients_do_not_block_another(tmp_path):
    ports = ["--debugger-port", 0] * 50
    with Broker(tmp_path, "--break-on", "nan", *ports) as broker, contextlib.ExitStack() as stack:
        debugger = broker.connect()
        *paused, free = (stack.enter_context(wire.EventStream(address)) for address in broker.addresses)
        for index, stream in enumerate(paused):
            begin_run(stream, "y")
            stream.send(wire.build_floats_event("y", float("nan"), index))
        wait_until(lambda: len(debugger.stops) == 50, "all to pause")

        begin_run(free, "y")
        free.send_and_read_reply(wire.build_floats_event("y", 1))
        free.finish()
        assert sorted(stop.value[1] for stop in debugger.stops) == list(range(50))
        for stop in debugger.stops:
            index = int(stop.value[1])
            stop.resume()
            paused[index].read_reply()
