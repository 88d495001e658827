"""Joins the entries of a run to its graph and to the source code."""
