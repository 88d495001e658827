"""Validates the values given to `probe.report`."""

from typing import Any

import numpy as np

from tfdbg_broker.errors import UserError

_NON_REAL_DTYPE_KINDS = "OSUTc"  # objects, strings and complex numbers


def to_scalar(value: Any) -> float | None:
    """Return the array-like `value` as a float, or None unless it holds exactly one real number."""
    array = np.asarray(value)
    return float(array.item()) if array.size == 1 and array.dtype.kind not in _NON_REAL_DTYPE_KINDS else None


def require_scalar(name: str, value: Any) -> float:
    """Return `value` as a float, or raise `UserError` for the keyword `name` if it is not a real scalar."""
    array = np.asarray(value)
    if (scalar := to_scalar(array)) is None:
        actual = f"shape {list(array.shape)}" if array.size != 1 else type(value).__name__
        raise UserError(format_scalar_error(name, actual))
    return scalar


def format_scalar_error(name: str, actual: str) -> str:
    """Return the message that rejects the keyword `name`, whose shape or type is described by `actual`."""
    return f"probe.report takes single real numbers, but {name}= has {actual}"
