"""Client libraries. `core` knows no framework; `tensorflow`, `keras` and `torch` adapt one each to it."""
