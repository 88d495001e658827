"""A store in format 2 must be fully readable by every later release. Never regenerate the archive.

It holds a failed recording with one of every field that the format added, and a compacted copy of it.
"""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr

from tfdbg_broker.store import open_store

WEIGHTS = np.arange(3, dtype=np.float32).repeat(2048).reshape(3, 1024, 2)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format-2")
    shutil.unpack_archive(Path(__file__).with_name("format-2.tar.xz"), directory, filter="data")
    return directory / "store"


@pytest.fixture(params=[0, 1], ids=["raw", "compacted"])
def recording(path, request):
    recording = open_store(path).recording(f"train.py (rank {request.param})")
    assert (recording.manifest.format, recording.rank) == (2, request.param)
    assert recording.compacted == bool(request.param)
    return recording


def test_values_are_readable_through_store_and_plain_zarr(path, recording):
    np.testing.assert_array_equal(recording["weight"][:], WEIGHTS, strict=True)
    watches = zarr.open_group(path / "recordings" / recording.id / "watches", mode="r")
    np.testing.assert_array_equal(watches["0"][:], WEIGHTS, strict=True)
    assert recording.runs.complete.tolist() == [True, False, False]


def test_exceptions_are_readable(recording):
    caught, final = recording.exceptions
    assert (recording.status, recording.exception) == ("failed", final)
    assert (caught.type, caught.message, caught.run, caught.node) == ("ValueError", "bad batch", 1, None)
    assert (final.type, final.run, final.node, final.op) == ("IndexError", 2, "embedding", "aten.embedding")
    assert final.traceback.endswith("IndexError: index out of range\n")
    assert [(frame.file, frame.line, frame.user) for frame in final.frames] == [("train.py", 1, True)]
    weight, indices = final.inputs
    assert (weight.tensor, weight.dtype, weight.shape) == ("weight:0", "float32", (1024, 2))
    np.testing.assert_equal(weight.health[6:], (-math.inf, math.inf, math.nan, 0.5))
    assert (indices.tensor, indices.health) == (None, None)


def test_job_keys_variable_kinds_and_modified_sources_are_readable(recording):
    assert recording.opened.job_keys == ("group:example",)
    assert recording.graph.nodes["weight"].variable_kind == "parameter"
    assert (recording.sources, recording.modified_sources) == ({"train.py": ["table(ids)"]}, {"train.py"})
