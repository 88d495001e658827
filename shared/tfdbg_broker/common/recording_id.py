"""Generates recording ids."""

import secrets
import time

_last_timestamp_microseconds = 0


def generate_recording_id() -> str:
    """Return a new recording id. It starts with the time in UTC, so ids sort in order of creation."""
    global _last_timestamp_microseconds
    _last_timestamp_microseconds = max(time.time_ns() // 1000, _last_timestamp_microseconds + 1)
    seconds, microseconds = divmod(_last_timestamp_microseconds, 1_000_000)
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(seconds))}-{microseconds:05x}{secrets.token_hex(1)}"
