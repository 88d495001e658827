"""Queries over a recording's index. Each scans one chunk at a time and reads only the columns it needs.

A field is a column of the index (`schema.TABLES["index"]`) or one of these:

- `row`: the entry's row number.
- `uncounted`: whether the entry is an initialized floating-point tensor whose infinities were not counted.
"""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from tfdbg_broker.common.tensors import Array
from tfdbg_broker.health import NOT_OBSERVED
from tfdbg_broker.health.conditions import NONFINITE, Condition
from tfdbg_broker.store.format import schema
from tfdbg_broker.store.reader.snapshot import RecordingSnapshot

WatchIds = Collection[int] | Array

_FIELD_DTYPES = schema.TABLES["index"] | {"row": "int64", "uncounted": "bool"}


def select_entries(
    recording: RecordingSnapshot,
    fields: Sequence[str],
    *,
    watches: WatchIds | None = None,
    nonfinite: bool = False,
    start: int = 0,
    stop: int | None = None,
    by_run: bool = False,
) -> tuple[Array, ...]:
    """Return one array for each of `fields`, over the selected entries of `recording`.

    The entries are those in rows `start` to `stop`, restricted to the ids in `watches` if given, and with
    `nonfinite` to those that contain NaN or infinity. They are in execution order. `by_run` sorts them
    stably by run, which differs only where entries arrived after a later run had started.
    """
    names = list(dict.fromkeys([*fields, "run"] if by_run else fields))
    blocks = [
        tuple(np.empty(0, _FIELD_DTYPES[name]) for name in names),
        *iter_entries(recording, names, watches=watches, nonfinite=nonfinite, start=start, stop=stop),
    ]
    columns = dict(zip(names, map(np.concatenate, zip(*blocks, strict=True)), strict=True))
    if by_run and (columns["run"][1:] < columns["run"][:-1]).any():
        order = np.argsort(columns["run"], kind="stable")
        return tuple(columns[name][order] for name in fields)
    return tuple(columns[name] for name in fields)


def iter_entries(
    recording: RecordingSnapshot,
    fields: Sequence[str],
    *,
    watches: WatchIds | None = None,
    nonfinite: bool = False,
    start: int = 0,
    stop: int | None = None,
) -> Iterator[tuple[Array, ...]]:
    """Yield the result of `select_entries` in non-empty blocks, in execution order and in bounded memory.

    `recording`, `fields`, `watches`, `nonfinite`, `start` and `stop` are as for that function.
    """
    if watches is None and not nonfinite:
        for block in recording.index.iter_blocks(start, stop):
            yield tuple(_read_field(recording, name, *block, None) for name in fields)
        return
    condition = NONFINITE if nonfinite else None
    for first, end, offsets in _iter_matches(recording, condition, watches, start, stop, backwards=False):
        yield tuple(_read_field(recording, name, first, end, offsets) for name in fields)


def find_row(
    recording: RecordingSnapshot,
    *,
    condition: Condition | None = None,
    watches: WatchIds | None = None,
    start: int = 0,
    stop: int | None = None,
    backwards: bool = False,
) -> int | None:
    """Return the first match in `recording` from row `start` to `stop`, the last with `backwards`, or None.

    A row matches if it belongs to one of `watches` and its health meets `condition`, where each is given.
    The name pattern of `condition` is not applied: `Recording.find` converts it to `watches`.
    """
    for first, _, offsets in _iter_matches(recording, condition, watches, start, stop, backwards):
        return first + int(offsets[-1 if backwards else 0])
    return None


def find_first_rows(recording: RecordingSnapshot, *, nonfinite: bool = False) -> Array:
    """Return each watch's first row in `recording`, or its first non-finite row with `nonfinite`.

    -1 means none.
    """
    first_rows = np.full(recording.watch_count, -1)
    is_unseen = np.ones(recording.watch_count, bool)
    condition = NONFINITE if nonfinite else None
    for first, end, offsets in _iter_matches(recording, condition, None, 0, None, backwards=False):
        watches = recording.index.read_block("watch", first, end, offsets)
        # Most rows repeat a watch, and filtering them out is cheaper than sorting them.
        candidates = np.flatnonzero(is_unseen.take(watches))
        new_watches, positions = np.unique(watches[candidates], return_index=True)
        first_rows[new_watches] = first + offsets[candidates[positions]]
        is_unseen[new_watches] = False
        if not is_unseen.any():
            break
    return first_rows


def find_observed_runs(recording: RecordingSnapshot, *, start: int = 0) -> Array:
    """Return a mask of the runs of `recording` that have an entry with a NaN count from row `start` on."""
    is_observed = np.zeros(recording.run_count, bool)
    for first, end in recording.index.iter_blocks(start):
        block = recording.index.view_window(first, end)
        is_observed[recording.index.read_block("run", first, end, block["nan"] >= 0)] = True
    return is_observed


def find_unmeasured(recording: RecordingSnapshot, rows: Array) -> Array:
    """Return a mask of the `rows` of `recording` that may contain an uncounted NaN or infinity."""
    index = recording.index
    mask: Array = index.take("pos_inf", rows) == NOT_OBSERVED  # no client counts infinities without NaN
    if mask.any():
        mask &= _get_float_form_mask(recording)[index.take("form", rows)] & index.take("initialized", rows)
        mask &= ~index.take("bad", rows)
    return mask


def count_unmeasured(recording: RecordingSnapshot) -> Array:
    """Return the number of entries that `find_unmeasured` selects in each watch of `recording`."""
    counts = np.zeros(recording.watch_count, np.int64)
    for start, stop in recording.index.iter_blocks():
        rows = start + np.flatnonzero(recording.index.view_window(start, stop)["pos_inf"] == NOT_OBSERVED)
        if len(rows):
            watches = recording.index.take("watch", rows[find_unmeasured(recording, rows)])
            counts += np.bincount(watches, minlength=len(counts))
    return counts


def _iter_matches(
    recording: RecordingSnapshot,
    condition: Condition | None,
    watches: WatchIds | None,
    start: int,
    stop: int | None,
    backwards: bool,
) -> Iterator[tuple[int, int, Array]]:
    """Yield the bounds of each block that has matching rows, and the offsets of those rows in the block.

    `recording`, `condition`, `watches`, `start` and `stop` select rows as for `find_row`. With `backwards`,
    the last block comes first.
    """
    index, is_selected = recording.index, None
    if watches is not None:
        watch_ids = watches if isinstance(watches, np.ndarray) else list(watches)
        is_selected = np.isin(np.arange(recording.watch_count), watch_ids)
        if not is_selected.any():
            return
    for first, end in index.iter_blocks(start, stop, backwards):
        if condition is not None:
            block = index.view_window(first, end)
            is_precomputed = condition.text.partition(" ")[0] == NONFINITE.text
            offsets = np.flatnonzero(block["bad"] if is_precomputed else condition.compute_mask(block))
            if is_selected is not None and len(offsets):
                offsets = offsets[is_selected.take(index.read_block("watch", first, end, offsets))]
        elif is_selected is not None:
            offsets = np.flatnonzero(is_selected.take(index.read_block("watch", first, end, slice(None))))
        else:
            offsets = np.arange(end - first)
        if len(offsets):
            yield first, end, offsets


def _read_field(
    recording: RecordingSnapshot, name: str, start: int, stop: int, offsets: Array | None
) -> Array:
    """Return the field `name` of `recording` at `offsets` in the block from `start` to `stop`.

    If `offsets` is None, return it for all rows of the block.
    """
    if name == "row":
        return np.arange(start, stop) if offsets is None else start + offsets
    if name == "uncounted":
        mask: Array = _read_field(recording, "pos_inf", start, stop, offsets) == NOT_OBSERVED
        if mask.any():
            mask &= _read_field(recording, "initialized", start, stop, offsets)
            mask &= _get_float_form_mask(recording)[_read_field(recording, "form", start, stop, offsets)]
        return mask
    if offsets is None:
        return recording.index.read(name, start, stop)
    return recording.index.read_block(name, start, stop, offsets)


def _get_float_form_mask(recording: RecordingSnapshot) -> Array:
    return np.array(["float" in form.dtype or "complex" in form.dtype for form in recording.forms], bool)
