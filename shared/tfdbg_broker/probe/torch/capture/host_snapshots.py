"""Snapshots of tensors in host memory."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

import numpy as np

from tfdbg_broker import health
from tfdbg_broker.common import limits, tensors
from tfdbg_broker.common.tensors import Array
from tfdbg_broker.probe.torch.capture import device_health
from tfdbg_broker.probe.torch.capture.storage_access import (
    MAX_EXPANDED_BYTES,
    READ_ERRORS,
    disable_observation,
    transfer_to_host,
    view_buffer,
    view_host_storage,
)
from tfdbg_broker.probe.torch.tensors.layout import Layout
from tfdbg_broker.probe.torch.tensors.snapshot import TensorSnapshot
from tfdbg_broker.probe.torch.tensors.storage_state import StorageState


class PackedSnapshot(TensorSnapshot, eq=False, gc=False, kw_only=True):
    """The raw bytes of a small, dense host tensor, which is the common case."""

    data: bytes

    @property
    def has_copy(self) -> bool:
        """Always true: the bytes are copied at construction."""
        return True

    def capture_value(self) -> None:
        """Do nothing, since the value is already copied."""

    def capture_health(self) -> None:
        """Measure the health of the copy."""
        if self.health_row is None:
            self.health_row = _compute_health_row(view_buffer(self.data, 0, self.layout))

    def drop_copy(self) -> None:
        """Do nothing, since the copy is small."""

    def take_array(self, may_read_storage: bool) -> Array:
        """Return a view of the copy. It always exists, so `may_read_storage` has no effect."""
        return view_buffer(self.data, 0, self.layout)

    def count_nonfinite(self) -> tuple[int, int]:
        """Return the counts of NaN and infinity, measuring the health first if necessary."""
        self.capture_health()
        return super().count_nonfinite()

    @classmethod
    def compute_health_table(cls, snapshots: Sequence[Self], may_read_storage: bool) -> Array:
        """Return a health row for each of `snapshots`, with one kernel call per layout.

        Each has a copy, so `may_read_storage` has no effect.
        """
        table = np.empty((len(snapshots), len(health.FIELDS)))
        indices_by_layout: defaultdict[Layout, list[int]] = defaultdict(list)
        for index, snapshot in enumerate(snapshots):
            indices_by_layout[snapshot.layout].append(index)
        for layout, indices in indices_by_layout.items():
            data = b"".join([snapshots[index].data for index in indices])
            elements = np.frombuffer(data, tensors.get_numpy_dtype(layout.name))
            table[indices] = health.compute_row_health(elements.reshape(len(indices), -1))
        return table


class HostSnapshot(TensorSnapshot, eq=False, gc=False, kw_only=True):
    """Any other host tensor. It is read on demand, for as long as `storage` is at `version`."""

    storage: StorageState
    version: int
    copy: Array | None = None

    @property
    def has_copy(self) -> bool:
        """Whether the value is captured."""
        return self.copy is not None

    def capture_value(self) -> None:
        """Copy the value into an array. A sparse tensor is converted to a dense one."""
        layout = self.layout
        if self.copy is not None or layout.nbytes > limits.TENSOR_BYTES:
            return
        with suppress(*READ_ERRORS):
            if (holder := self.storage.get_readable_holder(layout, self.version)) is None:
                return
            if layout.strides is not None:
                if layout.nbytes <= max(MAX_EXPANDED_BYTES, layout.end - layout.start):
                    self.copy = view_host_storage(holder, layout).copy()
            elif layout.nbytes <= MAX_EXPANDED_BYTES:
                with disable_observation():
                    self.copy = transfer_to_host(holder.to_dense())
            self.nbytes = 0 if self.copy is None else layout.nbytes

    def capture_health(self) -> None:
        """Measure the health of the copy, or else of the storage in place."""
        if self.health_row is not None:
            return
        with suppress(*READ_ERRORS):
            if self.copy is not None:
                self.health_row = _compute_health_row(self.copy)
            elif (holder := self.storage.get_readable_holder(self.layout, self.version)) is None:
                return
            elif self.layout.strides is not None:
                self.health_row = _compute_health_row(view_host_storage(holder, self.layout))
            else:
                with disable_observation():
                    self.health_row = device_health.fetch_health([device_health.measure_sparse(holder)])[0]

    def drop_copy(self) -> None:
        """Release the copy of a large tensor."""
        if not self.is_small:
            self.copy = None

    def take_array(self, may_read_storage: bool) -> Array | None:
        """Return the copy, which is made now if `may_read_storage`, and release it if it is large."""
        if may_read_storage:
            self.capture_value()
        array = self.copy
        self.drop_copy()
        return array

    def count_nonfinite(self) -> tuple[int, int]:
        """Return the counts of NaN and infinity, measuring the health first if necessary."""
        self.capture_health()
        return super().count_nonfinite()

    @classmethod
    def compute_health_table(cls, snapshots: Sequence[Self], may_read_storage: bool) -> Array:
        """Return a health row for each of `snapshots`, measuring all unmeasured copies together.

        A snapshot with no copy and no health is measured only if `may_read_storage`.
        """
        table = np.tile(np.array(health.UNOBSERVED), (len(snapshots), 1))
        copies: dict[int, Array] = {}
        for index, snapshot in enumerate(snapshots):
            copy = snapshot.copy
            if snapshot.health_row is None and copy is not None:
                copies[index] = copy
                continue
            if may_read_storage:
                snapshot.capture_health()
            if snapshot.health_row is not None:
                table[index] = snapshot.health_row
        if copies:
            table[list(copies)] = health.compute_health_table(list(copies.values()))
        return table


def _compute_health_row(array: Array) -> Array:
    """Return the health of `array`, measuring the elements of a broadcast axis only once."""
    distinct = array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]
    row = np.array(health.compute_health(distinct), np.float64)
    row[health.COUNT_COLUMNS] *= array.size // max(distinct.size, 1)
    return row
