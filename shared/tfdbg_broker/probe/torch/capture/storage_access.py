"""Reads the elements of a storage without side effects on the program.

Host memory is read by address, because `Tensor.numpy` permanently makes a storage non-resizable.
"""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from tfdbg_broker.common import limits, tensors
from tfdbg_broker.common.tensors import Array
from tfdbg_broker.probe.torch.tensors.layout import SMALL_BYTES, Layout, get_layout

MAX_EXPANDED_BYTES = 256 * limits.MIB  # for the dense copy of a sparse or broadcast tensor
# PyTorch has no kernel for the read, or no memory. The tensor stays unobserved, and recording continues.
READ_ERRORS = (RuntimeError, MemoryError)
HOST_MEMORY: Any = (ctypes.c_char * (sys.maxsize // 2)).from_address(0)  # slicing it copies the bytes


@contextmanager
def disable_observation() -> Iterator[None]:
    """Hide the probe's own ops from autograd, dispatch modes and `__torch_function__` overrides."""
    with torch.inference_mode(), torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


def view_buffer(buffer: Any, start: int, layout: Layout) -> Array:
    """Return an array with the dtype, shape and strides of `layout`, from byte `start` of `buffer`."""
    dtype = tensors.get_numpy_dtype(layout.name)
    strides = [stride * dtype.itemsize for stride in layout.strides or ()]
    return np.ndarray(layout.shape, dtype, buffer, start, strides)


def view_host_storage(storage: torch.UntypedStorage, layout: Layout) -> Array:
    """Return the elements of `layout` in the host `storage`, as an array that may share its memory."""
    if not layout.nbytes:
        return np.empty(layout.shape, tensors.get_numpy_dtype(layout.name))
    array = view_buffer(type(HOST_MEMORY).from_address(storage.data_ptr()), layout.start, layout)
    if layout.conjugated:
        array = np.asarray(array.conj())
    return np.asarray(-array) if layout.negated else array


def view_device_storage(storage: torch.UntypedStorage, layout: Layout) -> torch.Tensor:
    """Return the elements of `layout` in `storage`, as a tensor that may share its memory."""
    view = torch.empty(0, dtype=layout.dtype, device=storage.device)
    view.set_(storage, layout.offset, layout.shape, layout.strides or ())
    if layout.conjugated:
        view = view.conj_physical()
    return -view if layout.negated else view


def transfer_to_host(tensor: torch.Tensor) -> Array:
    """Return the elements of `tensor`, the probe's own copy, as an array that may share its memory."""
    on_host = tensor.cpu()
    layout = get_layout(on_host)
    if layout.nbytes <= SMALL_BYTES:
        return view_host_storage(on_host.untyped_storage(), layout).copy()
    raw = on_host.resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8)
    data = torch.Tensor.numpy(raw)  # a call through the class bypasses the probe's host read hook
    return data.view(tensors.get_numpy_dtype(layout.name)).reshape(layout.shape)
