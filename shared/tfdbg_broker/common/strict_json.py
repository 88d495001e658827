"""JSON that any parser accepts, with no number lost.

NaN and the infinities become the strings "NaN", "Infinity" and "-Infinity", which `float()` in Python and
`Number()` in JavaScript parse. A complex number is a string such as "1.5-2j".
"""

import math
from typing import Any

import msgspec
import numpy as np

from tfdbg_broker.common.tensors import Array

_PASSTHROUGH_TYPES = frozenset({str, int, bool, type(None)})


def encode(value: object) -> bytes:
    """Encode `value`: builtins, msgspec structs, and NumPy arrays and scalars of every stored dtype."""
    builtin_value = msgspec.to_builtins(value, enc_hook=_convert_numpy, builtin_types=[bytes, msgspec.Raw])
    return msgspec.json.encode(_replace_non_finite(builtin_value))


def decode_string_element(element: bytes) -> str:
    """Decode `element` of a string tensor as UTF-8, with each invalid byte as `\\xNN`."""
    return element.decode(errors="backslashreplace")


def _convert_numpy(value: object) -> Any:
    if isinstance(value, complex):
        return str(complex(value)).strip("()")
    if not isinstance(value, np.ndarray | np.generic):
        raise NotImplementedError(f"{type(value).__name__} has no JSON form")
    array: Array = np.asarray(value)
    if array.dtype.kind in "biu" or (array.dtype.kind == "f" and np.isfinite(array).all()):
        return msgspec.Raw(msgspec.json.encode(array.tolist()))  # all finite, so skip the traversal
    return array.tolist()


def _replace_non_finite(value: Any) -> Any:
    """Return `value` with its non-finite floats and its bytes replaced by strings, recursively."""
    value_type = type(value)
    if value_type is float:
        if math.isfinite(value):
            return value
        return "NaN" if value != value else "Infinity" if value > 0 else "-Infinity"
    if value_type is dict:
        return {
            key: item if type(item) in _PASSTHROUGH_TYPES else _replace_non_finite(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return (
            value
            if _PASSTHROUGH_TYPES.issuperset(map(type, value))
            else [_replace_non_finite(item) for item in value]
        )
    return decode_string_element(value) if value_type is bytes else value
