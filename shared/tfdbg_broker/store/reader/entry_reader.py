"""Converts index rows to entry descriptions and values, or raises the reason that a value is missing."""

import math
from typing import NamedTuple

import numpy as np

from tfdbg_broker.common import tensors
from tfdbg_broker.common.tensors import Array, Shape
from tfdbg_broker.health import COUNT_FIELDS, NOT_OBSERVED, get_counts, get_statistics
from tfdbg_broker.proto.events import Health
from tfdbg_broker.store.errors import ShapesDiffer, ValueNotKept
from tfdbg_broker.store.format.schema import OVER_BUDGET, Form, Span, Watch
from tfdbg_broker.store.io.chunk_reader import ChunkReader, find_equal_ranges
from tfdbg_broker.store.reader.catalog import Catalog
from tfdbg_broker.store.reader.indexing import Key, compute_indexed_shape
from tfdbg_broker.store.reader.tables import Columns, EntryIndex, is_in_spans
from tfdbg_broker.store.reader.value_reader import ValueLocation, check_location, read_values, view_value
from tfdbg_broker.store.reader.value_states import VALUE_STATE_TEXTS, ValueState

_MAX_LISTED_RANGES = 5
_UNOBSERVED_COUNTS = (NOT_OBSERVED,) * len(COUNT_FIELDS)


class EntryInfo(NamedTuple):
    """The description of one entry, without its value."""

    row: int
    watch: Watch
    run: int
    dtype: str
    shape: Shape
    health: Health | None  # None when nothing was observed, as for strings
    state: ValueState
    inferred: bool


class EntryReader:
    """Reads `rows` of the index. Errors name them by `timeline_positions` if given, or else by row."""

    def __init__(
        self,
        chunks: ChunkReader,
        catalog: Catalog,
        index: EntryIndex,
        evicted: tuple[Span, ...],
        rows: Array,
        timeline_positions: Array | None = None,
    ) -> None:
        self._chunks = chunks
        self._catalog = catalog
        self._index = index
        self._evicted = evicted
        self._rows = rows
        self._timeline_positions = timeline_positions
        self._columns: Columns = index.select_rows(rows)

    def describe_entries(self) -> list[EntryInfo]:
        """Return the description of each entry."""
        watches, forms = self._catalog.watches, self._catalog.forms
        healths = map(
            Health._make, zip(*(self._columns[name].tolist() for name in Health._fields), strict=True)
        )
        columns = (self._columns[name].tolist() for name in ("watch", "run", "form", "inferred"))
        return [
            EntryInfo(
                row,
                watches[watch],
                run,
                forms[form].dtype,
                forms[form].shape,
                _get_observed_health(health),
                state,
                inferred,
            )
            for row, watch, run, form, inferred, health, state in zip(
                self._rows.tolist(), *columns, healths, self._compute_states().tolist(), strict=True
            )
        ]

    def check_readable(self, key: Key) -> Form:
        """Return the form of `value[key]`, after checking that all values are stored and can be stacked."""
        missing = np.flatnonzero((self._columns["storage"] < 0) | is_in_spans(self._rows, self._evicted))
        if len(missing):
            states = self._compute_states()
            missing = missing[states[missing] == states[missing[0]]]
            tensor, reason = (
                self._get_watch(missing[0]).tensor,
                VALUE_STATE_TEXTS[states[missing[0]]].predicate,
            )
            raise ValueNotKept(f"the value of {tensor} at {self._format_entries(missing)} {reason}")
        form_ids = self._columns["form"]
        distinct_ids = form_ids[:1] if (form_ids == form_ids[0]).all() else np.unique(form_ids)
        ids_by_result: dict[Form, list[int]] = {}
        for form_id in distinct_ids.tolist():
            form = self._catalog.forms[form_id]
            ids_by_result.setdefault(Form(form.dtype, compute_indexed_shape(form.shape, key)), []).append(
                form_id
            )
        if len(ids_by_result) > 1:
            examples = "; ".join(
                f"{form.dtype}{list(form.shape)} at "
                + self._format_entries(np.flatnonzero(np.isin(form_ids, matching_ids)))
                for form, matching_ids in list(ids_by_result.items())[:3]
            )
            property_name = "shapes" if len({form.shape for form in ids_by_result}) > 1 else "dtypes"
            tensor = self._get_watch(0).tensor
            raise ShapesDiffer(
                f"the entries of {tensor} cannot be stacked, since their {property_name} differ: "
                f"{examples}{'; and more' * (len(ids_by_result) > 3)}. Select one entry, or a common slice"
            )
        return next(iter(ids_by_result))

    def read(self, key: Key) -> Array:
        """Return `value[key]` for each entry, stacked along a new first axis."""
        form = self.check_readable(key)
        locations = self.locate_values() if math.prod(form.shape) else []
        if len(locations) == 1:
            return read_values(self._chunks, locations[0][1], key)
        result = np.empty((len(self._rows), *form.shape), tensors.get_numpy_dtype(form.dtype))
        for positions, location in locations:
            result[positions] = read_values(self._chunks, location, key)
        return result

    def read_view(self) -> Array:
        """Return the whole value of the single entry. Do not keep it: it may map a file."""
        if not math.prod(self.check_readable(()).shape):
            return self.read(())[0, ...]
        [(_, location)] = self.locate_values()
        check_location(self._chunks, location)
        return view_value(self._chunks, location, 0)

    def locate_values(self) -> list[tuple[Array, ValueLocation]]:
        """Group the entries by array and form, and return each group's positions and location.

        All values must be stored and non-empty.
        """
        storage, form, offsets = (self._columns[name] for name in ("storage", "form", "offset"))
        labels = form.astype(np.int64) << 1 | storage & 1
        if self._timeline_positions is None:  # a timeline's entries all have one watch
            labels |= self._columns["watch"].astype(np.int64) << 32
        order = np.argsort(labels, kind="stable")
        locations = []
        for start, stop in find_equal_ranges(labels[order]):
            positions, first = order[start:stop], order[start]
            spec = self._catalog.get_array_spec(self._get_watch(first).id, int(storage[first]))
            location = ValueLocation(spec, self._catalog.forms[form[first]], offsets[positions], None)
            if location.form.dtype in tensors.TEXT_DTYPES:
                location = location._replace(sizes=self._columns["size"][positions])
            locations.append((positions, location))
        return locations

    def _compute_states(self) -> Array:
        storage = self._columns["storage"]
        states = np.full(len(storage), "kept", object)
        states[is_in_spans(self._rows, self._evicted)] = "evicted"
        states[storage < 0] = "not_kept"
        states[storage == OVER_BUDGET] = "evicted"
        states[~self._columns["initialized"]] = "uninitialized"
        return states

    def _get_watch(self, position: int) -> Watch:
        if self._timeline_positions is None:
            return self._catalog.watches[int(self._columns["watch"][position])]
        return self._catalog.watches[int(self._index.take("watch", self._rows[:1])[0])]

    def _format_entries(self, positions: Array) -> str:
        nouns = ("row", "rows") if self._timeline_positions is None else ("entry", "entries")
        numbers = self._rows if self._timeline_positions is None else self._timeline_positions
        runs = self._columns["run"][positions]
        return f"{_format_ranges(numbers[positions], *nouns)} ({_format_ranges(runs, 'run', 'runs')})"


def _get_observed_health(health: Health) -> Health | None:
    is_unobserved = get_counts(health) == _UNOBSERVED_COUNTS and all(map(math.isnan, get_statistics(health)))
    return None if is_unobserved else health


def _format_ranges(numbers: Array, singular: str, plural: str) -> str:
    """Format `numbers` as ranges after the noun `singular` or `plural`, such as `entries 0 to 4, 9`."""
    numbers = np.unique(numbers)
    spans = find_equal_ranges(numbers - np.arange(len(numbers)))
    parts = [
        f"{numbers[start]}" if stop - start == 1 else f"{numbers[start]} to {numbers[stop - 1]}"
        for start, stop in spans[:_MAX_LISTED_RANGES]
    ]
    remainder = (
        f" and {len(numbers) - spans[_MAX_LISTED_RANGES][0]:,} more"
        if len(spans) > _MAX_LISTED_RANGES
        else ""
    )
    return f"{singular if len(numbers) == 1 else plural} {', '.join(parts)}{remainder}"
