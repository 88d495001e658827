"""Observes traced functions by running instrumented copies of them."""
