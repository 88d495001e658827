"""Selects the values to keep from a stock client that is watched by run-level checks with health only."""

from collections import Counter

from tfdbg_broker.proto.events import Entry

_MAX_VALUES_PER_TENSOR = 3
_MAX_VALUES_PER_PROGRAM = 500


class OriginValueSelector:
    """Finds the entries at which a non-finite value originates. It takes entries in execution order."""

    def __init__(self) -> None:
        self._run = -1
        self._has_nan: dict[str, bool] = {}  # for each tensor of the run that has a non-finite value
        self._origins: set[str] = set()
        self._previous_origins: set[str] = set()
        self._kept_counts: Counter[str] = Counter()

    def should_keep_value(self, entry: Entry, inputs: tuple[str, ...]) -> bool:
        """Return whether `entry` has a kind of non-finite value that none of its op's `inputs` has.

        An origin that repeats in consecutive runs, such as a mask, is selected only in the first.
        """
        if entry.run != self._run:
            self._run, self._has_nan = entry.run, {}
            self._previous_origins, self._origins = self._origins, set()
        health, tensor = entry.health, entry.tensor
        if health is None or not (health.nan > 0 or health.neg_inf > 0 or health.pos_inf > 0):
            self._has_nan.pop(tensor, None)
            return False
        input_has_nan = [self._has_nan[name] for name in inputs if name in self._has_nan]
        self._has_nan[tensor] = health.nan > 0
        if any(input_has_nan) or (input_has_nan and not health.nan):
            return False
        is_new = tensor not in self._origins and tensor not in self._previous_origins
        self._origins.add(tensor)
        counts = self._kept_counts
        if (
            not is_new
            or counts[tensor] >= _MAX_VALUES_PER_TENSOR
            or counts.total() >= _MAX_VALUES_PER_PROGRAM
        ):
            return False
        counts[tensor] += 1
        return True
