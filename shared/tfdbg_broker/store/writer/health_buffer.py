"""Collects the health of uncommitted rows, and computes it where the client did not provide it."""

from itertools import chain

import numpy as np

from tfdbg_broker.common.tensors import Array
from tfdbg_broker.health import FIELDS, UNOBSERVED, compute_encoded_health
from tfdbg_broker.proto.events import Health


class HealthBuffer:
    """The caller appends each row, in order, either to `provided` or to `dtypes` and `buffers`."""

    def __init__(self) -> None:
        self.provided: list[tuple[int, Health | None]] = []  # the row and its health
        self.dtypes: list[str] = []
        self.buffers: list[memoryview] = []
        self._computed: list[Array] = []

    def compute_pending(self) -> None:
        """Compute the health of the values in `buffers`, and release them."""
        if self.buffers:
            self._computed.append(compute_encoded_health(self.dtypes, self.buffers))
            self.dtypes, self.buffers = [], []

    def take_table(self, first_row: int) -> Array:
        """Remove and return the health of all rows, of which `first_row` is the first. There must be one."""
        self.compute_pending()
        provided, computed, self.provided, self._computed = self.provided, self._computed, [], []
        if not provided:
            return np.concatenate(computed)
        numbers = chain.from_iterable([health or UNOBSERVED for _, health in provided])
        provided_table = np.fromiter(numbers, np.float64, len(provided) * len(FIELDS)).reshape(
            len(provided), -1
        )
        if not computed:
            return provided_table
        is_provided = np.zeros(len(provided) + sum(map(len, computed)), bool)
        is_provided[[row - first_row for row, _ in provided]] = True
        table = np.empty((len(is_provided), len(FIELDS)))
        table[is_provided], table[~is_provided] = provided_table, np.concatenate(computed)
        return table
