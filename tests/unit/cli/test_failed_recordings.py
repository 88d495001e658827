"""`ls` and `show` on recordings that failed, or that did not observe everything."""

import json
import re

import pytest

from tests.support.cli_runner import run_command
from tests.unit.store.model import CLOSED, OPENED, build_entry, build_run_events, write_batches
from tests.unit.store.test_exceptions import CAUGHT, FAILED, FINAL, FIRST_RUN
from tfdbg_broker.proto.events import Notice, RecordingOpened
from tfdbg_broker.store.writer.store_setup import create_store

MISSED = Notice("runs-missed", "The broker was unreachable.")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = create_store(tmp_path_factory.mktemp("failed") / "store")
    recordings = {
        "complete.py": [*FIRST_RUN, CLOSED],
        "late.py": [*FIRST_RUN, MISSED, CLOSED],
        "blank.py": [*build_run_events(0, [build_entry("x:0", 0, 1.0, data=None)]), CLOSED],
        "empty.py": [FINAL, FAILED],
        "crash.py": [*FIRST_RUN, CAUGHT, FINAL, FAILED],
    }
    for index, (label, events) in enumerate(recordings.items()):
        write_batches(
            path, [[RecordingOpened(label, "torch", 1.8e9, rank=index), *events]], recording=f"id-{index}"
        )
    return path


def test_ls_and_show_print_the_exception(store):
    listing = run_command("ls", store).out
    assert re.search(r"^4 .* crash\.py .* failed .* IndexError$", listing, re.M)
    for text in (listing, run_command("show", store, "x:0").out):
        assert r"The program failed in run 1 at train.py:12: IndexError: index <b>7</b>\x1b[2J" in text
        assert "continued after 1 exception, the last in run 0: MemoryError" in text


def test_json_output_includes_the_exception(store):
    recordings = json.loads(run_command("ls", store, "--json").out)["recordings"]
    assert (recordings[0]["exception"], recordings[4]["rank"]) == (None, 4)
    for result in (recordings[4], json.loads(run_command("show", store, "x:0", "--json").out)):
        fields = [result["exception"][name] for name in ("type", "message", "traceback", "run")]
        assert (result["status"], fields) == ("failed", [FINAL.type, FINAL.message, FINAL.traceback, 1])


@pytest.mark.parametrize(
    ("label", "reason"),
    [("late.py", "unreachable"), ("blank.py", "not counted in 1 entry"), ("crash.py", "IndexError")],
)
def test_ls_bad_is_inconclusive_when_observation_has_gaps(store, label, reason):
    text = run_command("ls", store, "--bad", "--recording", label).out
    assert "inconclusive" in text and reason in text
    gaps = json.loads(run_command("ls", store, "--bad", "--json", "--recording", label).out)["gaps"]
    assert any(reason in gap for gap in gaps)


def test_ls_bad_reports_what_was_checked(store):
    def list_nonfinite_tensors(label, *arguments):
        return run_command("ls", store, "--bad", "--recording", label, *arguments).out.splitlines()[-1]

    assert (
        list_nonfinite_tensors("complete.py") == "No NaN or infinity was observed in the 1 recorded tensor."
    )
    assert list_nonfinite_tensors("complete.py", "--match", "typo").startswith("No tensor matches")
    assert list_nonfinite_tensors("empty.py").startswith("No tensor was recorded")


def test_entries_without_health_are_labelled(store):
    assert "health not observed in 1 entry" in run_command("ls", store, "--recording", "blank.py").out
    text = run_command("show", store, "x:0", "--time", ":", "--recording", "blank.py").out
    assert "Health was not observed in 1 entry" in text and "Only its health" not in text


def test_rm_deletes_nothing_for_an_ambiguous_label(tmp_path):
    for name in ("first", "second"):
        write_batches(create_store(tmp_path), [[OPENED, CLOSED]], recording=name)
    result = run_command("rm", tmp_path, "train.py")
    assert result.code == 2 and "1 (second), 0 (first)" in result.err
    assert run_command("rm", tmp_path, "first").code == 0
    assert "Deleted second" in run_command("rm", tmp_path, "train.py").out
