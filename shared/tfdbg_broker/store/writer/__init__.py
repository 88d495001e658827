"""Creates stores and writes recordings."""
