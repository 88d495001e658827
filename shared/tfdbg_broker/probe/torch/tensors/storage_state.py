"""The writes to a storage and the tensor versions in it. A weak reference keeps no tensor memory alive."""

import weakref
from bisect import bisect_right
from operator import attrgetter
from typing import Any

import numpy as np
from msgspec import Struct

from tfdbg_broker.common.tensors import Array
from tfdbg_broker.probe.core import CallStack
from tfdbg_broker.probe.torch.tensors.layout import Layout
from tfdbg_broker.probe.torch.tensors.snapshot import TensorSnapshot
from tfdbg_broker.probe.torch.tensors.weights import TrackedWeight

_get_version_number = attrgetter("version")


# A run creates thousands of both structs, so the garbage collector does not track them. `clear` breaks
# their reference cycle.
class StorageState(Struct, eq=False, gc=False):
    """The state of one storage, or of one tensor that has no storage."""

    holder: "weakref.ref[Any]"
    device: str
    version: int = 0  # incremented by each write
    oldest_version: int = 0  # earlier versions are completely overwritten
    versions_by_layout: "dict[Layout, TensorVersion]" = {}
    writes: "list[TensorVersion]" = []  # in this run, since the last write to the whole storage
    last_writer: str | None = None  # the name of the tensor that last wrote it, in any run
    is_literal: bool = False  # it was created from a Python number
    weights: dict[Layout, TrackedWeight] | None = None
    in_flight: bool = False  # an asynchronous transfer into it may be incomplete
    uninitialized: bool = False  # some bytes may not have been written since its allocation
    written_mask: Array | None = None  # while `uninitialized`, a flag for each byte

    def begin_write(self, layout: Layout) -> None:
        """Start a new version for a write to the elements of `layout`."""
        self.version += 1
        if self._is_whole_storage(layout):
            self.clear()

    def clear(self) -> None:
        """Discard all tensor versions and writes."""
        self.oldest_version = self.version
        self.versions_by_layout.clear()
        self.writes.clear()

    def mark_allocated(self) -> None:
        """Mark every byte as uninitialized."""
        self.uninitialized, self.written_mask = True, None

    def mark_written(self, layout: Layout) -> None:
        """Mark the elements of `layout` as initialized."""
        if self._is_whole_storage(layout):
            self.uninitialized, self.written_mask = False, None
        elif self.uninitialized and layout.nbytes:
            self._view_written_mask(layout).fill(True)

    def is_written(self, layout: Layout) -> bool:
        """Return whether all elements of `layout` are initialized."""
        if not (self.uninitialized and layout.nbytes):
            return True
        return self.written_mask is not None and bool(self._view_written_mask(layout).all())

    def get_readable_holder(self, layout: Layout, version: int) -> Any:
        """Return the storage or storageless tensor if it still has `layout` at `version`, or else None."""
        holder = self.holder()
        if holder is None or version != self.version:
            return None
        if layout.strides is not None and layout.nbytes:
            return holder if layout.end <= holder.nbytes() and holder.data_ptr() else None
        return holder

    def _is_whole_storage(self, layout: Layout) -> bool:
        holder = self.holder()
        return layout.strides is None or holder is None or (layout.dense and layout.nbytes >= holder.nbytes())

    def _view_written_mask(self, layout: Layout) -> Array:
        holder = self.holder()
        size = max(layout.end, 0 if holder is None else holder.nbytes())
        if self.written_mask is None or self.written_mask.size < size:
            self.written_mask = np.zeros(size, bool)
        return layout.view_bytes(self.written_mask)


class TensorVersion(Struct, eq=False, gc=False):
    """A tensor at one version of its storage. It has no name until it is the output of a node."""

    storage: StorageState
    layout: Layout
    version: int
    tensor_id: int = 0
    address: int = 0  # of its first element; 0 if it has no elements, or no plain storage
    written: bool = False  # its op wrote it, and did not only create a view
    name: str = ""
    call_stack: CallStack | None = None
    owner: TrackedWeight | None = None  # the weight from whose gradient it derives
    snapshot: TensorSnapshot | None = None  # None until it is observed

    @property
    def weight(self) -> TrackedWeight | None:
        """The weight that has exactly this storage and layout, if any."""
        weights = self.storage.weights
        return weights.get(self.layout) if weights else None

    @property
    def dtype(self) -> str | None:
        """The name of its dtype, or None while it cannot be observed."""
        storage = self.storage
        if storage.in_flight or (storage.uninitialized and not storage.is_written(self.layout)):
            return None
        return self.layout.name

    def is_alive(self) -> bool:
        """Return whether its storage still exists at the same address, without using the tensor object."""
        holder = self.storage.holder()
        return holder is not None and (
            not self.address or self.address == holder.data_ptr() + self.layout.start
        )

    def get_current_version(self) -> "TensorVersion":
        """Return an unnamed version of the same tensor at its storage's current version."""
        return TensorVersion(self.storage, self.layout, self.storage.version, self.tensor_id, self.address)

    def get_last_named(self) -> "TensorVersion | None":
        """Return the tensor's latest named version in this run. Writes through views may have outdated it."""
        storage = self.storage
        if self.name and self.version == storage.version:
            return self
        shared = storage.versions_by_layout.get(self.layout)
        if (
            self.name
            and self.version >= storage.oldest_version
            and (shared is None or shared.version <= self.version)
        ):
            return self
        return shared

    def get_sources(self, region: Layout | None = None) -> list["TensorVersion"]:
        """Return the latest named version, then the later writes that overlap `region` or the tensor."""
        named, writes = self.get_last_named(), self.storage.writes
        if named and named.version == self.storage.version:
            return [named]
        if named:
            writes = writes[bisect_right(writes, named.version, key=_get_version_number) :]
        overlapping = [write for write in writes if write.layout.overlaps(region or self.layout)]
        return [named, *overlapping] if named else overlapping
