"""Finds the job that this process belongs to, and its rank in that job."""

import contextlib
import hashlib
import json
import os
import socket
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import psutil

_LOOPBACK_HOSTS = frozenset({"localhost", "127.0.0.1", "::1", "[::1]", "0.0.0.0"})
_TF_TASK_TYPES = ("chief", "master", "worker")  # in rank order


class JobIdentity(NamedTuple):
    """The keys that a process shares with the rest of its job, and its rank."""

    keys: tuple[str, ...] = ()  # as `RecordingOpened.job_keys`
    rank: int | None = None
    world_size: int | None = None  # the number of ranks, from the source of `rank`


def detect_job(environment: Mapping[str, str] = os.environ) -> JobIdentity:
    """Return the keys that this process shares with the rest of its job, and its rank if it has one.

    Each source that applies adds a key, and the first that states a rank decides it. Malformed
    variables in `environment` are ignored.
    """
    machine = _get_machine_id()
    keys: list[str] = []
    rank = world_size = None
    for read_source in (
        _read_torch_group,
        _read_torchrun,
        _read_tf_config,
        _read_mpi,
        _read_slurm,
        _read_parent,
    ):
        with contextlib.suppress(Exception):
            identity = read_source(environment, machine)
            keys += identity.keys
            if rank is None and identity.rank is not None and 0 <= identity.rank < 2**31:
                rank = identity.rank
                world_size = identity.world_size if rank < (identity.world_size or 0) < 2**31 else None
    return JobIdentity(tuple(dict.fromkeys(keys)), rank, world_size)


def _get_machine_id() -> str:
    """Return a string that differs between hosts, including those with equal host names."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return socket.gethostname()


def _make_key(kind: str, *parts: object) -> str:
    return f"{kind}:{hashlib.sha256(repr(parts).encode()).hexdigest()[:16]}"


def _make_group_key(host: str, port: int, machine: str) -> str:
    return _make_key("group", machine if host in _LOOPBACK_HOSTS else host, port)


def _read_torch_group(environment: Mapping[str, str], machine: str) -> JobIdentity:
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        return JobIdentity()
    keys: tuple[str, ...] = ()
    with contextlib.suppress(AttributeError):  # a private function, and a store of any class
        store = distributed.distributed_c10d._get_default_store()
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        if hasattr(store, "path"):
            keys = (_make_key("group", machine, store.path),)
        else:
            keys = (_make_group_key(store.host, store.port, machine),)
    return JobIdentity(keys, distributed.get_rank(), distributed.get_world_size())


def _read_torchrun(environment: Mapping[str, str], machine: str) -> JobIdentity:
    """Read the job's identity from the variables of torchrun and compatible launchers in `environment`.

    They are set before a group exists. `machine` identifies this host in the group's key.
    """
    if "RANK" not in environment or "WORLD_SIZE" not in environment:
        return JobIdentity()
    keys: tuple[str, ...] = ()
    if int(environment["WORLD_SIZE"]) > 1 and {"MASTER_ADDR", "MASTER_PORT"} <= environment.keys():
        keys = (_make_group_key(environment["MASTER_ADDR"], int(environment["MASTER_PORT"]), machine),)
    return JobIdentity(keys, int(environment["RANK"]), int(environment["WORLD_SIZE"]))


def _read_tf_config(environment: Mapping[str, str], machine: str) -> JobIdentity:
    config = json.loads(environment.get("TF_CONFIG", "{}"))
    if not (cluster := config.get("cluster")):
        return JobIdentity()
    hosts = {address.rpartition(":")[0] for addresses in cluster.values() for address in addresses}
    key = _make_key("group", json.dumps(cluster, sort_keys=True), machine if hosts <= _LOOPBACK_HOSTS else "")
    task = config.get("task", {})
    if task.get("type") not in _TF_TASK_TYPES:
        return JobIdentity((key,))
    task_counts = [len(cluster.get(task_type, ())) for task_type in _TF_TASK_TYPES]
    rank = sum(task_counts[: _TF_TASK_TYPES.index(task["type"])]) + int(task["index"])
    return JobIdentity((key,), rank, sum(task_counts))


def _read_mpi(environment: Mapping[str, str], machine: str) -> JobIdentity:
    world_size = int(environment.get("OMPI_COMM_WORLD_SIZE") or environment.get("PMI_SIZE") or 1)
    if world_size <= 1:
        return JobIdentity()
    rank = int(environment.get("OMPI_COMM_WORLD_RANK") or environment["PMI_RANK"])
    namespace = environment.get("PMIX_NAMESPACE") or environment.get("OMPI_MCA_ess_base_jobid")
    return JobIdentity((_make_key("launcher", "mpi", namespace),) if namespace else (), rank, world_size)


def _read_slurm(environment: Mapping[str, str], machine: str) -> JobIdentity:
    # An allocation, or a step of one task such as an interactive shell, may run unrelated programs.
    world_size = int(environment.get("SLURM_STEP_NUM_TASKS") or environment.get("SLURM_NTASKS") or 1)
    if world_size <= 1:
        return JobIdentity()
    step = environment.get("SLURM_STEP_ID") or environment.get("SLURM_STEPID")
    if step is None or int(step) >= 2**31:  # the batch script and salloc's shell have no ordinary step id
        return JobIdentity()
    key = _make_key(
        "launcher", "slurm", environment.get("SLURM_CLUSTER_NAME"), environment["SLURM_JOB_ID"], step
    )
    return JobIdentity((key,), int(environment["SLURM_PROCID"]), world_size)


def _read_parent(environment: Mapping[str, str], machine: str) -> JobIdentity:
    """Return a key for this process, which its children share, and one for a parent that is a launcher.

    `machine` identifies this host in the keys, and `environment` is passed to `_is_launcher`.
    """
    pids = [os.getpid()]
    with contextlib.suppress(psutil.Error, OSError):
        if _is_launcher(os.getppid(), environment):
            pids.append(os.getppid())
    namespace = 0  # containers on one machine reuse process ids
    with contextlib.suppress(OSError):
        namespace = os.stat("/proc/self/ns/pid").st_ino
    return JobIdentity(tuple(_make_key("process", machine, namespace, pid) for pid in pids))


def _is_launcher(parent_pid: int, environment: Mapping[str, str]) -> bool:
    """Return whether the children of `parent_pid` are one job.

    Interactive shells, init, terminals and editors start each program in a process group of its own, whereas
    a script's children stay in the script's group. A Python launcher may do either. `environment` identifies
    Jupyter and Supervisor, which are Python programs but not launchers.
    """
    if not parent_pid or environment.get("JPY_PARENT_PID") == str(parent_pid):
        return False
    if hasattr(os, "getpgid") and os.getpgid(parent_pid) == os.getpgid(0):
        return True
    is_python = Path(psutil.Process(parent_pid).exe()).name.lower().startswith("python")
    return is_python and "SUPERVISOR_ENABLED" not in environment
