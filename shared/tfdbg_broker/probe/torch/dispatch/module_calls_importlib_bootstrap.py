"""Replaces `nn.Module.__call__` with a function that the `stacklevel` of a warning does not count.

`warnings.warn` and `logging` skip every frame whose file name contains both "importlib" and "_bootstrap".
That is the reason for this file's name: a warning keeps the location that it has without the probe, at no
cost per call. Define here only the functions that are on the stack while a module runs.

PyTorch's own module hooks would miss keyword arguments, and the exit from a module on Ctrl+C.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from tfdbg_broker.probe.core import replace_attribute

# Called with a module, `args` and `kwargs`. It returns None for a call that is not observed, and otherwise
# whether this is the outermost call of a model.
EnterModule = Callable[[nn.Module, Sequence[Any], Mapping[str, Any]], bool | None]


def patch_module_calls(
    enter_module: EnterModule, exit_module: Callable[[], None], add_model_output: Callable[[Any], None]
) -> AbstractContextManager[None]:
    """Call `enter_module` and `exit_module` around each module call, for the duration of the block.

    `add_model_output` receives the result of each outermost model call.
    """
    original = nn.Module.__call__

    @functools.wraps(original)
    def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        is_outermost = enter_module(module, args, kwargs)
        if is_outermost is None:
            return original(module, *args, **kwargs)
        try:
            result = original(module, *args, **kwargs)
        finally:
            exit_module()
        if is_outermost:
            add_model_output(result)
        return result

    return replace_attribute(nn.Module, "__call__", call_module)
