"""Selects the `OpSemantics` table of a recording."""

from functools import cache
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

from tfdbg_broker.analysis.op_semantics.table import OpSemantics
from tfdbg_broker.store import Recording

_DEFAULT_CLIENT = "tensorflow"


@cache
def load_tables() -> dict[str, OpSemantics]:
    """Load the tables of this package, and return them by client name."""
    names = (module.name for module in iter_modules([str(Path(__file__).parent)]))
    tables = (getattr(import_module(f"{__package__}.{name}"), "SEMANTICS", None) for name in names)
    return {client: table for table in tables if table for client in table.clients}


def get_op_semantics(recording: Recording) -> OpSemantics:
    """Return the table for the client of `recording`. A client without a table uses TensorFlow's."""
    tables = load_tables()
    return tables.get(recording.opened.client) or tables[_DEFAULT_CLIENT]
