"""The health of every run of a recording, for the strip under the time slider."""

import threading

import numpy as np

from tfdbg_broker.common.tensors import Array
from tfdbg_broker.gateway.views.downsample import OBSERVED, compute_health_flags
from tfdbg_broker.gateway.views.schemas import RunStrip
from tfdbg_broker.store import Recording
from tfdbg_broker.store.reader import queries

_MAX_BINS = 2000
_FIELDS = ("run", "nan", "neg_inf", "pos_inf")


class RunStripCache:
    """Keeps the `HealthFlag` bits of each run, so that every row is scanned only once."""

    def __init__(self) -> None:
        # For each recording id, the number of scanned rows and the flags of each run.
        self._scans: dict[str, tuple[int, Array]] = {}
        self._lock = threading.Lock()

    def get_strip(self, recording: Recording) -> RunStrip:
        """Scan the new rows of `recording`, and return the flags of its runs in bins."""
        run_count = recording.run_count
        with self._lock:
            scanned_rows, flags = self._scans.get(recording.id, (0, np.zeros(0, np.uint8)))
            flags = np.pad(flags, (0, max(run_count - len(flags), 0)))
            start = min(scanned_rows, recording.rows)
            flags[:run_count][queries.find_observed_runs(recording, start=start)] |= OBSERVED
            for runs, *counts in queries.iter_entries(recording, _FIELDS, nonfinite=True, start=start):
                np.bitwise_or.at(flags, runs, compute_health_flags(*counts))
            self._scans[recording.id] = max(scanned_rows, recording.rows), flags
        bin_size = -(-run_count // _MAX_BINS) or 1
        return RunStrip(
            bin_size, np.bitwise_or.reduceat(flags[:run_count], np.arange(0, run_count, bin_size))
        )
