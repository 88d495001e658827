"""Reads recordings as immutable snapshots."""
