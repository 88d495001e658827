"""The gRPC handler of the probe service's only method."""

import asyncio
import contextlib
import hmac
import secrets
from urllib.parse import unquote

import grpc
import msgspec

from tfdbg_broker.bus.channel import encode
from tfdbg_broker.common import limits
from tfdbg_broker.errors import UserError
from tfdbg_broker.ingest.handler_context import HandlerContext
from tfdbg_broker.ingest.probe_protocol.resolver import ProbeResolver
from tfdbg_broker.ingest.probe_protocol.stream import ProbeStream
from tfdbg_broker.ingest.reply_writer import CallContext, ReplyWriter
from tfdbg_broker.proto import probe as wire
from tfdbg_broker.proto.authentication import NONCE_BYTES, compute_broker_proof, compute_probe_proof

_decode_message = msgspec.msgpack.Decoder(wire.FromProbe).decode
_DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def build_probe_handler(
    handler_context: HandlerContext, resolver: ProbeResolver, port: int, token: str
) -> grpc.GenericRpcHandler:
    """Build the handler for `port`, which requires `token` unless that is empty.

    All ports share `handler_context` and `resolver`.
    """

    async def serve_probe(requests: object, context: CallContext) -> None:
        try:
            handshake = await _run_handshake(context, port, token)
        except (asyncio.CancelledError, grpc.aio.InternalError):
            return  # the probe disconnected, as it does when it cannot authenticate this broker
        probe = resolver.resolve_probe(
            handler_context.peer_finder.find_peer(context.peer(), port), handshake.opened
        )
        if handshake.run_count:
            probe.client.stop_controller.cancel_start_pause()
        replies = ReplyWriter(context)
        call = asyncio.current_task()
        assert call is not None
        stream = ProbeStream(
            probe, handler_context.history, lambda message: replies.send(encode(message)), call.cancel
        )
        assembler = _FragmentAssembler(handler_context)
        try:
            while isinstance(data := await context.read(), bytes):
                try:
                    if batches := assembler.add_message(data):
                        stream.receive_batches(batches)
                except UserError as error:
                    probe.client.record_skip(error)
                    # Otherwise the probe would wait indefinitely for this batch's acknowledgement.
                    await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
                if handler_context.history.is_full:
                    await handler_context.wait_for_capacity(probe.client)
        except asyncio.CancelledError:
            pass  # either side disconnected, and gRPC requires the call to end normally
        finally:
            assembler.clear()
            replies.close()
            if handler_context.history.is_full and stream.is_active:
                stream.report_unread_batches()
            stream.close()

    method: grpc.RpcMethodHandler[bytes, bytes] = grpc.stream_stream_rpc_method_handler(serve_probe)
    return grpc.method_handlers_generic_handler(wire.SERVICE, {wire.METHOD: method})


async def _run_handshake(context: CallContext, port: int, token: str) -> wire.Handshake:
    """Run the handshake of the call `context` on `port`, and abort the call unless it proves `token`."""
    data = await context.read()
    version = (await _decode_handshake(context, data, wire.VersionHeader)).version
    if version != wire.VERSION:
        reason = (
            f"the probe uses protocol version {version} and the broker uses version {wire.VERSION}; "
            "install the same tfdbg-broker on both sides"
        )
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, reason)
    challenge = await _decode_handshake(context, data, wire.Challenge)
    nonce, address = secrets.token_bytes(NONCE_BYTES), unquote(context.peer()).partition(":")[2]
    proof = compute_broker_proof(token, challenge.nonce, address, port)
    await context.write(encode(wire.ChallengeResponse(nonce, address, port, proof)))
    handshake = await _decode_handshake(context, await context.read(), wire.Handshake)
    if token and not hmac.compare_digest(handshake.proof, compute_probe_proof(token, challenge.nonce, nonce)):
        reason = "its token is missing or wrong; set TFDBG_BROKER_PROBE_TOKEN to the broker's"
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, reason)
    if handshake.opened.client == "stock":
        await context.abort(
            grpc.StatusCode.FAILED_PRECONDITION, "a probe cannot have the client type 'stock'"
        )
    return handshake


async def _decode_handshake[T](context: CallContext, data: object, message_type: type[T]) -> T:
    """Decode `data` as `message_type`, or abort the call `context`."""
    message = None
    if isinstance(data, bytes) and len(data) <= 16 * limits.NAME_CHARS:
        with contextlib.suppress(*_DECODE_ERRORS):
            message = msgspec.msgpack.decode(data, type=message_type)
    if message is None:
        reason = f"the handshake is not that of probe protocol version {wire.VERSION}"
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, reason)
    return message


class _FragmentAssembler:
    """Reassembles a fragmented batch, within the memory quota."""

    def __init__(self, handler_context: HandlerContext) -> None:
        self._quota = handler_context.quota
        self._data = bytearray()

    def add_message(self, data: bytes) -> list[wire.Batch]:
        """Decode the message `data`, and return the batches that it completes."""
        try:
            message = _decode_message(data)
            if isinstance(message, wire.BatchFragment):
                size = message.data.nbytes
                if size > self._quota.free_bytes or len(self._data) + size > limits.TENSOR_BYTES + limits.GIB:
                    raise UserError(
                        f"a tensor is larger than the limit of {limits.TENSOR_BYTES // limits.GIB} GiB"
                    )
                self._quota.free_bytes -= size
                self._data += message.data
                if not message.last:
                    return []
                message = _decode_message(self.clear())
        except _DECODE_ERRORS as error:
            raise UserError(f"a batch cannot be decoded ({str(error)[:200]})") from None
        if isinstance(message, wire.BatchGroup):
            return message.batches
        if not isinstance(message, wire.Batch):
            raise UserError(f"expected a batch after the handshake, but received {type(message).__name__}")
        return [message]

    def clear(self) -> bytearray:
        """Return the buffered fragments, and release their quota."""
        data, self._data = self._data, bytearray()
        self._quota.free_bytes += len(data)
        return data
