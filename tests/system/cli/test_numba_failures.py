"""Health is correct when Numba is disabled or its cache is unusable."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.support import wire
from tests.support.broker import TIMEOUT_SECONDS, Broker

VALUES = [np.nan, -np.inf, -3, 0, 1, 6]
EXPECTED = [1, 1, 1, 1, 2, 0, -3, 6, 1, np.std([-3, 0, 1, 6])]
PROGRAM = """
import json, sys
import numpy as np
from tfdbg_broker.health import compute_health

print(json.dumps(compute_health(np.float32(json.loads(sys.argv[1])))))
"""
# Root ignores permission bits, so the error of a read-only file system is injected.
READ_ONLY_PREFIX = """
import errno, os, sys

def refuse_writes(event, arguments):
    if event == "open" and ".nb" in str(arguments[0]) and arguments[2] & os.O_WRONLY:
        raise OSError(errno.EROFS, "Read-only file system")

sys.addaudithook(refuse_writes)
"""


def check_health(cache_directory, prefix="", **variables):
    """Check health in a new process that uses `cache_directory`. Return its stdout and stderr."""
    variables |= {"NUMBA_CACHE_DIR": str(cache_directory), "NUMBA_DEBUG_CACHE": "1"}
    command = [sys.executable, "-c", prefix + PROGRAM, json.dumps(VALUES)]
    result = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout.splitlines()[-1]) == pytest.approx(EXPECTED)
    return result.stdout, result.stderr


@pytest.fixture(scope="module")
def valid_cache(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cache")
    check_health(directory)
    return directory


@pytest.mark.parametrize(("pattern", "size"), [("*.nbi", 0), ("*.nbc", 100)])
def test_truncated_cache_file_is_rebuilt(valid_cache, tmp_path, pattern, size):
    directory = shutil.copytree(valid_cache, tmp_path / "cache")
    (path,) = directory.rglob(pattern)
    os.truncate(path, size)
    assert check_health(directory)[1] == ""
    assert "data loaded from" in check_health(directory)[0]


def test_corrupt_index_in_a_read_only_directory_is_bypassed(valid_cache, tmp_path):
    directory = shutil.copytree(valid_cache, tmp_path / "cache")
    (index,) = directory.rglob("*.nbi")
    index.write_bytes(b"corrupt")
    assert check_health(directory, READ_ONLY_PREFIX)[1] == ""
    assert index.read_bytes() == b"corrupt"


def test_numba_import_failure_logs_one_warning(tmp_path):
    _, errors = check_health(tmp_path, "import sys; sys.modules['numba'] = None")
    assert errors.count("\n") == 1
    assert "health is computed with NumPy" in errors


def test_broker_records_with_jit_disabled(tmp_path):
    with Broker(tmp_path, "--record", env=os.environ | {"NUMBA_DISABLE_JIT": "1"}) as broker:
        with wire.EventStream(broker.address) as stream:
            stream.send_and_read_reply(wire.build_graph_event("y", gated=False))
            stream.send(wire.build_run_event(), wire.build_floats_event("y", *VALUES))
            stream.finish()
        assert broker.stop() == 0
        (recording,) = broker.wait_for_recordings()
    assert list(recording["y:0"].entry(0).health) == pytest.approx(EXPECTED)
    assert "restarting" not in broker.output
