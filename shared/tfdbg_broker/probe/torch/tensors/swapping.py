"""Keeps `torch.utils.swap_tensors` working, which rejects a tensor that has a weak reference.

The probe has one to each tensor without a plain storage, such as a sparse tensor.
"""

import weakref
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import torch

from tfdbg_broker.probe.core import replace_attribute
from tfdbg_broker.probe.torch.tensors.versions import VersionRegistry


def allow_tensor_swaps(versions: VersionRegistry) -> AbstractContextManager[None]:
    """Make `versions` release a tensor when `swap_tensors` checks it for weak references."""

    def get_weak_references(tensor: torch.Tensor) -> list[Any]:
        versions.release_holder(tensor)
        return weakref.getweakrefs(tensor)

    # Wrapping `swap_tensors` itself would miss a program that has imported it by name.
    module = SimpleNamespace(**vars(weakref) | {"getweakrefs": get_weak_references})
    return replace_attribute(torch.utils, "weakref", module)
