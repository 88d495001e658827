import subprocess
import sys

from tests.support.clients import ROOT
from tfdbg_broker.store import open_store

# TensorFlow's servers bind every interface, so they get a network that has only loopback.
ISOLATED = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def test_cluster_script_is_one_recording_of_several_processes(tmp_path, python):
    scenario = [sys.executable, "-m", "tests.system.ingest.cluster", tmp_path, python]
    subprocess.run([*ISOLATED, *scenario], cwd=ROOT, check=True)

    recordings = open_store(tmp_path / "store").recordings
    assert len(recordings) == 2
    for recording in recordings:
        total, stored = recording["total:0"], recording["stored:0"]
        assert (total[:].tolist(), stored[:].tolist()) == ([10, 21, 32, 43], [10, 20, 30, 40])
        assert total.runs.tolist() == stored.runs.tolist() == [0, 1, 2, 3]
        assert (total.entry(0).inferred, stored.entry(0).inferred) == (False, True)
        assert recording["x:0"][:].tolist() == [0, 1, 2, 3]
        assert recording.graph.nodes["total"].inputs == ("stored:0", "x:0")
        assert len(recording.opened.processes) == 3
