"""Computes health with PyTorch ops, for tensors on an accelerator. Only `fetch_health` waits for the device.

A measurement takes about thirty kernel launches at any size, so all but large tensors are measured in
batches.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from weakref import WeakValueDictionary

import numpy as np
import torch
from msgspec import Struct

from tfdbg_broker import health
from tfdbg_broker.common.tensors import Array
from tfdbg_broker.probe.torch.tensors.layout import SPARSE_LAYOUTS

CHUNK_ELEMENTS = 1 << 22  # per kernel, which bounds the temporary device memory
ROW_ELEMENTS = 1 << 12
_ZERO_COLUMN = health.FIELDS.index("zero")


class _StagingBuffer:
    """Tensor elements in fixed-width rows, until each row is replaced by its health."""

    def __init__(self, cells: torch.Tensor, used_rows: int) -> None:
        self.cells, self.used_rows, self.measured = cells, used_rows, False

    def compute_health(self) -> torch.Tensor:
        """Return the health of each used row, and release the elements."""
        if not self.measured:
            self.cells, self.measured = _measure_rows(self.cells[: self.used_rows]), True
        return self.cells


class Measurement(Struct):
    """One tensor's health, while it is still on the device."""

    rows: list[tuple[_StagingBuffer, range]]
    padding_count: int = 0  # the NaNs that pad its last row
    unstored_zeros: int = 0  # the implicit zeros of a sparse tensor


# By device, dtype and stream, since kernels are ordered only within one stream.
_open_buffers: WeakValueDictionary[tuple[object, ...], _StagingBuffer] = WeakValueDictionary()
_buffer_lock = threading.Lock()  # the timer thread measures buffers that the program's thread is filling


def measure_on_device(tensor: torch.Tensor) -> Measurement:
    """Enqueue the measurement of the current values of `tensor`. Later writes do not affect it."""
    if tensor.numel() <= CHUNK_ELEMENTS // 2:
        with _buffer_lock:
            return _stage_tensor(_convert_to_real(tensor))
    rows = []
    for chunk in map(_convert_to_real, _split_tensor(tensor)):
        buffer = _StagingBuffer(chunk.to(_get_exact_float_dtype(chunk)).reshape(1, -1), 1)
        buffer.compute_health()
        rows.append((buffer, range(1)))
    return Measurement(rows)


def measure_sparse(tensor: torch.Tensor) -> Measurement:
    """Enqueue the measurement of `tensor`, which has no plain storage. A sparse one is not densified."""
    if tensor.layout not in SPARSE_LAYOUTS:
        return measure_on_device(tensor.to_dense())
    stored = (tensor.coalesce() if tensor.layout is torch.sparse_coo else tensor).values()
    measurement = measure_on_device(stored)
    measurement.unstored_zeros = math.prod(tensor.shape) - stored.numel()
    return measurement


def fetch_health(measurements: Sequence[Measurement]) -> Array:
    """Return a health row for each of `measurements`, with one transfer from each device."""
    buffers_by_device: defaultdict[torch.device, list[_StagingBuffer]] = defaultdict(list)
    for buffer in dict.fromkeys(buffer for measurement in measurements for buffer, _ in measurement.rows):
        buffers_by_device[buffer.cells.device].append(buffer)
    tables: dict[_StagingBuffer, Array] = {}
    for device, buffers in buffers_by_device.items():
        with _buffer_lock:
            synchronize_device(device)
            on_host = torch.cat([buffer.compute_health() for buffer in buffers]).cpu()
            table = torch.Tensor.numpy(on_host)  # a call through the class bypasses the host read hook
        tables.update(
            zip(buffers, np.split(table, np.cumsum([buffer.used_rows for buffer in buffers])), strict=False)
        )
    partial_rows = [
        tables[buffer][rows.start : rows.stop]
        for measurement in measurements
        for buffer, rows in measurement.rows
    ]
    groups = [
        np.repeat(np.arange(len(measurements)), [_count_rows(measurement) for measurement in measurements])
    ]
    for index, measurement in enumerate(measurements):
        if measurement.unstored_zeros:
            partial_rows.append(np.eye(1, len(health.FIELDS), _ZERO_COLUMN) * measurement.unstored_zeros)
            groups.append(np.array([index]))
    result = health.combine_health_by_group(
        np.concatenate(partial_rows, dtype=np.float64), np.concatenate(groups), len(measurements)
    )
    result[:, health.NAN_COLUMN] -= [measurement.padding_count for measurement in measurements]
    return result


def synchronize_device(device: torch.device) -> None:
    """Wait for all streams of `device`, since a copy waits only for the current one."""
    if _has_streams(device):
        torch.accelerator.synchronize(device)


def _has_streams(device: torch.device) -> bool:
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and accelerator.type == device.type


def _count_rows(measurement: Measurement) -> int:
    return sum(len(rows) for _, rows in measurement.rows)


def _stage_tensor(tensor: torch.Tensor) -> Measurement:
    """Copy `tensor` into the open staging buffer of its device, dtype and stream."""
    device, dtype, size = tensor.device, _get_exact_float_dtype(tensor), tensor.numel()
    row_count = max(1, -(-size // ROW_ELEMENTS))
    key = (device, dtype, torch.accelerator.current_stream(device) if _has_streams(device) else None)
    buffer = _open_buffers.get(key)
    if buffer is None or buffer.measured or buffer.used_rows + row_count > len(buffer.cells):
        if buffer:
            buffer.compute_health()
        buffer = _open_buffers[key] = _StagingBuffer(
            torch.full((CHUNK_ELEMENTS // ROW_ELEMENTS, ROW_ELEMENTS), math.nan, dtype=dtype, device=device),
            0,
        )
    first_row, buffer.used_rows = buffer.used_rows, buffer.used_rows + row_count
    buffer.cells.view(-1)[first_row * ROW_ELEMENTS : first_row * ROW_ELEMENTS + size].view(
        tensor.shape
    ).copy_(tensor)
    return Measurement([(buffer, range(first_row, buffer.used_rows))], row_count * ROW_ELEMENTS - size)


def _split_tensor(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    if tensor.numel() <= CHUNK_ELEMENTS:
        yield tensor
        return
    # Split the outermost axis in memory, so that the chunks of a dense tensor are dense.
    axis = max(range(tensor.ndim), key=lambda axis: (tensor.shape[axis] > 1, tensor.stride(axis)))
    for part in torch.split(tensor, max(1, CHUNK_ELEMENTS * tensor.shape[axis] // tensor.numel()), axis):
        yield from _split_tensor(part)


def _get_widest_float_dtype(tensor: torch.Tensor) -> torch.dtype:
    return torch.float32 if tensor.is_mps else torch.float64  # Apple's GPUs have no float64


def _get_exact_float_dtype(tensor: torch.Tensor) -> torch.dtype:
    return (
        torch.float32
        if tensor.dtype is torch.float32 or tensor.itemsize < 4
        else _get_widest_float_dtype(tensor)
    )


def _convert_to_real(chunk: torch.Tensor) -> torch.Tensor:
    """Return `chunk`, or the magnitudes of a complex one with its NaNs and infinities preserved."""
    if not chunk.is_complex():
        return chunk
    wide_dtype = _get_widest_float_dtype(chunk)
    magnitude = torch.hypot(chunk.real.to(wide_dtype), chunk.imag.to(wide_dtype)).clamp(
        max=torch.finfo(wide_dtype).max
    )
    return torch.where(chunk.isnan(), math.nan, torch.where(chunk.isinf(), math.inf, magnitude))


def _measure_rows(values: torch.Tensor) -> torch.Tensor:
    """Return a health row for each row of the matrix `values`."""
    wide_dtype, inf = _get_widest_float_dtype(values), math.inf
    # Summing bools would first copy them as int64. Summing float16 needs no copy.
    flags = values.new_empty((6, *values.shape), dtype=torch.float16)
    torch.ne(values, values, out=flags[0])
    torch.eq(values, -inf, out=flags[1])
    torch.lt(values, 0, out=flags[2])
    torch.eq(values, 0, out=flags[3])
    torch.gt(values, 0, out=flags[4])
    torch.eq(values, inf, out=flags[5])
    counts = flags.sum(2, dtype=torch.float32).to(wide_dtype)
    del flags
    counts[2::2] -= counts[1::4]  # the infinities were counted as negative and positive too
    count = counts[2:5].sum(0)
    low = values.nan_to_num(inf, inf, inf).amin(1).to(wide_dtype)
    high = values.nan_to_num(-inf, -inf, -inf).amax(1).to(wide_dtype)
    # Scaled by a power of two near the largest value, squares neither overflow nor underflow.
    largest = torch.maximum(-low, high).clamp(min=torch.finfo(wide_dtype).tiny)
    scale = (largest.log2().floor() - 1).exp2()
    scaled = values.nan_to_num(math.nan, math.nan, math.nan) / scale[:, None]
    mean = (scaled.nansum(1) / count).clamp(low / scale, high / scale)
    std = (scaled.sub_(mean[:, None]).square_().nansum(1) / count).sqrt()
    statistics = torch.stack([low, high, mean * scale, std * scale]).where(count > 0, math.nan)
    return torch.cat([counts, statistics]).t()
