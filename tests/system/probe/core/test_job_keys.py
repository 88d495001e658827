"""Processes of one job share a key, and unrelated programs share none."""

import json
import shlex
import subprocess
import sys

import pytest

from tests.support.numpy_probe import NumpyProbe
from tfdbg_broker.probe.core.jobs import detect_job
from tfdbg_broker.store import open_store

PRINT_KEYS = [
    sys.executable,
    "-c",
    "from tfdbg_broker.probe.core import jobs; print(*jobs.detect_job().keys)",
]


def make_torchrun_environment(job, rank):
    return {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "localhost", "MASTER_PORT": f"2950{job}"}


def make_tf_environment(job, rank):
    cluster = {"chief": [f"first:222{job}"], "worker": [f"second:222{job}"]}
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": list(cluster)[rank], "index": 0}})}


def make_slurm_environment(job, rank):
    return {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": str(job), "SLURM_NTASKS": "2", "SLURM_PROCID": str(rank)}


def make_mpi_environment(job, rank):
    return {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": str(rank), "PMIX_NAMESPACE": str(job)}


def get_launcher_keys(environment):
    return set(detect_job(environment).keys) - set(detect_job({}).keys)


@pytest.mark.parametrize(
    "make_environment",
    [make_torchrun_environment, make_tf_environment, make_slurm_environment, make_mpi_environment],
)
def test_launcher_variables_give_rank_world_size_and_job_key(make_environment):
    first, second, other = (
        get_launcher_keys(make_environment(*arguments)) for arguments in ((0, 0), (0, 1), (1, 1))
    )
    assert first & second and not first & other
    assert [detect_job(make_environment(0, rank))[1:] for rank in (0, 1)] == [(0, 2), (1, 2)]


@pytest.mark.parametrize(
    "environment",
    [
        {"TF_CONFIG": "{"},
        {"TF_CONFIG": "[]"},
        {"RANK": "first", "WORLD_SIZE": "2"},
        {"RANK": "-1", "WORLD_SIZE": "1"},
        {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"},
        {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "1", "SLURM_PROCID": "0"},
    ],
)
def test_malformed_variables_and_shared_allocations_give_no_job(environment):
    assert detect_job(environment) == detect_job({})


@pytest.mark.parametrize(("job_control", "is_one_job"), [("+m", True), ("-m", False)])
def test_parent_is_launcher_only_without_job_control(job_control, is_one_job):
    command = shlex.join(PRINT_KEYS)
    script = f"set {job_control}; {command} & wait; {command} & wait"
    result = subprocess.run(["bash", "-c", script], capture_output=True, text=True, start_new_session=True)
    first, second = (set(line.split()) for line in result.stdout.splitlines())
    assert bool(first & second) == is_one_job


def test_recording_stores_rank_and_world_size(broker, monkeypatch):
    for name, value in make_torchrun_environment(0, 1).items():
        monkeypatch.setenv(name, value)
    with NumpyProbe(broker.address):
        pass
    recording = open_store(broker.store).recordings[-1]
    assert (recording.rank, recording.opened.world_size) == (1, 2)
