"""Detects the reads of a tensor's values that dispatch no op: `numpy`, `tolist` and printing."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

import torch

from tfdbg_broker.probe.core import replace_attribute, wrap_function


class _ObservedMethod:
    """A descriptor that reports the calls of a tensor method through an instance.

    Access through the class returns the original method, because `__torch_function__` overrides and Dynamo
    identify a method by that object.
    """

    def __init__(self, method: Callable[..., Any], on_read: Callable[[torch.Tensor], None]) -> None:
        self._method, self._on_read = method, on_read

    def __get__(self, tensor: torch.Tensor | None, owner: type | None = None) -> Callable[..., Any]:
        return self._method if tensor is None else MethodType(self._call_method, tensor)

    def _call_method(self, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        self._on_read(tensor)
        return self._method(tensor, *args, **kwargs)


@contextmanager
def observe_host_reads(on_read: Callable[[torch.Tensor], None]) -> Iterator[None]:
    """Call `on_read` with each tensor that the program converts to an array, a list or a string."""

    def format_tensor(original: Callable[..., str], tensor: torch.Tensor, /, **kwargs: Any) -> str:
        on_read(tensor)
        return original(tensor, **kwargs)

    with ExitStack() as stack:
        for name in ("numpy", "tolist"):
            method = _ObservedMethod(getattr(torch.Tensor, name), on_read)
            stack.enter_context(replace_attribute(torch.Tensor, name, method))
        stack.enter_context(wrap_function(torch._tensor_str, "_str", format_tensor))
        yield
