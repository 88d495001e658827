"""Copies the large inputs and outputs of an op that creates a non-finite value, while they still exist.

Small tensors are always copied, so they need no handling here.
"""

from collections.abc import Sequence

from tfdbg_broker.common import limits
from tfdbg_broker.probe.core import is_non_finite_origin
from tfdbg_broker.probe.torch.tensors.snapshot import TensorSnapshot
from tfdbg_broker.probe.torch.tensors.storage_state import TensorVersion

_MAX_BYTES_PER_RUN = 256 * limits.MIB


class OriginCapture:
    """Captures the values at the origins of one run."""

    def __init__(self) -> None:
        self._copied_bytes = 0
        self._provisional: list[TensorSnapshot] = []  # copied only in case their op is an origin

    def copy_before_overwrite(self, snapshot: TensorSnapshot) -> None:
        """Copy `snapshot` before an in-place op overwrites it. `capture_if_origin` may release the copy."""
        if not (snapshot.has_copy or snapshot.is_recorded):
            snapshot.capture_value()
            self._provisional.append(snapshot)

    def capture_if_origin(self, inputs: Sequence[TensorVersion], outputs: Sequence[TensorVersion]) -> None:
        """Copy an op's `inputs` and `outputs` if it is an origin, or else release provisional copies."""
        snapshots = _list_snapshots((*inputs, *outputs))
        if all(snapshot.is_small or snapshot.is_recorded for snapshot in snapshots):
            return
        input_snapshots = _list_snapshots(inputs)
        provisional = [snapshot for snapshot in input_snapshots if snapshot in self._provisional]
        if self._copied_bytes < _MAX_BYTES_PER_RUN and is_non_finite_origin(
            (snapshot.count_nonfinite() for snapshot in input_snapshots),
            (snapshot.count_nonfinite() for snapshot in _list_snapshots(outputs) if snapshot.watched),
        ):
            for snapshot in snapshots:
                if not snapshot.is_recorded:
                    snapshot.capture_value()
                    self._copied_bytes += snapshot.nbytes
        else:
            for snapshot in provisional:
                snapshot.drop_copy()
        self._provisional = [snapshot for snapshot in self._provisional if snapshot not in provisional]


def _list_snapshots(versions: Sequence[TensorVersion]) -> list[TensorSnapshot]:
    return [version.snapshot for version in versions if version.snapshot is not None]
