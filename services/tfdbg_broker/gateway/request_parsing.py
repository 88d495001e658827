"""Converts the query and body of an HTTP request to a request struct."""

from collections.abc import Mapping
from functools import cache

import msgspec

from tfdbg_broker.errors import UserError


def parse_request[Parsed: msgspec.Struct](
    request_type: type[Parsed], query: Mapping[str, str], body: bytes = b""
) -> Parsed:
    """Merge `query` and the JSON object in `body`, and convert them to `request_type`.

    An empty query parameter counts as omitted, unless its field is text. Raise UserError for invalid input.
    """
    text_fields = _get_text_fields(request_type)
    fields: dict[str, object] = {name: text for name, text in query.items() if text or name in text_fields}
    try:
        if body:
            fields |= msgspec.json.decode(body, type=dict[str, object])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise UserError(f"the request body is not a JSON object: {str(error)[:200]}") from None
    try:
        return msgspec.convert(fields, request_type, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"invalid request: {str(error)[:200]}") from None


@cache
def _get_text_fields(request_type: type[msgspec.Struct]) -> set[str]:
    return {field.name for field in msgspec.structs.fields(request_type) if field.type in (str, str | None)}


def parse_integer_list(name: str, text: str) -> list[int]:
    """Parse the comma-separated integers in `text`, the value of the parameter `name`."""
    try:
        return [int(item) for item in text.split(",")] if text else []
    except ValueError:
        raise UserError(f"{name} must be comma-separated integers, not {text[:40]!r}") from None
