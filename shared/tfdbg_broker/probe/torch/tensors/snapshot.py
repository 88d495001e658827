"""The interface of a tensor's captured value and health. The `capture` package implements it."""

from collections.abc import Sequence
from typing import Self

from msgspec import Struct

from tfdbg_broker import health
from tfdbg_broker.common.tensors import Array
from tfdbg_broker.probe.torch.tensors.layout import SMALL_BYTES, Layout


class TensorSnapshot(Struct, eq=False, gc=False):
    """The value or health of a tensor when its op returned: the probe core's `Sample`.

    The recorder's timer thread passes `may_read_storage=False`. It may use only what is already captured,
    because an op on the program's thread may be writing or freeing the tensor's storage.
    """

    layout: Layout
    shape: tuple[int, ...]
    nbytes: int = 0  # the size of its copy
    watched: bool = True  # False if it is needed only as the input of a non-finite op
    is_recorded: bool = False  # it was copied for an entry, so `OriginCapture` needs no second copy
    health_row: Array | None = None

    @property
    def is_small(self) -> bool:
        """Whether the tensor is small enough to be always copied."""
        return self.layout.nbytes <= SMALL_BYTES

    @property
    def has_copy(self) -> bool:
        """Whether the value is captured."""
        raise NotImplementedError

    @property
    def has_health(self) -> bool:
        """Whether the health is captured."""
        return self.health_row is not None

    def capture_value(self) -> None:
        """Copy the value, unless it is already copied, overwritten, too large or unreadable."""
        raise NotImplementedError

    def capture_health(self) -> None:
        """Measure the health from the copy or the storage, unless it is already measured or unreadable."""
        raise NotImplementedError

    def drop_copy(self) -> None:
        """Release the copy of a large tensor."""
        raise NotImplementedError

    def take_array(self, may_read_storage: bool) -> Array | None:
        """Return the value in host memory, or None if it is lost, and release the copy of a large tensor.

        Without `may_read_storage`, use only a copy that already exists.
        """
        raise NotImplementedError

    @classmethod
    def compute_health_table(cls, snapshots: Sequence[Self], may_read_storage: bool) -> Array:
        """Return a health row for each of `snapshots`, computed in as few kernel calls as possible.

        Without `may_read_storage`, use only what is already captured.
        """
        raise NotImplementedError

    def inherit_health(self, source: "TensorSnapshot") -> None:
        """Reuse the health of `source`, which has the same elements in another arrangement."""
        self.health_row = source.health_row

    def count_nonfinite(self) -> tuple[int, int]:
        """Return the counts of NaN and infinity, or zeros if that would require waiting for a device."""
        if (row := self.health_row) is None:
            return 0, 0
        return int(row[health.NAN_COLUMN]), int(row[health.NEG_INF_COLUMN] + row[health.POS_INF_COLUMN])
