"""The baseline: a debug server that opens a stock client's gates and discards every message.

It prints three addresses. The first opens no gate, the second streams every tensor, and the third receives
every tensor in lock-step.
"""

import asyncio
import sys

import grpc
import uvloop

from tfdbg_broker.ingest.grpc_server import SERVER_OPTIONS
from tfdbg_broker.stock.events import GraphChunk, parse_event
from tfdbg_broker.stock.gates import READ_ONLY, READ_WRITE, encode_gate_changes, get_gate_key
from tfdbg_broker.stock.graph.partition import Partition

SUMMARY_TAG = 0x2A  # after the 9 bytes of wall_time
CHUNK_BYTES = 4_096_000


def build_handler(state):
    async def send_events(requests, context):
        chunks = []
        while isinstance(data := await context.read(), bytes):
            if data[9] == SUMMARY_TAG:
                if state == READ_WRITE and (len(data) < CHUNK_BYTES or is_last_chunk(parse_event(data))):
                    await context.write(b"")
            elif isinstance(chunk := parse_event(data), GraphChunk):
                chunks.append(chunk.data)
                if is_last_chunk(chunk):
                    gates = Partition(b"".join(chunks)).gates if state else []
                    await context.write(encode_gate_changes((get_gate_key(gate), state) for gate in gates))
                    chunks = []
            else:
                await context.write(b"")

    async def ignore_request(request, context):
        return b""

    methods = dict.fromkeys(
        ("SendTracebacks", "SendSourceFiles"), grpc.unary_unary_rpc_method_handler(ignore_request)
    )
    methods["SendEvents"] = grpc.stream_stream_rpc_method_handler(send_events)
    return grpc.method_handlers_generic_handler("tensorflow.EventListener", methods)


def is_last_chunk(chunk):
    return chunk.index == chunk.count - 1


async def main():
    servers = [
        grpc.aio.server(options=SERVER_OPTIONS, handlers=[build_handler(state)])
        for state in (None, READ_ONLY, READ_WRITE)
    ]
    ports = [server.add_insecure_port("127.0.0.1:0") for server in servers]
    for server in servers:
        await server.start()
    print(*(f"127.0.0.1:{port}" for port in ports), flush=True)
    await asyncio.to_thread(sys.stdin.read)
    for server in servers:
        await server.stop(0)


if __name__ == "__main__":
    uvloop.run(main())
