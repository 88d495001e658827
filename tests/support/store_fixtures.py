"""Fixtures for tests that write a store."""

import pytest

from tfdbg_broker.store.format import schema
from tfdbg_broker.store.io import file_writer
from tfdbg_broker.store.writer import transaction, value_writer
from tfdbg_broker.store.writer.store_setup import create_store


@pytest.fixture
def path(tmp_path):
    return create_store(tmp_path / "store")


@pytest.fixture
def small_chunks(monkeypatch):
    """Shrink the chunk sizes so that a few kilobytes cross every boundary. The store records them."""
    monkeypatch.setattr(value_writer, "CHUNK_BYTES", 256)
    monkeypatch.setattr(value_writer, "DEDICATED_CHUNK_BYTES", 1024)
    monkeypatch.setattr(transaction, "DEDICATED_CHUNK_BYTES", 1024)
    monkeypatch.setattr(file_writer, "DIRECT_BYTES", 512)
    monkeypatch.setattr(schema, "TABLE_CHUNK_ROWS", 32)
