"""Snapshots of tensors on an accelerator. Capturing one never waits for the device."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Self

import numpy as np
import torch

from tfdbg_broker import health
from tfdbg_broker.common import limits
from tfdbg_broker.common.tensors import Array
from tfdbg_broker.probe.torch.capture import device_health
from tfdbg_broker.probe.torch.capture.device_health import Measurement
from tfdbg_broker.probe.torch.capture.storage_access import (
    MAX_EXPANDED_BYTES,
    READ_ERRORS,
    disable_observation,
    transfer_to_host,
    view_device_storage,
)
from tfdbg_broker.probe.torch.tensors.snapshot import TensorSnapshot
from tfdbg_broker.probe.torch.tensors.storage_state import StorageState


class DeviceSnapshot(TensorSnapshot, eq=False, gc=False, kw_only=True):
    """A tensor on a device. It is read on demand, for as long as `storage` is at `version`."""

    storage: StorageState
    version: int
    copy: torch.Tensor | None = None  # on the device
    measurement: Measurement | None = None  # its health on the device, until `health_row` is fetched

    @property
    def has_copy(self) -> bool:
        """Whether the value is captured."""
        return self.copy is not None

    @property
    def has_health(self) -> bool:
        """Whether the health is captured, on the device or on the host."""
        return self.measurement is not None or self.health_row is not None

    def capture_value(self) -> None:
        """Copy the value into a contiguous tensor on the same device."""
        layout = self.layout
        is_dense = layout.strides is not None and layout.dense
        if self.copy is not None or layout.nbytes > (limits.TENSOR_BYTES if is_dense else MAX_EXPANDED_BYTES):
            return
        with suppress(*READ_ERRORS), disable_observation():
            if (holder := self.storage.get_readable_holder(layout, self.version)) is None:
                return
            if layout.strides is None:
                self.copy = holder.to_dense()
            else:
                self.copy = view_device_storage(holder, layout).clone(memory_format=torch.contiguous_format)
            self.nbytes = layout.nbytes

    def capture_health(self) -> None:
        """Enqueue the measurement of the copy, or else of the storage in place."""
        if self.has_health:
            return
        with suppress(*READ_ERRORS), disable_observation():
            if (copy := self.copy) is not None:
                self.measurement = device_health.measure_on_device(copy)
            elif (holder := self.storage.get_readable_holder(self.layout, self.version)) is None:
                return
            elif self.layout.strides is None:
                self.measurement = device_health.measure_sparse(holder)
            else:
                self.measurement = device_health.measure_on_device(view_device_storage(holder, self.layout))

    def inherit_health(self, source: TensorSnapshot) -> None:
        """Reuse the health of `source`, even if it is still on the device."""
        if isinstance(source, DeviceSnapshot):
            self.measurement = source.measurement
        self.health_row = source.health_row

    def drop_copy(self) -> None:
        """Release the copy of a large tensor."""
        if not self.is_small:
            self.copy = None

    def take_array(self, may_read_storage: bool) -> Array | None:
        """Transfer the copy, which is made now if `may_read_storage`, and release it if it is large."""
        if may_read_storage:
            self.capture_value()
        copy = self.copy
        self.drop_copy()
        if copy is None:
            return None
        with disable_observation():
            device_health.synchronize_device(copy.device)
            return transfer_to_host(copy)

    @classmethod
    def compute_health_table(cls, snapshots: Sequence[Self], may_read_storage: bool) -> Array:
        """Return a health row for each of `snapshots`, with one transfer from each device.

        A snapshot with no copy and no measurement is measured only if `may_read_storage`.
        """
        table = np.tile(np.array(health.UNOBSERVED), (len(snapshots), 1))
        for device in {copy.device for snapshot in snapshots if (copy := snapshot.copy) is not None}:
            device_health.synchronize_device(device)
        measurements: dict[int, Measurement] = {}
        for index, snapshot in enumerate(snapshots):
            if may_read_storage or snapshot.copy is not None:
                snapshot.capture_health()
            if snapshot.health_row is not None:
                table[index] = snapshot.health_row
            elif snapshot.measurement is not None:
                measurements[index] = snapshot.measurement
        if measurements:
            with disable_observation():
                table[list(measurements)] = device_health.fetch_health(list(measurements.values()))
            for index in measurements:
                snapshots[index].health_row, snapshots[index].measurement = table[index], None
        return table
