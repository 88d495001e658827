import subprocess
import sys

import pytest

from tests.support.clients import ROOT
from tests.support.namespaces import require_namespaces


@pytest.mark.timeout(600)
def test_one_round_of_every_fault_loses_no_data():
    require_namespaces()
    # Concurrent tests can delay a commit by more than a second. `make faults` requires one second.
    options = ["--seed=1", "--rounds=1", "--repeat=1", "--lag-seconds=10", "--clients", "stock", "torch"]
    assert (
        subprocess.run([sys.executable, "-m", "tests.system.faults.rounds", *options], cwd=ROOT).returncode
        == 0
    )
