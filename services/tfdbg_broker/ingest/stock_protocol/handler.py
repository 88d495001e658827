"""The gRPC handlers of the three methods of `tensorflow.EventListener`."""

import asyncio
from collections.abc import Callable

import grpc

from tfdbg_broker.errors import UserError
from tfdbg_broker.ingest.handler_context import HandlerContext
from tfdbg_broker.ingest.peer_process import Peer
from tfdbg_broker.ingest.reply_writer import CallContext, ReplyWriter
from tfdbg_broker.ingest.stock_protocol.client_state import StockClientState
from tfdbg_broker.ingest.stock_protocol.deferred_messages import DeferredMessages
from tfdbg_broker.ingest.stock_protocol.resolver import StockClientResolver
from tfdbg_broker.ingest.stock_protocol.stream import StockStream
from tfdbg_broker.proto.events import SourceFile, Stacks
from tfdbg_broker.stock.events import GraphChunk, MalformedMessage, RunMetadata, TensorChunk
from tfdbg_broker.stock.reassembly import Reassembler
from tfdbg_broker.stock.template_parser import is_small_tensor
from tfdbg_broker.stock.tracebacks import parse_sources, parse_stacks

SERVICE = "tensorflow.EventListener"
_LOCAL_JOB = "/job:localhost/"
_MAX_EARLY_GRAPHS = 1024  # one for each device


def build_stock_handler(
    handler_context: HandlerContext, resolver: StockClientResolver, port: int
) -> grpc.GenericRpcHandler:
    """Build the handler for `port`. All ports share `handler_context` and `resolver`."""

    async def send_events(requests: object, context: CallContext) -> None:
        peer = handler_context.peer_finder.find_peer(context.peer(), port)
        await _EventCall(handler_context, resolver, peer, context).serve_call()

    async def receive_code(
        parser: Callable[[bytes], list[Stacks] | list[SourceFile]], data: bytes, address: str
    ) -> bytes:
        peer = handler_context.peer_finder.find_peer(address, port)
        try:
            resolver.add_code(peer, await handler_context.run_parser(parser, data))
        except UserError as error:
            resolver.resolve_unidentified_stream(peer).client.record_skip(error)
        return b""

    async def send_tracebacks(request: bytes, context: CallContext) -> bytes:
        return await receive_code(lambda data: [parse_stacks(data)], request, context.peer())

    async def send_source_files(request: bytes, context: CallContext) -> bytes:
        return await receive_code(parse_sources, request, context.peer())

    methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
        "SendEvents": grpc.stream_stream_rpc_method_handler(send_events),
        "SendTracebacks": grpc.unary_unary_rpc_method_handler(send_tracebacks),
        "SendSourceFiles": grpc.unary_unary_rpc_method_handler(send_source_files),
    }
    return grpc.method_handlers_generic_handler(SERVICE, methods)


class _EventCall:
    """One `SendEvents` call. It identifies the client, and then passes each message to a `StockStream`."""

    def __init__(
        self, handler_context: HandlerContext, resolver: StockClientResolver, peer: Peer, context: CallContext
    ) -> None:
        self._handler_context = handler_context
        self._resolver = resolver
        self._peer = peer
        self._context = context
        self._replies = ReplyWriter(context)
        self._reassembler = Reassembler(handler_context.quota, handler_context.history.arena.allocate)
        self._deferred = DeferredMessages(self._handle_deferred)
        self._stream: StockStream | None = None
        self._early_graphs: list[bytes] = []  # of a run that has not started yet
        self._early_errors: list[object] = []  # from before the client was identified

    async def serve_call(self) -> None:
        """Handle the call's messages until it ends."""
        complete = False
        try:
            await self._read_messages()
            complete = await self._finish_call()
        finally:
            self._replies.close()
            if self._stream is None and (partial_count := self._reassembler.close()):
                self._bind_unidentified_stream().client.record_skip(
                    "the stream ended in the middle of a graph", partial_count
                )
            if self._stream is None and self._early_errors:
                self._bind_unidentified_stream()
            if self._stream:
                # The client's run returns when this call has, so it need not wait for deferred tensors.
                asyncio.get_running_loop().call_soon(self._close_stream, self._stream, complete)

    def _close_stream(self, stream: StockStream, complete: bool) -> None:
        self._deferred.flush()
        stream.close(complete=complete)

    async def _read_messages(self) -> None:
        read, history = self._context.read, self._handler_context.history
        while isinstance(data := await read(), bytes):
            if self._stream and self._stream.may_defer and is_small_tensor(data):
                self._deferred.defer_message(data)
            else:
                self._deferred.flush()
                message = self._handler_context.template_parser.parse(data)
                if isinstance(message, TensorChunk):
                    (self._stream or self._bind_unidentified_stream()).handle_tensor(message)
                elif isinstance(message, RunMetadata):
                    await self._handle_run_metadata(message)
                elif isinstance(message, GraphChunk):
                    await self._handle_graph_chunk(message)
                else:
                    self._handle_malformed(message)
            if history.is_full:
                await self._handler_context.wait_for_capacity(self._stream.client if self._stream else None)

    def _handle_deferred(self, data: bytes) -> None:
        assert self._stream
        message = self._handler_context.template_parser.parse(data)
        if isinstance(message, TensorChunk):
            self._stream.handle_tensor(message)
        else:
            self._record_skip(
                message.problem
                if isinstance(message, MalformedMessage)
                else "an event has more than one payload"
            )

    async def _finish_call(self) -> bool:
        """Wait until the client may continue, send the final reply, and return whether it was written."""
        stream = self._stream
        if stream:
            if not stream.may_end_deferred:
                self._deferred.flush()
            done = asyncio.Event()
            stream.on_done = done.set
            stream.handle_half_close()
            await done.wait()
        if self._handler_context.ports_closed:
            # A run that began before the ports closed would fail. One that finds them closed only waits.
            await asyncio.shield(self._handler_context.ports_closed)
        # Even an empty reply is sent, since a killed client can look like one that finished its run.
        self._replies.send(stream.build_final_reply() if stream else b"")
        return await self._replies.flush()

    async def _handle_run_metadata(self, metadata: RunMetadata) -> None:
        graphs, self._early_graphs = self._early_graphs, []
        stream = self._stream or self._bind_stream(
            self._resolver.resolve_run(self._peer, metadata, has_graphs=bool(graphs))
        )
        added = [await self._add_graph(stream.client_state, graph) for graph in graphs]
        stream.handle_run_start(metadata, [graph for graph in added if graph is not None])

    async def _handle_graph_chunk(self, chunk: GraphChunk) -> None:
        graph = None
        try:
            graph = self._reassembler.add_graph(chunk)
            if len(self._early_graphs) >= _MAX_EARLY_GRAPHS:
                graph = None
                raise UserError(f"more than {_MAX_EARLY_GRAPHS} were received for one run")
        except UserError as error:
            self._record_skip(f"a graph: {error}")
        if 0 <= chunk.index < chunk.count - 1:
            return
        if graph is None or not (stream := self._get_cluster_stream(chunk.device)):
            self._early_graphs += [] if graph is None else [graph]
            self._add_pending_reply()
        elif (added := await self._add_graph(stream.client_state, graph)) is not None:
            stream.handle_graph(added)
        else:
            stream.add_pending_reply()

    def _get_cluster_stream(self, device: str) -> StockStream | None:
        """Return the stream if the graph of `device` is a cluster's, which no run metadata follows."""
        stream = self._stream
        if stream and not stream.is_task:
            return stream if stream.client_state.awaits_graphs else None
        if stream is None and (device.startswith(_LOCAL_JOB) or not device.startswith("/job:")):
            return None
        client_state = self._resolver.resolve_task(self._peer)
        if stream and stream.client_state is not client_state:
            stream.move_to(client_state)
        return stream or self._bind_stream(client_state)

    async def _add_graph(self, client_state: StockClientState, graph: bytes) -> str | None:
        try:
            return client_state.add_graph(
                await self._handler_context.run_parser(client_state.partitions.add_partition, graph)
            )
        except UserError as error:
            self._record_skip(f"a graph: {error}")
            return None

    def _handle_malformed(self, message: MalformedMessage) -> None:
        if self._stream:
            self._stream.handle_malformed(message)
        else:
            self._record_skip(message.problem)
            self._add_pending_reply()

    def _record_skip(self, error: str) -> None:
        if self._stream is None and len(self._early_errors) < _MAX_EARLY_GRAPHS:
            self._early_errors.append(error)
        else:
            (self._stream or self._bind_unidentified_stream()).client.record_skip(error)

    def _add_pending_reply(self) -> None:
        if self._stream:
            self._stream.add_pending_reply()
        else:
            self._replies.send(b"")

    def _bind_unidentified_stream(self) -> StockStream:
        return self._bind_stream(self._resolver.resolve_unidentified_stream(self._peer))

    def _bind_stream(self, client_state: StockClientState) -> StockStream:
        same_clock = self._peer.process is not None
        self._stream = StockStream(client_state, self._reassembler, self._replies.send, same_clock=same_clock)
        for error in self._early_errors:
            client_state.client.record_skip(error)
        return self._stream
