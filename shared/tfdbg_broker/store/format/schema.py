"""The paths, columns and records of the store format, which docs/store-format.md specifies.

Every log, column and value sequence of a recording is an append-only byte stream, split into the chunk
files of one Zarr array.
"""

import math
import re
from collections.abc import Sequence
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from tfdbg_broker.common import limits, tensors
from tfdbg_broker.common.tensors import Shape
from tfdbg_broker.health import COUNT_FIELDS, STATISTIC_FIELDS
from tfdbg_broker.proto.events import (
    GraphPart,
    Notice,
    Position,
    RecordingClosed,
    RecordingOpened,
    RunKind,
    Stacks,
)
from tfdbg_broker.store.format.versions import FORMAT_KEY, FORMAT_VERSION

METADATA = "zarr.json"
RECORDINGS = "recordings"
WATCHES = "watches"
TRASH_PREFIX = ".deleted-"  # of a directory under `recordings` that is being deleted
RECORDING_ID = re.compile(r"[0-9A-Za-z][0-9A-Za-z_-]{0,99}")

LOG_CHUNK_BYTES = limits.MIB
TABLE_CHUNK_ROWS = 1 << 18
# Larger chunks stay uncompressed, so that a slice of one is quick to read.
MAX_COMPRESSED_CHUNK_BYTES = 256 * limits.MIB

# The values of the index's `storage` column. The first two are the storage kinds of a watch's arrays.
STACKED, FLAT, NOT_KEPT, OVER_BUDGET = 0, 1, -1, -2

LOGS = ("catalog", "graphs", "sources", "exceptions")
TABLES: dict[str, dict[str, str]] = {
    "index": {
        **dict.fromkeys(("watch", "run", "form"), "int32"),
        **dict.fromkeys(("initialized", "inferred", "bad"), "bool"),
        **dict.fromkeys(COUNT_FIELDS, "int64"),
        **dict.fromkeys(STATISTIC_FIELDS, "float64"),
        "storage": "int8",
        "offset": "int64",
        "size": "int64",
    },
    "runs": {"started": "float64", "kind": "int32", "first_row": "int64"},
    "run_updates": {"run": "int32", "ended": "float64", "kind": "int32", "complete": "bool"},
    "reports": {"series": "int32", "run": "int32", "value": "float64"},
}

Count = Annotated[int, Meta(ge=0, le=2**50)]
TableChunkRows = Annotated[int, Meta(ge=1, le=TABLE_CHUNK_ROWS)]
Span = tuple[Count, Count]  # a half-open range: start and stop


class ArraySpec:
    """The layout of a Zarr array that grows along its first axis.

    `shape` is the shape of one row. `piece_prefix` starts the paths of the array's pieces.
    """

    __slots__ = (
        "_key_suffix",
        "chunk_bytes",
        "chunk_rows",
        "dtype",
        "path",
        "piece_prefix",
        "row_bytes",
        "shape",
    )

    def __init__(self, path: str, dtype: str, shape: Shape, chunk_rows: int, piece_prefix: str = "") -> None:
        self.path, self.dtype, self.shape, self.chunk_rows = path, dtype, shape, chunk_rows
        self.piece_prefix = piece_prefix
        self.row_bytes: int = max(tensors.get_numpy_dtype(dtype).itemsize * math.prod(shape), 1)
        self.chunk_bytes = self.row_bytes * chunk_rows
        self._key_suffix = ".0" * len(shape)

    def get_chunk_key(self, chunk: int, compressed: bool = False) -> str:
        """Return the file key of `chunk`. It differs if `compressed`, so compaction can keep both files."""
        return f"{self.path}/{'' if compressed else 'c.'}{chunk}{self._key_suffix}"

    def count_chunks(self, length: int) -> int:
        """Return the number of chunks in an array of `length` bytes."""
        return -(-length // self.chunk_bytes)

    def get_chunk_size(self, chunk: int, length: int) -> int:
        """Return the number of data bytes in `chunk` of an array of `length` bytes."""
        return min(length - chunk * self.chunk_bytes, self.chunk_bytes)

    def get_piece_spec(self, first_chunk: int) -> "ArraySpec":
        """Return the piece that holds the chunk range starting at `first_chunk`, renumbered from 0."""
        return ArraySpec(f"{self.piece_prefix}-{first_chunk}", self.dtype, self.shape, self.chunk_rows)


class Watch(Struct, tag="watch", frozen=True, gc=False):
    """One tensor on one device, observed by one debug op. `id` is its index among the watches."""

    id: int
    tensor: str
    device: str
    debug_op: str


class Form(Struct, tag="form", frozen=True, gc=False):
    """The dtype and shape of a value."""

    dtype: str
    shape: Shape

    @property
    def nbytes(self) -> int:
        """The size of one value in bytes, which is a lower bound for strings."""
        return math.prod(self.shape) * tensors.get_numpy_dtype(self.dtype).itemsize


class StorageRecord(Struct, tag="storage", frozen=True, gc=False):
    """Declares one of a watch's two value arrays: stacked values of one form, or any others concatenated."""

    watch: Count
    form: Count | None  # None for the flat array
    chunk_rows: Annotated[int, Meta(ge=1, le=16 * limits.MIB)]

    @property
    def kind(self) -> int:
        """The storage kind, `STACKED` or `FLAT`."""
        return FLAT if self.form is None else STACKED


class PiecesRecord(Struct, tag="pieces", frozen=True, gc=False):
    """The chunk ranges that a value array is split into. Replaces an earlier record for the same array."""

    watch: Count
    storage: int
    chunks: tuple[Span, ...] | None  # None when the pieces were merged back into the original array


class KindRecord(Struct, tag="kind", frozen=True):
    """Declares a run kind, which the `kind` columns refer to by index."""

    kind: RunKind


class SeriesName(Struct, tag="series", frozen=True):
    """Declares a reported series, which the `series` column refers to by index."""

    scope: str
    name: str


CatalogRecord = Watch | Form | StorageRecord | PiecesRecord | KindRecord | SeriesName | Notice
GraphRecord = GraphPart | Stacks


class Manifest(Struct, frozen=True):
    """A recording's Zarr attributes. Replacing them is the commit: readers ignore data beyond `lengths`."""

    opened: RecordingOpened
    table_chunk_rows: TableChunkRows
    packed_tables: bool  # full table chunks are compressed during recording
    format: int = msgspec.field(default=FORMAT_VERSION, name=FORMAT_KEY)
    version: Count = 0
    closed: RecordingClosed | None = None
    position: Position = Position()
    lengths: dict[str, Count] = {}  # rows of each table, bytes of each log
    watches: Count = 0
    value_bytes: Count = 0
    lag: Count = 0  # the maximum distance in rows from the next run's first row to a run's late entries
    evicted: tuple[Span, ...] = ()  # index rows whose values were evicted under the disk budget
    sealed: bool = False  # finalized: every array's metadata shows its full length
    compacting: bool = False  # compaction has started, so nothing can be appended
    compacted: bool = False

    def get_length(self, name: str) -> int:
        """Return the committed row count of the table `name`, or byte count of the log `name`."""
        return self.lengths.get(name, 0)


def build_log_spec(name: str) -> ArraySpec:
    """Return the array of the log `name`."""
    return ArraySpec(name, "uint8", (), LOG_CHUNK_BYTES)


def build_column_spec(table: str, column: str, chunk_rows: int) -> ArraySpec:
    """Return the array of `column` in `table`, with `chunk_rows` rows in each chunk."""
    return ArraySpec(f"{table}/{column}", TABLES[table][column], (), chunk_rows)


def build_value_spec(storage: StorageRecord, forms: Sequence[Form]) -> ArraySpec:
    """Return the value array that `storage` declares. `forms` are the recording's forms."""
    path = get_value_path(storage.watch, storage.kind)
    if storage.form is None:
        return ArraySpec(path, "uint8", (), storage.chunk_rows, path)
    form = forms[storage.form]
    dtype = form.dtype.removeprefix("q")
    if dtype not in tensors.NUMPY_DTYPES:  # Zarr has no such type, so the array holds the raw bits
        dtype = f"uint{8 * tensors.get_numpy_dtype(form.dtype).itemsize}"
    return ArraySpec(path, dtype, form.shape, storage.chunk_rows, f"{get_parts_path(storage.watch)}/stacked")


def get_parts_path(watch: int) -> str:
    """Return the path of the group that holds the flat array and the pieces of `watch`."""
    return f"{WATCHES}/{watch}-parts"


def get_value_path(watch: int, kind: int) -> str:
    """Return the path of the value array of `watch` that has the storage kind `kind`."""
    return f"{WATCHES}/{watch}" if kind == STACKED else f"{get_parts_path(watch)}/flat"


def get_manifest_key(recording_id: str) -> str:
    """Return the key of the manifest of `recording_id`, relative to the store."""
    return f"{RECORDINGS}/{recording_id}/{METADATA}"
