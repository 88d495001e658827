"""Builds the state with which a restarted ingest continues recordings.

Ingest needs the graph of each, so recordings are selected by their manifests alone, and their number does
not grow with the store.
"""

import contextlib
import time
from collections.abc import Container, Mapping

import numpy as np

from tfdbg_broker.errors import UserError
from tfdbg_broker.proto.events import ResumableRecording
from tfdbg_broker.store import Recording, open_store
from tfdbg_broker.store.format.schema import Manifest

_INTERRUPTED_RETENTION_SECONDS = 24 * 3600
_CLOSED_PROBE_RETENTION_SECONDS = 300  # it resends its last batch if the acknowledgement was lost
_MAX_ENDED_RECORDINGS = 16


def load_resumable_recordings(path: str, live_pids: Container[int]) -> list[ResumableRecording]:
    """Load the recordings in the store at `path` that a client may continue, oldest first.

    `live_pids` are the processes on ingest's machine.
    """
    try:
        store = open_store(path)
        manifests = store.read_manifests()
    except UserError:  # ingest has to start regardless, and the first write reports the cause
        return []
    resumable = []
    for recording_id in _select_recording_ids(manifests, live_pids, time.time()):
        with contextlib.suppress(UserError):  # the client of a damaged recording gets a new one
            resumable.append(_build_resume_state(store.recording(recording_id)))
    return resumable


def _select_recording_ids(
    manifests: Mapping[str, Manifest], live_pids: Container[int], now: float
) -> list[str]:
    """Return the ids in `manifests` whose client may reconnect.

    `live_pids` are the running processes, and `now` is in seconds since the epoch.
    """
    interrupted: list[str] = []
    ended: list[tuple[float, str]] = []
    for recording_id, manifest in manifests.items():
        opened, closed = manifest.opened, manifest.closed
        has_exited = opened.processes and opened.processes[0].pid not in live_pids
        if manifest.compacting or opened.client == "import" or has_exited:
            continue
        if closed is None or (
            closed.outcome == "interrupted"
            and (opened.processes or now - closed.time < _INTERRUPTED_RETENTION_SECONDS)
        ):
            interrupted.append(recording_id)
        elif (
            opened.client == "stock"  # it never reports that it has ended
            or closed.outcome in ("gone", "interrupted")
            or now - closed.time < _CLOSED_PROBE_RETENTION_SECONDS
        ):
            ended.append((closed.time, recording_id))
    return sorted(interrupted + [recording_id for _, recording_id in sorted(ended)[-_MAX_ENDED_RECORDINGS:]])


def _build_resume_state(recording: Recording) -> ResumableRecording:
    kind_indices, runs_since_use = np.unique(recording.runs.kind[::-1], return_index=True)
    return ResumableRecording(
        recording.id,
        recording.opened,
        recording.manifest.position,
        recording.run_count,
        recording.rows,
        [recording.runs.kinds[index] for index in kind_indices[np.argsort(-runs_since_use)]],
        recording.graph_parts,
        closed.outcome if (closed := recording.manifest.closed) else None,
    )
