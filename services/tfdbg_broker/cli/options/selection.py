"""The options that select entries and elements for `show` and `export`."""

from argparse import ArgumentParser, Namespace

import numpy as np

from tfdbg_broker.common.slicing import compute_sliced_shape, format_slice, parse_slice, parse_time
from tfdbg_broker.common.tensors import Array, Shape
from tfdbg_broker.store import open_store
from tfdbg_broker.store.reader.timeline_selection import TimelineSelection


def add_selection_options(parser: ArgumentParser) -> None:
    """Add the options that `TensorSelection` reads to `parser`."""
    add = parser.add_argument
    add("--time", default="-1", help="an entry index or range: -1 is the latest, : is all (default: -1)")
    add("--slice", default="", help="a NumPy slice of each value, such as '[::5, :2]'")
    add("--device", help="a substring of the device name, for a tensor that is on several devices")
    add("--recording", help="an id, a position or a label from `ls` (default: the last recording)")
    add("--json", action="store_true", help="print strict JSON")


class TensorSelection(TimelineSelection):
    """The selection that the command-line `arguments` specify."""

    def __init__(self, arguments: Namespace) -> None:
        time, index = parse_time(arguments.time), parse_slice(arguments.slice)
        self.recording = open_store(arguments.store).recording(arguments.recording)
        timeline = self.recording.timeline(arguments.tensor.strip(), device=arguments.device)
        super().__init__(timeline, time, index)
        distinct_forms = np.flatnonzero(np.bincount(self.form_ids)).tolist()
        self.forms = [self.recording.forms[form] for form in distinct_forms]

    def get_sliced_shapes(self) -> set[Shape]:
        """Return the distinct shapes after slicing. Raise UserError if the slice does not fit an entry."""
        return {compute_sliced_shape(form.shape, self.index) for form in self.forms}

    def read(self) -> Array:
        """Read the selected values. A time range adds a leading axis."""
        return np.asarray(self.timeline[self.time, *self.index])

    def describe_selection(self) -> dict[str, object]:
        """Return the fields that identify this selection in `--json` output."""
        entry = self.timeline.entry(int(self.times[-1]))
        return {
            "recording": self.recording.id,
            "tensor": self.timeline.tensor,
            "device": self.timeline.device,
            "dtype": entry.dtype,
            "shape": entry.shape,
            "slice": format_slice(self.index),
            "runs": self.runs,
        }
