"""Memory that ingest and history share, so that a large value is copied only once before it is written."""

import bisect
import mmap
import os
from collections import deque
from typing import Any

import numpy as np

_PAGE_BYTES = 4096  # blocks are aligned for direct I/O


class _ArenaBlock(np.ndarray[Any, np.dtype[np.uint8]]):
    """A block that is released with its last view, so that it can be neither leaked nor reused early."""

    extent: tuple[int, int]
    released_extents: deque[tuple[int, int]]

    def __del__(self) -> None:
        if hasattr(self, "extent"):
            self.released_extents.append(self.extent)


class SharedMemoryArena:
    """An allocator on the file `descriptor`, which falls back to the heap without one or when it is full."""

    def __init__(self, descriptor: int | None) -> None:
        size = 0 if descriptor is None else os.fstat(descriptor).st_size
        self._memory = memoryview(b"" if descriptor is None else mmap.mmap(descriptor, size))
        self._free_extents = [(0, size)]  # (start, end), in order
        self._released_extents: deque[tuple[int, int]] = deque()

    def allocate(self, size: int) -> memoryview:
        """Return an uninitialized buffer of `size` bytes, in the arena if it has the capacity."""
        while self._released_extents:
            self._free_extent(*self._released_extents.pop())
        padded_size = -(-size // _PAGE_BYTES) * _PAGE_BYTES
        # First fit keeps to the low addresses, so a light load touches few pages.
        for index, (start, end) in enumerate(self._free_extents):
            if 0 < padded_size <= end - start:
                self._free_extents[index : index + 1] = (
                    [(start + padded_size, end)] if start + padded_size < end else []
                )
                block = _ArenaBlock((size,), np.uint8, self._memory, start)
                block.extent, block.released_extents = (start, start + padded_size), self._released_extents
                return block.data
        return np.empty(size, np.uint8).data

    def copy_into_arena(self, data: memoryview) -> memoryview:
        """Return a copy of `data` in the arena, or `data` itself if it is there already or does not fit."""
        if get_arena_offset(data) is None and data.nbytes <= len(self._memory):
            copy = self.allocate(data.nbytes)
            if get_arena_offset(copy) is not None:
                copy[:] = data
                return copy
        return data

    def get_view(self, offset: int, size: int) -> memoryview:
        """Return the `size` bytes of the arena that start at `offset`."""
        return self._memory[offset : offset + size]

    def _free_extent(self, start: int, end: int) -> None:
        """Add the extent from `start` to `end` to the free list, merged with its neighbours."""
        index = bisect.bisect(self._free_extents, (start, end))
        if index < len(self._free_extents) and self._free_extents[index][0] == end:
            end = self._free_extents.pop(index)[1]
        if index and self._free_extents[index - 1][1] == start:
            index -= 1
            start = self._free_extents.pop(index)[0]
        self._free_extents.insert(index, (start, end))


def get_arena_offset(data: memoryview) -> int | None:
    """Return the arena offset of `data`, a result of `allocate`, or None if it is on the heap."""
    return data.obj.extent[0] if isinstance(data.obj, _ArenaBlock) else None
