"""Utilities that depend on no other package but `errors` and `proto`."""
