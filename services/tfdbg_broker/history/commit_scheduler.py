"""Schedules commits: infrequent while segments keep arriving, and prompt after they stop. It does no I/O."""

import math

# Together with ingest's own batching delay, the maximum stays well below one second.
_MIN_DELAY_SECONDS, _MAX_DELAY_SECONDS = 0.05, 0.4
_DELAY_TO_COMMIT_RATIO = 20  # commits take about a twentieth of the time
_IDLE_INTERVAL_FACTOR = 1.5  # the input counts as idle after this multiple of the recent arrival interval
_INTERVAL_DECAY = 0.8


class CommitScheduler:
    """Computes the deadline of the next commit from arrival times and commit durations."""

    def __init__(self) -> None:
        self._delay = _MIN_DELAY_SECONDS
        self._deadline = math.inf
        self._last_arrival = 0.0
        self._arrival_interval = 0.0  # a decaying maximum of the time between two segments

    @property
    def deadline(self) -> float:
        """The monotonic time of the next commit, or infinity if nothing is uncommitted."""
        if self._deadline == math.inf:
            return math.inf
        return min(self._deadline, self._last_arrival + _IDLE_INTERVAL_FACTOR * self._arrival_interval)

    def record_arrival(self, now: float) -> None:
        """Record that a segment arrived at the monotonic time `now`."""
        interval = min(now - self._last_arrival, _MAX_DELAY_SECONDS)
        self._arrival_interval = max(interval, self._arrival_interval * _INTERVAL_DECAY)
        self._last_arrival, self._deadline = now, min(self._deadline, now + self._delay)

    def record_commit(self, duration_seconds: float) -> None:
        """Clear the deadline, and scale the next delay to the commit's `duration_seconds`."""
        delay = duration_seconds * _DELAY_TO_COMMIT_RATIO
        self._delay = min(max(delay, _MIN_DELAY_SECONDS), _MAX_DELAY_SECONDS)
        self.cancel()

    def cancel(self) -> None:
        """Clear the deadline."""
        self._deadline = math.inf
