"""Converts samples to entries in bulk, and keeps the values of an op that creates a non-finite value."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from msgspec.structs import replace

from tfdbg_broker import health
from tfdbg_broker.common import limits, tensors
from tfdbg_broker.common.tensors import Array
from tfdbg_broker.probe.core.graph.builder import OutputSlot
from tfdbg_broker.probe.core.origins import NonFiniteCounts, is_non_finite_origin
from tfdbg_broker.proto.control import Keep
from tfdbg_broker.proto.events import Entry, Health

# The limit for unsent samples. Up to twice as much is retained in case it is the input of an origin.
MAX_BUFFERED_BYTES = 256 * limits.MIB
_MAX_BUFFERED_COUNT = 20_000
_MAX_UNSENT_VALUE_BYTES = 32 * limits.MIB  # of samples whose values are kept
_MAX_CAPTURES_PER_TENSOR = 3
_MAX_CAPTURE_COUNT = 500
_MAX_VALUE_BYTES = limits.TENSOR_BYTES - limits.MIB
_SENT_DATA = memoryview(b"")

# A tensor's latest sample, which is None once `_release_values` has dropped it, and its entry if it has one.
type _Observation = tuple[OutputSlot, Any, Entry | None]


class Sample(Protocol):
    """A tensor's value at one moment, in a form that its `SampleBackend` can read."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The tensor's shape."""

    @property
    def nbytes(self) -> int:
        """The memory that a reference to this sample keeps allocated."""


class SampleBackend(Protocol):
    """Reads an adapter's samples."""

    def compute_health(self, samples: Sequence[Any]) -> Array:
        """Return a row for each of `samples`, as `health.compute_health_table` does.

        It is called once per run, unless the run pauses or is flushed early.
        """

    def get_array(self, sample: Any) -> Array | None:
        """Return `sample` as a host array that is never modified, or None if it has been overwritten."""


class NumpyBackend:
    """The backend whose samples are NumPy arrays that are not modified afterwards."""

    def compute_health(self, samples: Sequence[Array]) -> Array:
        """Return a health row for each of `samples`."""
        return health.compute_health_table(samples)

    def get_array(self, sample: Array) -> Array:
        """Return `sample` itself."""
        return sample


class EntryBuffer:
    """The unsent samples and entries of the current run."""

    def __init__(self, backend: SampleBackend) -> None:
        self.oversized_tensors: dict[str, None] = {}  # those with a value above the limit, in order
        self._backend = backend
        self._slots: list[OutputSlot] = []
        self._samples: list[Any] = []
        self._keeps: list[Keep] = []
        self._entries: list[Entry] = []
        self._byte_count = 0
        self._value_bytes = 0  # the part of `_byte_count` that is sent, and so need not be retained
        # By tensor, in two generations so that the older one can be released.
        self._recent: dict[str, _Observation] = {}
        self._older: dict[str, _Observation] = {}
        self._recent_bytes = 0
        self._origins: set[str] = set()  # tensors at which a non-finite value originated in this run
        self._previous_origins: set[str] = set()
        self._capture_counts: Counter[str] = Counter()

    @property
    def is_full(self) -> bool:
        """Whether the buffer must be flushed."""
        return (
            self._byte_count > MAX_BUFFERED_BYTES
            or self._value_bytes > _MAX_UNSENT_VALUE_BYTES
            or len(self._slots) + len(self._entries) > _MAX_BUFFERED_COUNT
        )

    @property
    def has_unsent(self) -> bool:
        """Whether the buffer holds any sample or entry."""
        return bool(self._slots or self._entries)

    def add(self, slot: OutputSlot, sample: Sample, keep: Keep) -> None:
        """Add `sample` for `slot`. With `keep` "nothing", it gets an entry only as the input of an origin."""
        self._slots.append(slot)
        self._samples.append(sample)
        self._keeps.append(keep)
        self._byte_count += sample.nbytes
        if keep == "values":
            self._value_bytes += sample.nbytes

    def extend(self, slots: Sequence[OutputSlot], samples: Sequence[Sample], keeps: Sequence[Keep]) -> None:
        """Add the parallel sequences `slots`, `samples` and `keeps`, as `add` does for one of each."""
        self._slots += slots
        self._samples += samples
        self._keeps += keeps
        sizes = [sample.nbytes for sample in samples]
        self._byte_count += sum(sizes)
        if "values" in keeps:
            self._value_bytes += sum(
                [size for size, keep in zip(sizes, keeps, strict=True) if keep == "values"]
            )

    def build_last_entry(self, run: int) -> Entry:
        """Return the entry in `run` of the sample that was added last, with its health."""
        self._convert_samples(run, needs_health=True)
        return self._entries[-1]

    def keep_value(self, entry: Entry, sample: Sample) -> None:
        """Attach the value of `sample` to `entry`, unless it has one, or the value is lost or too large."""
        if entry.data is not None:
            return
        # Checked before the backend copies the value, where the shape alone decides it.
        if math.prod(entry.shape) * tensors.get_numpy_dtype(entry.dtype).itemsize <= _MAX_VALUE_BYTES:
            if (array := self._backend.get_array(sample)) is None:
                return
            if (data := tensors.encode(array)).nbytes <= _MAX_VALUE_BYTES:
                entry.data = data
                return
        self.oversized_tensors[entry.tensor] = None

    def take_entries(self, run: int) -> list[Entry]:
        """Remove and return the unsent entries of `run`, in execution order."""
        self._convert_samples(run, needs_health=False)
        entries, self._entries = self._entries, []
        if self._value_bytes > _MAX_UNSENT_VALUE_BYTES:
            self._release_values(entries)
            self._byte_count -= self._value_bytes
        self._recent_bytes += self._byte_count
        self._byte_count = self._value_bytes = 0
        if self._recent_bytes > MAX_BUFFERED_BYTES:
            self._older, self._recent, self._recent_bytes = self._recent, {}, 0
        return entries

    def end_run(self) -> None:
        """Release all samples and entries."""
        self._slots, self._samples, self._keeps, self._entries = [], [], [], []
        self._recent, self._older = {}, {}
        self._byte_count = self._value_bytes = self._recent_bytes = 0
        self._previous_origins, self._origins = self._origins, set()

    def _release_values(self, entries: list[Entry]) -> None:
        """Drop the references to the values that `entries` carry, which are never sent twice."""
        for entry in entries:
            observation = self._recent.get(entry.tensor)
            if observation and observation[2] is entry and entry.data is not None:
                self._recent[entry.tensor] = (observation[0], None, replace(entry, data=_SENT_DATA))

    def _convert_samples(self, run: int, needs_health: bool) -> None:
        """Convert the buffered samples to entries of `run`. With `needs_health`, all get their health."""
        slots, samples, keeps = self._slots, self._samples, self._keeps
        self._slots, self._samples, self._keeps = [], [], []
        healths: Sequence[Health | None] = [None] * len(slots)
        has_non_finite = False
        # If every value is sent, the broker computes the health, at no cost to the program.
        if needs_health or "health" in keeps:
            healths, has_non_finite = self._compute_healths(samples, keeps)
        recent, entries = self._recent, self._entries
        for slot, sample, keep, sample_health in zip(slots, samples, keeps, healths, strict=True):
            entry = None
            if keep != "nothing":
                entry = _build_entry(slot, sample, run, sample_health)
                if keep == "values":
                    self.keep_value(entry, sample)
                if has_non_finite and sample_health and any(counts := _count_non_finite(sample_health)):
                    self._capture_origin(slot, sample, entry, counts)
                if entry.data is None and sample_health is None:
                    entry.health = self._compute_sample_health(slot, sample)
                entries.append(entry)
            recent[slot.tensor] = (slot, sample, entry)

    def _compute_healths(self, samples: list[Any], keeps: list[Keep]) -> tuple[Sequence[Health | None], bool]:
        """Return the health of `samples`, None where `keeps` has "nothing", and whether any is non-finite."""
        has_unkept = "nothing" in keeps
        if has_unkept:
            samples = [sample for sample, keep in zip(samples, keeps, strict=True) if keep != "nothing"]
        table = self._backend.compute_health(samples)
        healths: Sequence[Health | None] = health.table_to_healths(table)
        if has_unkept:
            rows = iter(healths)
            healths = [None if keep == "nothing" else next(rows) for keep in keeps]
        return healths, bool((table[:, health.NON_FINITE_COLUMNS] > 0).any())

    def _compute_sample_health(self, slot: OutputSlot, sample: Sample | None) -> Health | None:
        if sample is None or slot.dtype in tensors.TEXT_DTYPES:
            return None
        return health.row_to_health(self._backend.compute_health([sample])[0])

    def _capture_origin(
        self, slot: OutputSlot, sample: Sample, entry: Entry, counts: NonFiniteCounts
    ) -> None:
        """Keep the input and output values of the op of `slot` if it is an origin, but was not last run.

        `sample` is the op's output, `entry` is its entry, and `counts` are its non-finite counts.
        """
        if slot.node.role == "weight" and self._capture_counts:
            return
        inputs: list[tuple[_Observation, Health | None]] = []

        def measure_inputs() -> Iterator[NonFiniteCounts]:
            for name in dict.fromkeys(slot.node.inputs):
                if observation := self._recent.get(name) or self._older.get(name):
                    input_slot, input_sample, input_entry = observation
                    input_health = input_entry.health if input_entry else None
                    input_health = input_health or self._compute_sample_health(input_slot, input_sample)
                    inputs.append((observation, input_health))
                    if input_health:
                        yield _count_non_finite(input_health)

        if not is_non_finite_origin(measure_inputs(), [counts]):
            return
        is_new = slot.tensor not in self._origins and slot.tensor not in self._previous_origins
        self._origins.add(slot.tensor)
        if not is_new or self._capture_counts[slot.tensor] >= _MAX_CAPTURES_PER_TENSOR:
            return
        if self._capture_counts.total() >= _MAX_CAPTURE_COUNT:
            return
        self._capture_counts[slot.tensor] += 1
        unsent_ids = set(map(id, self._entries))
        for (input_slot, input_sample, input_entry), input_health in inputs:
            if input_entry and (input_entry.data is not None or id(input_entry) in unsent_ids):
                self.keep_value(input_entry, input_sample)
                continue
            if input_entry:
                extra_entry = replace(input_entry)
            else:
                extra_entry = _build_entry(input_slot, input_sample, entry.run, input_health)
            self.keep_value(extra_entry, input_sample)
            if extra_entry.data is not None:
                self._entries.append(extra_entry)
                self._recent[input_slot.tensor] = (input_slot, input_sample, extra_entry)
        self.keep_value(entry, sample)


def _build_entry(slot: OutputSlot, sample: Sample, run: int, sample_health: Health | None) -> Entry:
    if slot.dtype in tensors.TEXT_DTYPES:
        sample_health = None
    return Entry(slot.tensor, slot.node.device, run, slot.dtype, sample.shape, None, sample_health)


def _count_non_finite(value_health: Health) -> NonFiniteCounts:
    """Return the observed NaN and infinity counts of `value_health`."""
    return max(value_health.nan, 0), max(value_health.neg_inf, 0) + max(value_health.pos_inf, 0)
