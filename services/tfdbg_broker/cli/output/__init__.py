"""Formats results for the terminal and for files."""
