"""Small helpers that several views share."""

import numpy as np

from tfdbg_broker.errors import UserError
from tfdbg_broker.gateway.views.schemas import Labels
from tfdbg_broker.store import EntryInfo, Recording


def get_entry(recording: Recording, row: int) -> EntryInfo:
    """Return the entry at `row` of `recording`. Raise UserError if `row` is out of range."""
    if not 0 <= row < recording.rows:
        raise UserError(f"recording {recording.id} has no row {row}")
    return recording.entry(row)


def get_graph_version(recording: Recording) -> str:
    """Return a key that changes whenever the graph of `recording` does."""
    return f"{recording.id} {recording.graph_version}"


def encode_labels(texts: list[str]) -> Labels:
    """Dictionary-encode `texts`, which has few distinct values."""
    indexes = {text: index for index, text in enumerate(dict.fromkeys(texts))}
    return Labels(list(indexes), np.fromiter(map(indexes.get, texts), np.int32, len(texts)))
