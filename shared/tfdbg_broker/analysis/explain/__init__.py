"""Finds where the non-finite values of a recording originated, and which of them caused harm."""

from tfdbg_broker.analysis.explain.report import explain

__all__ = ["explain"]
