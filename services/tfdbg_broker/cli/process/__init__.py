"""Runs and supervises the service processes."""
