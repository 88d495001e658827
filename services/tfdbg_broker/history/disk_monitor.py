"""Detects that the store's disk is nearly full, early enough for the data in transit to fit."""

import shutil

from tfdbg_broker.common import limits

_RESERVE_BYTES = limits.GIB
_HYSTERESIS_FACTOR = 1.1  # so that clients do not pause and resume with each file created or deleted


class DiskMonitor:
    """Compares the free space of the file system that contains `path` with a reserve."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._warning: str | None = None

    def get_warning(self, buffered_bytes: int) -> str | None:
        """Return a warning if writing `buffered_bytes` would leave less than the reserve, or else None."""
        usage = shutil.disk_usage(self._path)
        reserve_bytes = min(_RESERVE_BYTES, usage.total / 4)
        resume_bytes = reserve_bytes * _HYSTERESIS_FACTOR
        free_bytes = max(usage.free - buffered_bytes, 0)
        if free_bytes >= (resume_bytes if self._warning else reserve_bytes):
            self._warning = None
        elif self._warning is None:
            self._warning = (
                f"The disk of {self._path} is nearly full, so clients pause if they record values. They "
                f"continue once {resume_bytes / 1e6:,.0f} MB are free (`tfdbg-broker rm` and `compact` "
                "free space), or when you choose health only."
            )
        return self._warning
