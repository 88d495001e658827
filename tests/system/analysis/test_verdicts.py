"""The verdicts of `explain` on real programs that crash, are not observed, or have several ranks."""

import json

import pytest

from tests.support.broker import Broker
from tests.support.cli_runner import run_command
from tests.support.clients import ROOT, ClientProgram
from tfdbg_broker.analysis.jobs import explain_job
from tfdbg_broker.store import open_store

SCRIPT = ROOT / "tests/support/analysis/failing_programs.py"


@pytest.fixture(scope="module")
def brokers(tmp_path_factory):
    directory = tmp_path_factory.mktemp("verdicts")
    source = f"import runpy; runpy.run_path({str(SCRIPT)!r}, run_name='__main__')"
    with (
        Broker(directory, "--health") as broker,
        Broker(directory, "--health", store=directory / "job") as job_broker,
    ):
        with ClientProgram(directory, source, broker.address, job_broker.address, str(directory)) as program:
            program.finish(timeout=600)
        broker.wait_for_recordings(4)
        job_broker.wait_for_recordings(2)
    return broker, job_broker


@pytest.fixture
def store(brokers):
    return brokers[0].store


@pytest.fixture
def job_store(brokers):
    return brokers[1].store


def find_line(comment):
    return next(number for number, text in enumerate(SCRIPT.read_text().splitlines(), 1) if comment in text)


def explain_as_json(store, *options):
    code, output, _ = run_command("explain", store, "--json", *options)
    return code, json.loads(output)


def test_crash_without_nan_is_inconclusive_and_reports_op_inputs(store):
    code, result = explain_as_json(store, "--recording", "invalid index")
    assert (code, result["verdict"], result["findings"]) == (3, "inconclusive", [])
    assert ["IndexError" in gap for gap in result["gaps"]] == [True]
    [exception] = result["exceptions"]
    assert (exception["type"], exception["op"], exception["run"]) == ("IndexError", "embedding", 2)
    assert (exception["file"], exception["line"]) == (str(SCRIPT), find_line("# raises IndexError"))

    code, output, _ = run_command("explain", store, "--recording", "invalid index")
    assert code == 3
    for expected in ("IndexError", "embedding", "# raises IndexError", "float32[5, 2]", "int64[3]", "max 6"):
        assert expected in output
    assert "No NaN" not in output


def test_mask_is_not_cause_of_shape_error(store):
    code, result = explain_as_json(store, "--recording", "shape error")
    assert (code, result["exceptions"][0]["op"]) == (3, "add")
    assert [finding["harmful"] for finding in result["findings"]] == [False]


def test_other_thread_gap_has_no_flag_advice(store):
    code, output, _ = run_command("explain", store, "--recording", "thread")
    assert code == 3
    assert "thread" in output.partition("Gaps")[2].partition("Covered")[0]
    assert "--health" not in output


def test_library_model_finding_has_library_frame(store):
    [finding] = explain_as_json(store, "--recording", "library")[1]["findings"]
    assert (finding["file"], finding["line"]) == (str(SCRIPT), find_line("# calls the library"))
    frame = finding["library_frame"]
    assert frame.pop("file").endswith("site-packages/model_library.py")
    assert frame == {"line": 6, "function": "forward", "source": "return super().forward(x.log())"}
    assert (finding["step"], finding["phase"], finding["layer"]) == (1, "train", "0")
    assert "model_library.py:6, in forward" in run_command("explain", store, "--recording", "library").out


def test_job_finding_names_originating_rank(job_store):
    code, result = explain_as_json(job_store)
    assert (code, result["verdict"]) == (1, "harm")
    assert [recording["rank"] for recording in result["recordings"]] == [0, 1]
    [finding] = result["findings"]
    assert (finding["op"], finding["rank"], finding["step"]) == ("log", 1, 2)
    assert (finding["recording"], finding["line"]) == (result["recordings"][1]["id"], find_line("on rank 1"))
    assert "worker 1" in result["summary"]
    assert explain_job(open_store(job_store)).summary == result["summary"]


def test_receiving_rank_reports_collective_origin(job_store):
    rank_zero = explain_as_json(job_store)[1]["recordings"][0]["id"]
    [finding] = explain_as_json(job_store, "--recording", rank_zero)[1]["findings"]
    assert (finding["origin"], finding["harmful"], finding["advice"]) == ("collective", True, None)
