"""A recording has the text that ran, or flags the file."""

import importlib
import linecache
import sys

import pytest

from tests.support.numpy_probe import NumpyProbe
from tfdbg_broker.graph.frame_filter import get_library_frame
from tfdbg_broker.store import open_store

ORIGINAL = "def run_step(probe):\n    probe.observe_array('value', 1.0)\n"
EDITED = "# A new first line.\ndef run_step(probe):\n    probe.observe_array('value', 2.0)\n"


@pytest.fixture
def import_source(tmp_path, monkeypatch):
    def import_model(directory_name):
        (directory := tmp_path / directory_name).mkdir()
        (path := directory / "edited_model.py").write_text(ORIGINAL)
        monkeypatch.syspath_prepend(directory)
        return importlib.import_module("edited_model"), path

    yield import_model
    del sys.modules["edited_model"]


def test_node_has_the_call_stack_of_the_selected_run(broker):
    phases = ["train", "evaluate", "train", "predict", "evaluate"]
    with NumpyProbe(broker.address) as probe:
        for phase in phases:
            with probe.run(phase):
                if phase == "evaluate":
                    probe.observe_array("layer", 2.0)
                else:
                    probe.observe_array("layer", 1.0)
                probe.observe_array(phase, 0.0)
    recording = open_store(broker.store).recordings[-1]
    frames = [recording.graph.select_run(run.kind.graphs).line("layer") for run in recording.runs]
    lines = [recording.sources[frame.file][frame.line - 1] for frame in frames]
    assert ["2.0" in line for line in lines] == [phase == "evaluate" for phase in phases]


def record_step(broker, module):
    with NumpyProbe(broker.address) as probe:
        module.run_step(probe)
    return open_store(broker.store).recordings[-1]


def test_reloaded_module_is_stored_with_new_text(broker, import_source):
    module, path = import_source("project")
    linecache.getlines(str(path))
    first = record_step(broker, module)
    path.write_text(EDITED)
    second = record_step(broker, importlib.reload(module))
    for recording, text in ((first, ORIGINAL), (second, EDITED)):
        assert recording.sources[str(path)] == text.splitlines()
        assert not recording.notices and not recording.modified_sources


@pytest.mark.parametrize("was_recorded_before", [True, False])
def test_file_edited_after_import_is_flagged(broker, import_source, was_recorded_before):
    module, path = import_source("project")
    if was_recorded_before:
        record_step(broker, module)
    path.write_text(EDITED)
    recording = record_step(broker, module)
    (notice,) = recording.notices
    assert recording.sources[str(path)] == (ORIGINAL if was_recorded_before else EDITED).splitlines()
    assert recording.modified_sources == {str(path)}
    assert notice.code == "source-modified" and str(path) in notice.text


def test_reload_during_recording_flags_file(broker, import_source):
    module, path = import_source("project")
    with NumpyProbe(broker.address) as probe:
        for text in (ORIGINAL, EDITED):
            path.write_text(text)
            with probe.run():
                importlib.reload(module).run_step(probe)
    recording = open_store(broker.store).recordings[-1]
    assert recording.sources[str(path)] == EDITED.splitlines()
    assert recording.modified_sources == {str(path)}


def test_installed_model_has_frame_and_source(broker, import_source):
    module, path = import_source("site-packages")
    recording = record_step(broker, module)
    frame = get_library_frame(recording.graph.stack("value"))
    assert (frame.file, frame.line, recording.graph.line("value").file) == (str(path), 2, __file__)
    assert recording.sources[str(path)] == ORIGINAL.splitlines()
