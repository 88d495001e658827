"""Builds responses: strict JSON, MessagePack with typed arrays, and errors as `{"error": text}`."""

from typing import Any

import msgspec
import numpy as np
from starlette.responses import Response

from tfdbg_broker.common import limits, strict_json
from tfdbg_broker.errors import UserError

# The MessagePack extension type of an array is the index of its dtype here.
_ARRAY_DTYPES = (np.dtype("<f8"), np.dtype("<i4"), np.dtype("u1"))


class ResponseTooLarge(UserError):
    """A response would exceed `limits.RESPONSE_BYTES`. The HTTP status is 413."""


def build_json_response(value: object, status: int = 200) -> Response:
    """Build a response with `status` and `value` as strict JSON."""
    return Response(strict_json.encode(value), status, media_type="application/json")


def build_error_response(message: str, status: int) -> Response:
    """Build a JSON response with `status` that reports `message`."""
    return build_json_response({"error": message}, status)


def build_msgpack_response(value: object) -> Response:
    """Encode `value` as MessagePack. Arrays are flattened, and become float64 unless int32 or uint8."""
    content = msgspec.msgpack.encode(value, enc_hook=_encode_numpy_value)
    return Response(content, media_type="application/vnd.msgpack")


def _encode_numpy_value(value: Any) -> object:
    if isinstance(value, np.generic):
        return value.item()
    code = _ARRAY_DTYPES.index(value.dtype) if value.dtype in _ARRAY_DTYPES else 0
    return msgspec.msgpack.Ext(code, value.astype(_ARRAY_DTYPES[code], copy=False).tobytes())


def check_response_size(byte_count: int) -> None:
    """Raise ResponseTooLarge if `byte_count` exceeds the limit. Call it before reading the data."""
    if byte_count > limits.RESPONSE_BYTES:
        raise ResponseTooLarge(
            f"the response size of {byte_count / limits.GIB:.1f} GiB exceeds the limit of "
            f"{limits.RESPONSE_BYTES // limits.GIB} GiB: select a smaller slice, or use `tfdbg-broker export`"
        )
