"""Finds what a recording did not observe. Every verdict takes its gaps from here."""

from tfdbg_broker.analysis.coverage.gaps import Coverage, Gap, compute_coverage, has_missed_runs

__all__ = ["Coverage", "Gap", "compute_coverage", "has_missed_runs"]
