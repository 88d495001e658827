"""Converts a stock client's runtime graphs to the graph that the user wrote."""
