"""Selects the snapshot class for a tensor, and gives the probe core access to snapshots of every class."""

import threading
from collections.abc import Sequence

import numpy as np

from tfdbg_broker import health
from tfdbg_broker.common.tensors import Array
from tfdbg_broker.probe.torch.capture.device_snapshots import DeviceSnapshot
from tfdbg_broker.probe.torch.capture.host_snapshots import HostSnapshot, PackedSnapshot
from tfdbg_broker.probe.torch.capture.storage_access import HOST_MEMORY
from tfdbg_broker.probe.torch.tensors.snapshot import TensorSnapshot
from tfdbg_broker.probe.torch.tensors.storage_state import TensorVersion

HOST_DEVICE = "cpu"


def capture_packed_snapshot(version: TensorVersion) -> TensorSnapshot | None:
    """Copy the bytes of `version` if it is a small, dense host tensor. Otherwise return None."""
    address, layout = version.address, version.layout
    if address and layout.packable and version.storage.device == HOST_DEVICE:
        nbytes = layout.nbytes
        return PackedSnapshot(layout, layout.shape, nbytes, data=HOST_MEMORY[address : address + nbytes])
    return None


def create_snapshot(version: TensorVersion) -> TensorSnapshot:
    """Return a snapshot of `version` that has captured nothing yet."""
    snapshot_class = HostSnapshot if version.storage.device == HOST_DEVICE else DeviceSnapshot
    layout = version.layout
    return snapshot_class(layout, layout.shape, storage=version.storage, version=version.version)


class TorchBackend:
    """The probe core's `SampleBackend`. Only the thread that creates it may read the program's storages."""

    def __init__(self) -> None:
        self._program_thread = threading.get_ident()

    def compute_health(self, samples: Sequence[TensorSnapshot]) -> Array:
        """Return a health row for each of `samples`."""
        may_read_storage = threading.get_ident() == self._program_thread
        snapshot_classes = {type(sample) for sample in samples}
        if len(snapshot_classes) == 1:
            return snapshot_classes.pop().compute_health_table(samples, may_read_storage)
        table = np.empty((len(samples), len(health.FIELDS)))
        for snapshot_class in snapshot_classes:
            indices = [index for index, sample in enumerate(samples) if type(sample) is snapshot_class]
            members = [samples[index] for index in indices]
            table[indices] = snapshot_class.compute_health_table(members, may_read_storage)
        return table

    def get_array(self, sample: TensorSnapshot) -> Array | None:
        """Return the value of `sample` in host memory, or None if it has been overwritten."""
        return sample.take_array(threading.get_ident() == self._program_thread)
