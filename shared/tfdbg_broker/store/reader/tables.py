"""Reads columnar tables: the index, the runs, the run updates and the reports."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tfdbg_broker.common.tensors import Array
from tfdbg_broker.proto.events import Health
from tfdbg_broker.store.errors import BadIndex
from tfdbg_broker.store.format import schema
from tfdbg_broker.store.format.schema import Span
from tfdbg_broker.store.io.chunk_reader import ChunkReader

Rows = Sequence[int] | Array


class Columns(Mapping[str, Array]):
    """A mapping of the column `names` to arrays, each of which `load` reads at its first access."""

    def __init__(self, names: Sequence[str], load: Callable[[str], Array]) -> None:
        self._names = names
        self._load = load
        self._loaded: dict[str, Array] = {}

    def __getitem__(self, name: str) -> Array:
        if name not in self._names:
            raise KeyError(f"no column {name!r}; there are {', '.join(self._names)}")
        if name not in self._loaded:
            self._loaded[name] = self._load(name)
        return self._loaded[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<columns {', '.join(self._names)}>"


class ChunkSelection(NamedTuple):
    """The selected rows of one chunk, computed once for all columns."""

    start: int
    stop: int
    rows: Array | slice  # relative to `start`
    result_indices: Array | slice


def _group_by_chunk(rows: Array, chunk_rows: int) -> list[ChunkSelection]:
    """Split `rows` into one selection for each chunk of `chunk_rows` rows, in ascending order."""
    if len(rows) == 1:
        return [ChunkSelection(int(rows[0]), int(rows[0]) + 1, slice(None), slice(None))]
    order = None if (rows[1:] >= rows[:-1]).all() else np.argsort(rows)
    rows = rows if order is None else rows[order]
    selections, first = [], 0
    while first < len(rows):
        start = int(rows[first])
        end = int(np.searchsorted(rows, start - start % chunk_rows + chunk_rows))
        offsets, result_range = rows[first:end] - start, slice(first, end)
        selections.append(
            ChunkSelection(
                start,
                start + int(offsets[-1]) + 1,
                offsets,
                result_range if order is None else order[result_range],
            )
        )
        first = end
    return selections


class Column:
    """One column, shared by all snapshots. For a column of ids, `get_id_limit` returns their upper bound."""

    def __init__(
        self, chunks: ChunkReader, spec: schema.ArraySpec, get_id_limit: Callable[[], int] | None
    ) -> None:
        self._chunks = chunks
        self._spec = spec
        self._get_id_limit = get_id_limit
        self.chunk_rows = spec.chunk_rows
        self._dtype = np.dtype(spec.dtype)
        self._loaded = self._buffer = np.empty(0, self._dtype)
        self._lock = threading.Lock()

    def _validate_ids(self, values: Array) -> Array:
        if self._get_id_limit and len(values) and values.view(np.uint32).max() >= self._get_id_limit():
            raise self._chunks.build_damage_error(f"{self._spec.path} contains an id that is out of range")
        return values

    def read_all(self, length: int) -> Array:
        """Return the first `length` values as a read-only array, which stays cached."""
        with self._lock:
            loaded_count = len(self._loaded)
            if length > loaded_count:
                if length > len(self._buffer):
                    self._buffer = self._chunks.allocate_array(max(length, 2 * loaded_count), self._dtype)
                    self._buffer[:loaded_count] = self._loaded
                added = self._buffer[loaded_count:length]
                self._chunks.read_into(self._spec, loaded_count * added.itemsize, added.view(np.uint8))
                self._validate_ids(added)
                self._loaded = self._buffer[:length]
                self._loaded.flags.writeable = False
            return self._loaded[:length]

    def read_view(self, start: int, stop: int) -> Array:
        """Return rows `start` to `stop` without validation. Do not keep them: they may map a file."""
        if stop <= len(self._loaded):
            return self._loaded[start:stop]
        size = self._dtype.itemsize
        return self._chunks.read_view(self._spec, start * size, stop * size).view(self._dtype)

    def read(self, start: int, stop: int) -> Array:
        """Return the validated values in rows `start` to `stop`."""
        if stop <= len(self._loaded):
            return self._loaded[start:stop]
        size = self._dtype.itemsize
        return self._validate_ids(self._chunks.read(self._spec, start * size, stop * size).view(self._dtype))

    def read_block(self, start: int, stop: int, offsets: Array | slice) -> Array:
        """Return the validated values at `offsets` in rows `start` to `stop`. A slice gives a view."""
        return self._validate_ids(self.read_view(start, stop)[offsets])

    def take(self, selections: list[ChunkSelection], count: int) -> Array:
        """Return the validated values of `selections`, which have `count` rows in total."""
        values = np.empty(count, self._dtype)

        def copy_selection(selection: ChunkSelection) -> None:
            values[selection.result_indices] = self.read_view(selection.start, selection.stop)[selection.rows]

        self._chunks.backend.run_for_each(copy_selection, selections)
        return self._validate_ids(values)


class Table:
    """A table as of one commit, so its length never changes."""

    def __init__(self, columns: dict[str, Column], length: int) -> None:
        self._columns = columns
        self._length = length
        self._chunk_rows = next(iter(columns.values())).chunk_rows

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, name: str) -> Array:
        """Return the whole column `name`, which then stays in memory."""
        return self._columns[name].read_all(self._length)

    def keys(self) -> list[str]:
        """Return the column names."""
        return list(self._columns)

    def read(self, name: str, start: int, stop: int) -> Array:
        """Return rows `start` to `stop` of the column `name`, clipped as a slice is."""
        start, stop, _ = slice(start, stop).indices(self._length)
        return self._columns[name].read(start, max(start, stop))

    def take(self, name: str, rows: Rows) -> Array:
        """Return the column `name` at `rows`."""
        return self.select_rows(rows)[name]

    def read_window(self, start: int, stop: int) -> Columns:
        """Return rows `start` to `stop` of every column, each read at its first access."""
        return Columns(self.keys(), lambda name: self.read(name, start, stop))

    def view_window(self, start: int, stop: int) -> Columns:
        """Return `read_window(start, stop)` without copying or validation. Do not keep its arrays."""
        return Columns(self.keys(), lambda name: self._columns[name].read_view(start, stop))

    def read_block(self, name: str, start: int, stop: int, offsets: Array | slice) -> Array:
        """Return the column `name` at `offsets` in the block from `start` to `stop`, with its ids validated.

        An index array or a mask gives a copy. A slice gives a view, which must not be kept.
        """
        return self._columns[name].read_block(start, stop, offsets)

    def iter_blocks(self, start: int = 0, stop: int | None = None, backwards: bool = False) -> Iterator[Span]:
        """Split rows `start` to `stop` into ranges within one chunk each, descending if `backwards`."""
        start, stop, _ = slice(start, stop).indices(self._length)
        size = self._chunk_rows
        chunk_starts = range(start - start % size, stop if start < stop else 0, size)
        return (
            (max(first, start), min(first + size, stop)) for first in chunk_starts[:: -1 if backwards else 1]
        )

    def select_rows(self, rows: Rows) -> Columns:
        """Return `rows` of every column, each read at its first access."""
        rows = np.asarray(rows, np.int64)
        if not len(rows):
            return self.read_window(0, 0)
        selections = _group_by_chunk(rows, self._chunk_rows)
        self.check_row(selections[0].start)
        self.check_row(selections[-1].stop - 1)
        return Columns(self.keys(), lambda name: self._columns[name].take(selections, len(rows)))

    def check_row(self, row: int) -> None:
        """Raise `BadIndex` unless the table has `row`."""
        if not 0 <= row < self._length:
            raise BadIndex(f"there is no row {row}: the recording has {self._length:,}")


class EntryIndex(Table):
    """The table with one row for each entry, in execution order."""

    def __init__(self, columns: dict[str, Column], length: int, evicted: tuple[Span, ...]) -> None:
        super().__init__(columns, length)
        self._evicted = evicted

    def get_kept_mask(self, rows: Rows) -> Array:
        """Return whether the value of each of `rows` can be read."""
        return np.asarray((self.take("storage", rows) >= 0) & ~is_in_spans(np.asarray(rows), self._evicted))

    def read_health(self, rows: Rows) -> Array:
        """Return a float64 matrix with the health of each of `rows`, in the field order of `Health`."""
        columns = self.select_rows(rows)
        return np.stack([columns[name] for name in Health._fields], axis=1, dtype=np.float64)

    def __repr__(self) -> str:
        return f"<index of {len(self):,} entries: {', '.join(self.keys())}>"


def is_in_spans(rows: Array, spans: Sequence[Span]) -> Array:
    """Return whether each of `rows` is in one of `spans`."""
    is_inside = np.zeros(len(rows), bool)
    for start, stop in spans:
        is_inside |= (rows >= start) & (rows < stop)
    return is_inside
