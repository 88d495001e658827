"""Runs an op from a frame that has its caller's file, line and globals.

PyTorch attributes a C++ warning to the innermost Python frame, which would be the dispatch mode's. That frame
also decides which warning filters apply, and whether the warning is a duplicate.
"""

import os
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any

_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep
_CACHE_SIZE = 100_000
# On one line, so that `co_firstlineno` is the line of the call.
_TRAMPOLINE = (lambda function, args, kwargs: function(*args, **kwargs)).__code__

# Keyed by the id of the caller's code, which the value keeps alive, and the instruction offset.
_trampolines: dict[tuple[int, int], tuple[CodeType, CodeType]] = {}


def create_trampoline(frame: FrameType) -> Callable[..., Any]:
    """Return a function of (function, args, kwargs) that makes the call as if from the line of `frame`."""
    code = frame.f_code
    key = (id(code), frame.f_lasti)
    cached = _trampolines.get(key)
    if cached is None:
        if code.co_filename.startswith(_PACKAGE_DIRECTORY) and frame.f_back:
            return create_trampoline(frame.f_back)
        if len(_trampolines) > _CACHE_SIZE:
            _trampolines.clear()
        relocated = _TRAMPOLINE.replace(
            co_filename=code.co_filename, co_firstlineno=frame.f_lineno or 1, co_name=code.co_name
        )
        cached = _trampolines[key] = (code, relocated)
    return FunctionType(cached[1], frame.f_globals)


def remove_trampoline_frame(error: BaseException) -> None:
    """Remove the trampoline from the traceback of `error`, which the trampoline's caller has just caught."""
    traceback = error.__traceback__
    if traceback and traceback.tb_next and traceback.tb_next.tb_frame.f_code.co_code == _TRAMPOLINE.co_code:
        traceback.tb_next = traceback.tb_next.tb_next
