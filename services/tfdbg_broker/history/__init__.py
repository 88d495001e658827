"""Writes what ingest receives to the store, exactly once."""
