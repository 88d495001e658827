"""Fixtures that write dumps with real TensorFlow runtimes, and import them."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.clients import QUIET, ROOT, TF1_PYTHON
from tfdbg_broker.importers import find_dumps, import_dump
from tfdbg_broker.store import open_store


class ImportedDumps(NamedTuple):
    script: Path
    directory: Path
    recordings: dict  # by the path of each dump relative to `directory`

    def find_line(self, ending):
        """Return the number of the line of the script that has this `ending`."""
        lines = self.script.read_text().splitlines()
        return next(number for number, text in enumerate(lines, 1) if text.endswith(ending))


def write_and_import_dumps(python, name, parent):
    script, directory, store = ROOT / "tests/support/analysis" / name, parent / "dümps [1]", parent / "store"
    process = subprocess.run(
        [python, script, directory], env=os.environ | QUIET, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr[-4000:]
    results = [import_dump(dump, store) for dump in find_dumps(directory)]
    assert not any(result.skipped for result in results)
    recordings = {
        os.path.relpath(result.folder, directory): open_store(store).recording(result.recording)
        for result in results
    }
    return ImportedDumps(script, directory, recordings)


@pytest.fixture(scope="session")
def session_dumps(tmp_path_factory):
    return write_and_import_dumps(sys.executable, "dump_graphs.py", tmp_path_factory.mktemp("sessions"))


@pytest.fixture(scope="session", params=["2", "1.15"])
def either_session_dumps(request, tmp_path_factory):
    if request.param == "2":
        return request.getfixturevalue("session_dumps")
    if not TF1_PYTHON.exists() and not os.environ.get("CI"):
        pytest.skip("TensorFlow 1.15 needs Python 3.7")
    return write_and_import_dumps(TF1_PYTHON, "dump_graphs.py", tmp_path_factory.mktemp("old-sessions"))


@pytest.fixture(scope="session")
def v2_dumps(tmp_path_factory):
    return write_and_import_dumps(sys.executable, "dump_v2.py", tmp_path_factory.mktemp("v2"))
