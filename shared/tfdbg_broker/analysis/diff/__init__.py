"""Finds the first tensor, in execution order, at which two recordings differ."""

from tfdbg_broker.analysis.diff.report import RTOL, diff

__all__ = ["RTOL", "diff"]
