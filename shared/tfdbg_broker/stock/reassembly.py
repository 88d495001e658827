"""Reassembles chunked graphs and tensors, within a memory quota."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from tfdbg_broker.common import limits, tensors
from tfdbg_broker.errors import UserError
from tfdbg_broker.stock.events import GraphChunk, TensorChunk
from tfdbg_broker.stock.tensors import Payload, build_payload, get_dtype_name

Allocate = Callable[[int], memoryview]

_MAX_PARTIAL_MESSAGES = 1024  # per stream; a client has at most one for each thread
_BYTES_PER_STRING = 48  # Python's memory overhead, even for an empty string


class InvalidChunk(UserError):
    """A chunk is invalid, so its tensor or graph is skipped.

    Later chunks of it are dropped without another error.
    """


@dataclass
class MemoryQuota:
    """The bytes available to incomplete tensors and graphs, shared by all streams."""

    free_bytes: int = limits.UNFINISHED_BYTES


@dataclass
class _PartialMessage:
    header: Hashable  # must be equal in all chunks
    next_index: int = 0
    reserved_bytes: int = 0
    buffer: memoryview | None = None  # the final buffer of a numeric tensor, which avoids a second copy
    filled_bytes: int = 0
    fragments: list[bytes] = field(default_factory=list)
    failed: bool = False


class Reassembler:
    """Reassembles the chunks of one stream. `allocate` returns the buffer for a chunked numeric tensor."""

    def __init__(self, quota: MemoryQuota, allocate: Allocate) -> None:
        self._quota = quota
        self._allocate = allocate
        self._partial_messages: dict[Hashable, _PartialMessage] = {}

    @property
    def is_waiting(self) -> bool:
        """Whether any tensor or graph is incomplete."""
        return bool(self._partial_messages)

    def add_tensor(self, chunk: TensorChunk) -> Payload | None:
        """Add `chunk`, and return its tensor if that is now complete.

        Raises UserError if the tensor must be skipped.
        """
        if chunk.count == 1 and chunk.index == 0:
            return build_payload(get_dtype_name(chunk.dtype), chunk.shape, chunk.content, chunk.strings)
        key, header = (chunk.key, chunk.device, chunk.time), (chunk.dtype, chunk.shape)
        completed = self._add_chunk(key, header, chunk, lambda partial: self._append_tensor(partial, chunk))
        if completed is None:
            return None
        dtype = get_dtype_name(chunk.dtype)
        if completed.buffer is not None:
            tensors.validate_tensor(dtype, chunk.shape, completed.buffer[: completed.filled_bytes])
            return Payload(dtype, chunk.shape, completed.buffer)
        if dtype == "string":
            return build_payload(dtype, chunk.shape, memoryview(b""), completed.fragments)
        return build_payload(dtype, chunk.shape, memoryview(b"".join(completed.fragments)))

    def add_graph(self, chunk: GraphChunk) -> bytes | None:
        """Add `chunk`, and return its serialized GraphDef if that is now complete.

        Raises UserError if the graph must be skipped.
        """

        def append_chunk(partial: _PartialMessage) -> None:
            self._reserve_bytes(partial, len(chunk.data), limits.GRAPH_BYTES)
            partial.fragments.append(chunk.data)

        completed = self._add_chunk(chunk.key, None, chunk, append_chunk)
        return None if completed is None else b"".join(completed.fragments)

    def close(self) -> int:
        """Discard the incomplete messages, and return how many of them had not already been rejected."""
        truncated_count = sum(not partial.failed for partial in self._partial_messages.values())
        for partial in self._partial_messages.values():
            self._release_bytes(partial)
        self._partial_messages.clear()
        return truncated_count

    def _add_chunk(
        self,
        key: Hashable,
        header: Hashable,
        chunk: GraphChunk | TensorChunk,
        append_chunk: Callable[[_PartialMessage], None],
    ) -> _PartialMessage | None:
        if not 0 <= chunk.index < chunk.count:
            raise InvalidChunk(f"chunk index {chunk.index} is out of range for chunk count {chunk.count}")
        if key not in self._partial_messages and len(self._partial_messages) >= _MAX_PARTIAL_MESSAGES:
            raise InvalidChunk(
                f"the limit of {_MAX_PARTIAL_MESSAGES} incomplete tensors per stream is reached"
            )
        partial = self._partial_messages.setdefault(key, _PartialMessage((header, chunk.count)))
        is_last = chunk.index == chunk.count - 1
        try:
            if not partial.failed:
                if (chunk.index, (header, chunk.count)) != (partial.next_index, partial.header):
                    raise InvalidChunk(
                        f"chunk {chunk.index} of {chunk.count} is out of order or has a different header"
                    )
                append_chunk(partial)
                partial.next_index += 1
        except UserError:
            self._release_bytes(partial)
            self._partial_messages[key] = _PartialMessage(None, failed=True)
            raise
        finally:
            if is_last:
                self._release_bytes(partial)
                del self._partial_messages[key]
        return partial if is_last and not partial.failed else None

    def _append_tensor(self, partial: _PartialMessage, chunk: TensorChunk) -> None:
        dtype = get_dtype_name(chunk.dtype)
        if dtype in tensors.TEXT_DTYPES:
            fragments = list(chunk.strings) if dtype == "string" else [bytes(chunk.content)]
            self._reserve_bytes(
                partial, sum(map(len, fragments)) + _BYTES_PER_STRING * len(fragments), limits.TENSOR_BYTES
            )
            partial.fragments += fragments
            return
        if partial.buffer is None:
            size = tensors.count_elements(chunk.shape) * tensors.get_numpy_dtype(dtype).itemsize
            self._reserve_bytes(partial, size, limits.TENSOR_BYTES)
            partial.buffer = self._allocate(size)
        end = partial.filled_bytes + len(chunk.content)
        if end > len(partial.buffer):
            raise InvalidChunk(
                f"data length exceeds the {len(partial.buffer)} bytes of {dtype}{list(chunk.shape)}"
            )
        partial.buffer[partial.filled_bytes : end] = chunk.content
        partial.filled_bytes = end

    def _reserve_bytes(self, partial: _PartialMessage, size: int, limit: int) -> None:
        if (total_bytes := partial.reserved_bytes + size) > limit:
            raise InvalidChunk(f"{total_bytes:,} bytes is larger than the limit of {limit // limits.GIB} GiB")
        if size > self._quota.free_bytes:
            raise InvalidChunk(
                f"the limit of {limits.UNFINISHED_BYTES // limits.GIB} GiB of incomplete messages is reached"
            )
        partial.reserved_bytes += size
        self._quota.free_bytes -= size

    def _release_bytes(self, partial: _PartialMessage) -> None:
        self._quota.free_bytes += partial.reserved_bytes
        partial.reserved_bytes = 0
