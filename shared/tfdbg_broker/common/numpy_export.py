"""Converts values to the dtypes that NumPy's files hold without pickle or plug-ins."""

import numpy as np

from tfdbg_broker.common import limits
from tfdbg_broker.common.tensors import ML_DTYPES, Array
from tfdbg_broker.errors import UserError


def to_portable_array(array: Array) -> Array:
    """Return `array` with narrow floats as float32, narrow integers as 8-bit and text at a fixed width."""
    if array.dtype.name in ML_DTYPES:
        name = array.dtype.name
        return array.astype(np.float32 if "float" in name else np.uint8 if name[0] == "u" else np.int8)
    if array.dtype != object:
        return array
    elements = array.ravel().tolist()
    advice = "use CSV or JSON instead"
    if any(element.endswith(b"\0") for element in elements):
        raise UserError(f"a string ends in a zero byte, which NumPy's file formats would drop: {advice}")
    width = max(map(len, elements), default=0) or 1
    if width * len(elements) > limits.RESPONSE_BYTES:
        raise UserError(f"NumPy would pad {len(elements):,} strings to {width:,} bytes: {advice}")
    return np.array(elements, f"S{width}").reshape(array.shape)
