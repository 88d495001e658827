"""Parses NumPy's basic indexing from text, for the page, the terminal and HTTP."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import chain, repeat
from types import EllipsisType

from tfdbg_broker.common import limits
from tfdbg_broker.errors import UserError

Item = int | slice | EllipsisType | None
Index = tuple[Item, ...]

_INTEGER = re.compile(r"[+-]?\s*[0-9]+(?:_[0-9]+)*")
_MAX_DIGITS = 18  # fits NumPy's index type
_NEW_AXIS = {"none", "newaxis", "np.newaxis"}
_HINT = "use integers, ranges such as ::2 or 1:-1, ... and None, with commas between them"


def parse_slice(text: str) -> Index:
    """Parse `text`, such as `[::5, 0]`. Brackets and spaces are optional, and an empty text selects all."""
    if len(text) > limits.PATTERN_CHARS:
        raise UserError(f"the slice has {len(text)} characters; the limit is {limits.PATTERN_CHARS}")
    # Text pasted from a document has typographic ellipses and minus signs.
    body = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").strip()
    for opening, closing in ("[]", "()"):
        if body.startswith(opening) and body.endswith(closing):
            body = body[1:-1].strip()
    if not body:
        return ()
    try:
        index = tuple(_parse_item(part.strip()) for part in body.removesuffix(",").split(","))
    except ValueError as error:
        raise UserError(f"invalid slice {_quote_text(text)}: {error}") from None
    if index.count(...) > 1:
        raise UserError(f"invalid slice {_quote_text(text)}: it can have only one ...")
    return index


def parse_time(text: str) -> int | slice:
    """Parse `text` as a timeline index, such as `-1`, or a range, such as `:`. An empty text means -1."""
    match parse_slice(text):
        case ():
            return -1
        case (int() | slice() as item,):
            return item
        case (EllipsisType(),):
            return slice(None)
    raise UserError(
        f"invalid time slice {_quote_text(text)}: use one integer, such as -1, or one range, such as :"
    )


def expand_index(shape: tuple[int, ...], index: Index) -> tuple[int | slice | None, ...]:
    """Return `index` with an item per axis of `shape` and no negative integer, or raise `UserError`."""
    axis_count = sum(item is not None and item is not ... for item in index)
    if axis_count > len(shape):
        raise UserError(
            f"the slice {format_slice(index)} names {axis_count} {'axis' if axis_count == 1 else 'axes'}, "
            f"but shape {list(shape)} has {len(shape)}"
        )
    items: list[int | slice | None] = []
    axis = 0
    for item in index if ... in index else (*index, ...):
        if item is None:
            items.append(None)
        elif isinstance(item, EllipsisType):
            items += [slice(None)] * (len(shape) - axis_count)
            axis += len(shape) - axis_count
        elif isinstance(item, slice) or -shape[axis] <= item < shape[axis]:
            items.append(item if isinstance(item, slice) else item % shape[axis])
            axis += 1
        else:
            raise UserError(f"index {item} is out of range for axis {axis} of shape {list(shape)}")
    if sum(not isinstance(item, int) for item in items) > limits.TENSOR_RANK:
        raise UserError(f"the slice gives a rank above the limit of {limits.TENSOR_RANK}")
    return tuple(items)


def compute_sliced_shape(shape: tuple[int, ...], index: Index) -> tuple[int, ...]:
    """Return the shape that `index` selects from `shape`, without reading any value."""
    sizes = iter(shape)
    result = []
    for item in expand_index(shape, index):
        if item is None:
            result.append(1)
        elif isinstance(item, slice):
            result.append(len(range(next(sizes))[item]))
        else:
            next(sizes)
    return tuple(result)


def compose_indices(shape: tuple[int, ...], index: Index, inner: Sequence[int | slice]) -> Index:
    """Return one index equal to `value[index][*inner]` for a value of `shape`, so that it takes one read."""
    sizes, parts = iter(shape), chain(inner, repeat(slice(None)))
    items: list[Item] = []
    for item in expand_index(shape, index):
        if isinstance(item, int):
            next(sizes)
            items.append(item)
            continue
        indices = range(1) if item is None else range(next(sizes))[item]
        selected = indices[next(parts)]
        if item is None:
            if not isinstance(selected, int):
                if not selected:
                    raise UserError("the window selects no element of an axis that None added")
                items.append(None)
        elif isinstance(selected, int):
            items.append(selected)
        elif selected:
            items.append(slice(selected.start, selected.stop if selected.stop >= 0 else None, selected.step))
        else:
            items.append(slice(0))
    return tuple(items)


def format_slice(index: Index) -> str:
    """Return the text that `parse_slice` parses to `index`."""
    return f"[{', '.join(map(_format_item, index))}]"


def _format_item(item: Item) -> str:
    if not isinstance(item, slice):
        return "..." if item is ... else str(item)
    bounds = (item.start, item.stop) if item.step is None else (item.start, item.stop, item.step)
    return ":".join("" if bound is None else str(bound) for bound in bounds)


def _parse_item(text: str) -> Item:
    if text == "...":
        return ...
    if text.lower() in _NEW_AXIS:
        return None
    if ":" not in text:
        return _parse_integer(text)
    parts = [part.strip() for part in text.split(":")]
    if len(parts) > 3:
        raise ValueError(f"a range is start:stop:step, but {_quote_text(text)} has more parts")
    item = slice(*(None if part.lower() in ("", "none") else _parse_integer(part) for part in parts))
    if item.step == 0:
        raise ValueError("a range's step cannot be 0")
    return item


def _parse_integer(text: str) -> int:
    if not text:
        raise ValueError("there is nothing before one of its commas; use : for a whole axis")
    if not _INTEGER.fullmatch(text):
        raise ValueError(f"{_quote_text(text)} is not an integer; {_HINT}")
    if sum(map(str.isdigit, text)) > _MAX_DIGITS:
        raise ValueError(f"{_quote_text(text)} is too large")
    return int("".join(text.split()))


def _quote_text(text: str) -> str:
    return repr(text if len(text) <= 60 else f"{text[:57]}...")
