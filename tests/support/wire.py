"""A stock client's messages built directly, for input that TensorFlow never sends."""

import json
import queue

import grpc
import numpy as np

from tfdbg_broker.proto import tfdbg_pb2

DEVICE = "/job:localhost/replica:0/task:0/device:CPU:0"
FLOAT32, STRING = 1, 7


def build_graph_event(*names, gated=True):
    graph = tfdbg_pb2.GraphDef()
    for name in names:
        graph.node.add(name=name, op="Relu", device=DEVICE)
        graph.node.add(name=f"__copy_{name}_0", op="Copy", input=[name], device=DEVICE)
        debug_node = graph.node.add(
            name=f"__dbg_{name}:0_0_DebugIdentity",
            op="DebugIdentity",
            input=[f"__copy_{name}_0"],
            device=DEVICE,
        )
        debug_node.attr["tensor_name"].s = f"{name}:0".encode()
        debug_node.attr["gated_grpc"].b = gated
        debug_node.attr["T"].type = FLOAT32
    header = f"1,{DEVICE},1|0|1|".encode()
    return tfdbg_pb2.Event(graph_def=header + graph.SerializeToString()).SerializeToString()


def build_run_event(step=0):
    metadata = {"session_run_index": step + 1, "executor_step_index": step, "output_names": ["y:0"]}
    return tfdbg_pb2.Event(log_message={"message": json.dumps(metadata).encode()}).SerializeToString()


def build_tensor_event(name, content, shape, dtype=FLOAT32, index=0, count=1, strings=(), time=4e15):
    event = tfdbg_pb2.Event(wall_time=time)
    value = event.summary.value.add(node_name=f"{name}:0:DebugIdentity")
    label = {"device": DEVICE, "outputSlot": 0, "numChunks": count, "chunkIndex": index}
    value.metadata.plugin_data.content = json.dumps(label).encode()
    value.tensor.dtype, value.tensor.tensor_content = dtype, content
    value.tensor.string_val.extend(strings)
    for size in shape:
        value.tensor.tensor_shape.dim.add(size=size)
    return event.SerializeToString()


def build_floats_event(name, *numbers):
    return build_tensor_event(name, np.float32(numbers).tobytes(), [len(numbers)])


def open_channel(address):
    options = [("grpc.max_send_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]
    return grpc.insecure_channel(address, [*options, ("grpc.enable_http_proxy", 0)])


def call_method(address, method, message):
    with open_channel(address) as channel:
        return channel.unary_unary(f"/tensorflow.EventListener/{method}")(message, timeout=120)


class EventStream:
    def __init__(self, address):
        self._channel, self._outgoing = open_channel(address), queue.SimpleQueue()
        send_events = self._channel.stream_stream("/tensorflow.EventListener/SendEvents")
        self._replies = send_events(iter(self._outgoing.get, None), timeout=120)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._channel.close()
        self._outgoing.put(None)

    def send(self, *messages):
        for message in messages:
            self._outgoing.put(message)

    def read_reply(self):
        return tfdbg_pb2.EventReply.FromString(next(self._replies))

    def send_and_read_reply(self, message):
        self.send(message)
        return self.read_reply()

    def finish(self):
        """End the run, and return the remaining replies."""
        self._outgoing.put(None)
        return [tfdbg_pb2.EventReply.FromString(reply) for reply in self._replies]
