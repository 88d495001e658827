"""Runs `training_client.py`, and compares a store with what it computed."""

import json
import math
import os
import re
import subprocess
import sys
import threading
from collections import Counter
from dataclasses import dataclass

import numpy as np

from tests.support import training_client
from tests.support.broker import TIMEOUT_SECONDS, wait_until
from tests.support.clients import QUIET
from tfdbg_broker.store import DamagedStore, open_store

RECORD = ("--record", "^kept/")
MARK = "^kept/mark"  # one tensor in each step, which holds the step's number


@dataclass
class StepRecord:
    digests: list[str]
    began: float
    ended: float = math.inf
    error: str | None = None
    changed: bool = False


class TrainingClient:
    """`kind` is "stock", "tensorflow" or "torch", as in `recording.opened.client`."""

    def __init__(self, kind, address, directory, launcher=(sys.executable,), environment=None):
        self.kind, self.steps = kind, []
        self.outages = []  # (start, end): a step that overlaps one may be incomplete in the store
        self.log = directory / f"{kind}.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*launcher, training_client.__file__, kind, address],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=os.environ | QUIET | {"PYTHONSAFEPATH": "1"} | (environment or {}),
                text=True,
            )
        self._reader = threading.Thread(target=self._read_steps, daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self._reader.join()
        self.process.communicate()

    def set_pace(self, pace):
        print(pace, file=self.process.stdin, flush=True)

    def advance(self, count=3):
        """Wait for `count` steps that begin after this call."""
        target_step = len(self.steps) + count + 1
        wait_until(
            lambda: len(self.steps) >= target_step or self.process.poll() is not None,
            f"{self.kind} to advance",
        )
        assert self.process.poll() is None, f"{self.kind} ended:\n{self.log.read_text()[-2000:]}"

    def get_stored_step(self, store):
        """Return the latest step in `store`, or -1."""
        for recording in find_recordings(store, self.kind)[-1:]:
            for name in recording.tensors:
                if re.match(MARK, name):
                    return int(recording[name][-1])
        return -1

    def wait_until_stored(self, store):
        """Wait until `store` has a step that begins after this call."""
        target_step = len(self.steps)
        self.advance(1)
        wait_until(
            lambda: self.get_stored_step(store) >= target_step,
            f"step {target_step} of {self.kind} to be stored",
        )

    def finish(self):
        self.process.stdin.close()
        self.process.stdin = None
        assert self.process.wait(TIMEOUT_SECONDS) == 0, self.log.read_text()[-2000:]
        self._reader.join()

    @property
    def failures(self):
        return [(step_number, step.error) for step_number, step in enumerate(self.steps) if step.error]

    def _read_steps(self):
        for line in self.process.stdout:
            fields = json.loads(line)
            if "began" in fields:
                self.steps.append(StepRecord(**fields))
            else:
                vars(self.steps[-1]).update(fields)


def find_recordings(store, kind):
    return [recording for recording in store.recordings if recording.opened.client == kind]


def verify_store(store, client, before=math.inf):
    """Assert that `store` holds only what `client` computed, once and in order.

    Every step that ended before the time `before` must be complete. Return the step_number of entries that
    were compared, and the incomplete steps.
    """
    store = open_store(store.location)  # without cached state
    assert store.unreadable == {}
    stored = {}
    for recording in find_recordings(store, client.kind):
        for entry, digest in compute_digests(recording):
            assert not isinstance(digest, DamagedStore), digest
            stored.setdefault(f"run {entry.run} of {recording.id}", []).append(digest)
    steps, steps_by_digest = list(client.steps), {}
    for step_number, step in enumerate(steps):
        for digest in step.digests:
            steps_by_digest.setdefault(digest, set()).add(step_number)
    stored_by_step, last_step = {}, 0
    for run_name, digests in stored.items():
        # A run that a fault truncated may hold only values that several steps share.
        candidates = set.intersection(*(steps_by_digest.get(digest, set()) for digest in digests))
        assert candidates, f"{client.kind}: no step computed what {run_name} holds: {digests}"
        if len(candidates) == 1:
            (step_number,) = candidates
            assert step_number >= last_step, (
                f"{client.kind}: {run_name} holds step {step_number}, after step {last_step}"
            )
            stored_by_step.setdefault(step_number, Counter()).update(digests)
            last_step = step_number
    incomplete_steps = []
    for step_number, step in enumerate(steps):
        expected, kept = Counter(step.digests), stored_by_step.get(step_number, Counter())
        assert not step.changed, f"{client.kind}: debugging changed the results of step {step_number}"
        assert kept <= expected, (
            f"{client.kind}: step {step_number} is stored more than once: {kept - expected}"
        )
        if kept != expected and not any(
            step.began <= end and step.ended >= start for start, end in client.outages
        ):
            assert step.ended >= before, (
                f"{client.kind}: step {step_number} lacks {list(expected - kept)}: {step}"
            )
            incomplete_steps.append(step)
    return sum(map(len, stored.values())), incomplete_steps


def compute_digests(recording):
    """Yield each entry of `recording` with the digest of its value, or the error from reading it."""
    for entry in recording.entries(range(recording.rows)):
        try:
            value = recording.value(entry.row)
        except DamagedStore as error:
            yield entry, error
            continue
        if value.dtype != object:
            health = entry.health.nan, entry.health.max
            assert health == (np.isnan(value).sum(), np.nanmax(value)), f"{entry} does not match {value}"
        yield entry, training_client.compute_digest(value)
