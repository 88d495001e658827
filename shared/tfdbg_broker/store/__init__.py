"""Reads recordings: `open_store("tfdbg-store").recordings[-1]["dense/Relu:0"][-1]`."""

from tfdbg_broker.proto.events import ProgramException
from tfdbg_broker.store.errors import (
    BadIndex,
    DamagedStore,
    NewerFormat,
    ShapesDiffer,
    UnknownTensor,
    ValueNotKept,
)
from tfdbg_broker.store.format.schema import Form, Watch
from tfdbg_broker.store.reader.entry_reader import EntryInfo
from tfdbg_broker.store.reader.recording import Recording
from tfdbg_broker.store.reader.runs import RunInfo
from tfdbg_broker.store.reader.snapshot import Series
from tfdbg_broker.store.reader.store import Store, open_store
from tfdbg_broker.store.reader.timeline import Timeline

__all__ = [
    "BadIndex",
    "DamagedStore",
    "EntryInfo",
    "Form",
    "NewerFormat",
    "ProgramException",
    "Recording",
    "RunInfo",
    "Series",
    "ShapesDiffer",
    "Store",
    "Timeline",
    "UnknownTensor",
    "ValueNotKept",
    "Watch",
    "open_store",
]
