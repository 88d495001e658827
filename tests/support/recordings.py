"""Queries and checks on a probe's recording that are the same for every framework."""

import linecache
from contextlib import nullcontext

from tfdbg_broker.store import open_store


class NoProbe:
    """The user API of a probe without any effect, for the reference run of a program."""

    def run(self, phase=""):
        return nullcontext()

    def scope(self, name):
        return nullcontext()

    def report(self, **values):
        pass


def get_last_recording(broker):
    """Return the latest recording in the store of `broker`."""
    return open_store(broker.store).recordings[-1]


def get_source_line(recording, node):
    """Return the stripped text of the user's line that created `node`."""
    frame = recording.graph.line(node)
    return linecache.getline(frame.file, frame.line).strip()


def find_nodes(recording, **expected_fields):
    """Return the nodes of `recording` whose fields equal `expected_fields`."""
    return [
        node
        for node in recording.graph.nodes.values()
        if all(getattr(node, field) == value for field, value in expected_fields.items())
    ]


def list_run_tensors(recording, run):
    """Return the tensor name of each entry of `run`, in execution order."""
    return [entry.watch.tensor for entry in recording.entries(recording.get_run_rows(run))]


def list_nonfinite_tensors(recording):
    """Return the tensor name of each entry of `recording` that has a non-finite value."""
    return [entry.watch.tensor for entry in recording.entries(recording.index["bad"].nonzero()[0])]


def get_notices(recording):
    """Return the text of each notice of `recording`, by code."""
    return {notice.code: notice.text for notice in recording.notices}


def assert_finished(recording):
    """Assert that `recording` ended normally, without a fault in the probe."""
    assert get_notices(recording).get("probe-failed") is None
    assert recording.status == "finished"
