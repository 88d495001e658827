"""Converts TensorFlow's debug dumps into recordings, without importing TensorFlow."""

from tfdbg_broker.importers.importer import ImportResult, find_dumps, import_dump

__all__ = ["ImportResult", "find_dumps", "import_dump"]
