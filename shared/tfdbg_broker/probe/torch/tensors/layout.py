"""The location of a tensor's elements in its storage."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from tfdbg_broker.common import tensors
from tfdbg_broker.common.tensors import Array

_CACHE_SIZE = 50_000
SMALL_BYTES = 16 * 1024  # a tensor up to this size is always copied, and measured later in a batch
_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__
SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


class Layout:
    """A tensor's dtype, shape, strides and offset. Layouts are interned, so they compare by identity.

    `strides` is None for a tensor that is not a plain view of a storage.
    """

    __slots__ = (
        "conjugated",
        "dense",
        "dtype",
        "end",
        "name",
        "nbytes",
        "negated",
        "offset",
        "packable",
        "shape",
        "start",
        "strides",
    )

    def __init__(
        self,
        dtype: torch.dtype | None,
        shape: tuple[int, ...] = (),
        strides: tuple[int, ...] | None = None,
        offset: int = 0,
        negated: bool = False,
        conjugated: bool = False,
    ) -> None:
        name = str(dtype).removeprefix("torch.")
        self.name = name if name in tensors.DTYPES else None  # None: it cannot be watched
        if name in ("int2", "uint2", "int4", "uint4"):  # placeholder dtypes without a defined encoding
            self.name = None
        self.dtype = dtype or torch.uint8
        self.shape, self.strides, self.offset = tuple(shape), strides, offset
        self.negated, self.conjugated = negated, conjugated
        self.nbytes = math.prod(shape) * self.dtype.itemsize
        self.start = offset * self.dtype.itemsize
        self.end = self.start + self.nbytes
        self.dense = True  # it covers each byte from `start` to `end` exactly once
        if strides and self.nbytes:
            span = 1
            for stride, size in sorted(zip(strides, shape, strict=True)):
                self.dense &= size == 1 or stride == span
                span += (size - 1) * stride
            self.end = self.start + span * self.dtype.itemsize
        # The bytes from `start` to `end` are cheap to copy, and are exactly its elements.
        self.packable = self.dense and self.nbytes <= SMALL_BYTES and not (negated or conjugated)

    def overlaps(self, other: "Layout") -> bool:
        """Return whether this layout and `other` may share a byte of a storage."""
        if self.start >= other.end or other.start >= self.end:
            return False
        return (self.dense and other.dense) or _may_share_bytes(self, other)

    def view_bytes(self, buffer: Any) -> Array:
        """Return a boolean view of `buffer` in this layout, with an extra axis for each element's bytes."""
        itemsize = self.dtype.itemsize
        strides = [stride * itemsize for stride in self.strides or ()]
        return np.ndarray((*self.shape, itemsize), bool, buffer, self.start, (*strides, 1))

    def has_same_elements(self, other: "Layout") -> bool:
        """Return whether `other` differs from this layout at most in the arrangement of its elements."""
        return (
            self.dense
            and other.dense
            and (self.start, self.end, self.dtype) == (other.start, other.end, other.dtype)
            and self.negated == other.negated
        )


UNREADABLE = Layout(None)
NESTED = Layout(None)  # unreadable too
VALUELESS = Layout(None)  # a meta tensor, or the zeros that autograd represents without memory
_intern_layout = lru_cache(maxsize=_CACHE_SIZE)(Layout)


@lru_cache(maxsize=_CACHE_SIZE)
def _may_share_bytes(first: Layout, second: Layout) -> bool:
    scratch = np.empty(max(first.end, second.end), bool)
    max_work: Any = 100  # beyond this limit, NumPy reports a possible overlap
    return bool(np.may_share_memory(first.view_bytes(scratch), second.view_bytes(scratch), max_work))


def get_layout(tensor: torch.Tensor) -> Layout:
    """Return the layout of `tensor`, which is a plain view of a storage."""
    return _intern_layout(
        tensor.dtype,
        tensor.shape,
        tensor.stride(),
        tensor.storage_offset(),
        tensor.is_neg(),
        tensor.is_conj(),
    )


def get_storageless_layout(tensor: torch.Tensor) -> Layout:
    """Return the layout of `tensor`, which is sparse, has no values, or cannot be read."""
    if tensor.is_meta or tensor._is_zerotensor():
        return VALUELESS
    if tensor.is_nested:
        return NESTED
    if tensor.layout is torch.strided or has_own_dispatch(tensor):
        return UNREADABLE
    return _intern_layout(tensor.dtype, tensor.shape)


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    """Return whether the class of `tensor` overrides `__torch_dispatch__`."""
    return type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH
