import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from tests.support.recordings import find_nodes
from tests.support.torch_programs import assert_complete
from tfdbg_broker.store import open_store


def test_each_rank_has_its_own_recording(broker, tmp_path):
    script, environment = Path(__file__).with_name("two_ranks.py"), os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen(
            [sys.executable, script, rank, tmp_path / "rendezvous", broker.address], env=environment
        )
        for rank in "01"
    ]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = sorted(
        open_store(broker.store).recordings[-2:], key=lambda recording: recording.opened.label
    )
    assert [first.opened.label, second.opened.label] == ["two_ranks.py (rank 0)", "two_ranks.py (rank 1)"]
    np.testing.assert_array_equal(first["0.weight.update"][:], second["0.weight.update"][:])
    assert (first["0.weight.grad"][:] != second["0.weight.grad"][:]).any()
    for recording in (first, second):
        assert_complete(recording)
        assert recording.run_count == 3
        assert {node.outputs for node in find_nodes(recording, op="allreduce_")} == {(None,)}
        assert recording[recording.graph.nodes["mul"].inputs[0]][:].tolist() == [[3, 3]] * 3
