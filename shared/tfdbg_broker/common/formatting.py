"""Formats numbers for messages."""


def format_count(count: int, noun: str, plural: str = "") -> str:
    """Format `count` and `noun`, such as `1 run` or `1,200 runs`. `plural` replaces an irregular `noun`."""
    return f"{count:,} {noun if count == 1 else plural or f'{noun}s'}"
