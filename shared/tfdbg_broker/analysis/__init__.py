"""Analyses of recordings: `explain` finds the origin of non-finite values, `diff` the first difference."""
