"""Maps tensor objects to their versions in the current run, each named after the output that produced it.

Object identity is insufficient: views, `.data` and the tensors that autograd saves are different objects
with the same storage. So a tensor is identified by storage and layout, and its id is only a cache key.
"""

import weakref
from typing import Any

import torch

from tfdbg_broker.probe.torch.tensors.layout import get_layout, get_storageless_layout, has_own_dispatch
from tfdbg_broker.probe.torch.tensors.storage_state import StorageState, TensorVersion

_DEAD_REFERENCE: weakref.ref[Any] = weakref.ref(set())


class VersionRegistry:
    """The state of every storage that the probe has seen, and the named versions of the current run."""

    def __init__(self) -> None:
        self._storages: dict[int, StorageState] = {}  # by the id of the holder
        self._named_versions: dict[int, TensorVersion] = {}  # by the id of the tensor object

    def locate_tensor(self, tensor: torch.Tensor) -> TensorVersion:
        """Return a new, unnamed version for the current state of `tensor`."""
        holder: Any
        try:
            if type(tensor) is not torch.Tensor and has_own_dispatch(tensor):
                raise NotImplementedError  # as PyTorch does for a sparse tensor's storage
            holder, layout, address = tensor.untyped_storage(), get_layout(tensor), tensor.data_ptr()
            # A storage may be unallocated, or smaller than its tensors, as in sharded training.
            if address <= layout.start or layout.end > holder.nbytes():
                address = 0
                if tensor.is_meta or tensor._is_zerotensor() or torch._is_functional_tensor(tensor):
                    layout = get_storageless_layout(tensor)
        except RuntimeError:
            holder, layout, address = tensor, get_storageless_layout(tensor), 0
        storage = self._storages.get(id(holder))
        if storage:
            if storage.holder() is holder:
                return TensorVersion(storage, layout, storage.version, id(tensor), address)
            storage.clear()
        storage = StorageState(weakref.ref(holder), "cpu" if tensor.is_cpu else str(tensor.device))
        self._storages[id(holder)] = storage
        return TensorVersion(storage, layout, 0, id(tensor), address, True)

    def find_version(self, tensor: torch.Tensor) -> TensorVersion:
        """Return the version last registered for the object `tensor`, or else an unnamed one."""
        version = self._named_versions.get(id(tensor))
        try:
            if version and version.address == tensor.data_ptr() and version.storage.holder() is not None:
                return version
        except RuntimeError:  # a tensor without a storage reuses the id of a freed tensor
            pass
        return self.locate_tensor(tensor)

    def register_version(self, version: TensorVersion, renames: bool) -> None:
        """Register the named `version`.

        Unless `renames` is set, other tensors with the same layout and storage version keep their name.
        """
        if version.address:
            self._named_versions[version.tensor_id] = version
        by_layout = version.storage.versions_by_layout
        if by_layout.setdefault(version.layout, version).version != version.version or renames:
            by_layout[version.layout] = version

    def register_alias(self, tensor: torch.Tensor, version: TensorVersion | None) -> None:
        """Map `tensor`, which is not a node's output, to `version`. None removes a stale entry for its id."""
        if version:
            self._named_versions[id(tensor)] = version
        else:
            self._named_versions.pop(id(tensor), None)

    def release_holder(self, holder: object) -> None:
        """Drop the weak reference to `holder`, a tensor or a storage, as if it had been freed."""
        if storage := self._storages.pop(id(holder), None):
            storage.clear()
            storage.holder = _DEAD_REFERENCE

    def release_all(self) -> None:
        """Drop every weak reference to the program's tensors."""
        for storage in list(self._storages.values()):
            self.release_holder(storage.holder())

    def end_run(self) -> None:
        """Discard the versions of the current run, and the state of freed storages."""
        self._named_versions.clear()
        for storage in self._storages.values():
            storage.clear()
        self._storages = {key: state for key, state in self._storages.items() if state.holder() is not None}
