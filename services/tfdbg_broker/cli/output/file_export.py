"""Writes a selection as .npy, .npz or .csv in batches, so that a history need not fit in memory."""

import csv
import io
import math
import unicodedata
import zipfile
from collections.abc import Callable, Iterator
from typing import IO

import numpy as np
from numpy.lib import format as npy

from tfdbg_broker.cli.options.selection import TensorSelection
from tfdbg_broker.common import limits, strict_json
from tfdbg_broker.common.numpy_export import to_portable_array
from tfdbg_broker.common.tensors import TEXT_DTYPES, Array
from tfdbg_broker.proto.events import Health

_BATCH_ELEMENTS = 4 * limits.MIB
_BATCH_CELLS = 64 * limits.KIB


def write_npy(selection: TensorSelection, file: IO[bytes]) -> None:
    """Write the values of `selection` to `file` in `.npy` format."""
    # Strings need one width across all entries, so they are read in one batch.
    if not selection.is_range or selection.timeline.dtype in TEXT_DTYPES:
        npy.write_array(file, to_portable_array(selection.read()), allow_pickle=False)
        return
    for batch_index, values in enumerate(map(to_portable_array, _iter_batches(selection))):
        if batch_index == 0:
            shape = (len(selection.times), *values.shape[1:])
            header = {"descr": npy.dtype_to_descr(values.dtype), "fortran_order": False, "shape": shape}
            npy.write_array_header_1_0(file, header)
        file.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)


def write_npz(selection: TensorSelection, file: IO[bytes]) -> None:
    """Write the values of `selection` to `file`, with the run and the whole-tensor health of each entry."""
    health = {field: selection.timeline.health[field][selection.times] for field in Health._fields}
    with zipfile.ZipFile(file, "w") as archive:
        with archive.open("values.npy", "w", force_zip64=True) as member:
            write_npy(selection, member)
        for name, column in ({"runs": selection.runs} | health).items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, column, allow_pickle=False)


def write_csv(selection: TensorSelection, file: IO[bytes]) -> None:
    """Write `selection` to `file` as CSV.

    A single value of rank 2 or less is a bare grid. Anything else has a header and index columns.
    """
    text = io.TextIOWrapper(file, encoding="utf-8", newline="")
    writer = csv.writer(text)
    if not selection.is_range and (value := selection.read()).ndim <= 2:
        writer.writerows(_iter_csv_rows(value if value.ndim == 2 else value.reshape(-1, 1)))
    else:
        runs = iter(selection.runs.tolist())
        for batch_index, values in enumerate(
            _iter_batches(selection) if selection.is_range else [value[None]]
        ):
            outer_shape, width = values.shape[1:-1], values.shape[-1] if values.ndim > 1 else 1
            if batch_index == 0:
                columns = range(width) if values.ndim > 1 else ["value"]
                writer.writerow(["run", *(f"axis{axis}" for axis in range(len(outer_shape))), *columns])
            lines = _iter_csv_rows(values.reshape(len(values) * math.prod(outer_shape), width))
            indexes = list(np.ndindex(outer_shape))
            for run in (next(runs) for _ in range(len(values))):
                writer.writerows([run, *index, *next(lines)] for index in indexes)
    text.detach()  # flushes, and leaves `file` open for the caller


def _iter_batches(selection: TensorSelection) -> Iterator[Array]:
    timeline, times = selection.timeline, selection.times
    timeline.check_index((selection.time, *selection.index))
    (shape,) = selection.get_sliced_shapes()
    step = int(times[1] - times[0]) if len(times) > 1 else 1
    batch_size = max(1, _BATCH_ELEMENTS // max(1, math.prod(shape)))
    for start in range(0, len(times), batch_size):
        batch = times[start : start + batch_size]
        stop = int(batch[-1]) + step
        yield timeline[int(batch[0]) : stop if stop >= 0 else None : step, *selection.index]


def _iter_csv_rows(grid: Array) -> Iterator[list[str]]:
    batch_size = max(1, _BATCH_CELLS // max(1, grid.shape[1]))
    for start in range(0, len(grid), batch_size):
        block = grid[start : start + batch_size]
        if block.dtype == object:
            yield from ([_format_text_cell(element) for element in line] for line in block)
        else:
            yield from to_portable_array(block).astype(str).tolist()


def _format_text_cell(element: bytes) -> str:
    """Decode `element`, and prefix an apostrophe if a spreadsheet would evaluate it as a formula."""
    text = strict_json.decode_string_element(element)
    first_char = unicodedata.normalize(
        "NFKC", text.lstrip()[:1]
    )  # some spreadsheets accept full-width signs too
    is_formula = first_char in ("=", "+", "-", "@") or text.startswith(("\t", "\r", "\n"))
    return f"'{text}" if is_formula else text


WRITERS: dict[str, Callable[[TensorSelection, IO[bytes]], None]] = {
    ".npy": write_npy,
    ".npz": write_npz,
    ".csv": write_csv,
}
