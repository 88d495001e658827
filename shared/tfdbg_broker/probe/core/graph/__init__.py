"""Builds the graph of a running program, with its names, scopes and call stacks."""
