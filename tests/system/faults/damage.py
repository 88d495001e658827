"""Deletes and truncates chunk files."""

import os
import subprocess

from tests.support.broker import COMMAND
from tests.support.verification import compute_digests
from tfdbg_broker.store import DamagedStore, open_store


def damage_file(file, rng):
    size = file.stat().st_size
    if rng.random() < 0.4:
        file.unlink()
    else:
        os.truncate(file, rng.choice([0, rng.randrange(size), size - 1]))


def list_chunk_files(directory):
    # A file with several hard links holds several chunks, and cannot be restored under one name.
    return sorted(
        file for file in directory.rglob("c.*") if file.stat().st_size and file.stat().st_nlink == 1
    )


def damage_finished_recordings(store, ids, rng, repeat_count):
    """Damage `repeat_count` chunks in sequence. Each read must give the original data or DamagedStore."""
    expected = {
        recording_id: _read_contents(open_store(store).recording(recording_id)) for recording_id in ids
    }
    for iteration in range(repeat_count):
        target = rng.choice(sorted(expected))
        directory = store / "recordings" / target
        damages_values = iteration % 2 == 0
        files = list_chunk_files(directory)
        file = rng.choice([file for file in files if ("watches" in file.parts) == damages_values])
        original = file.read_bytes()
        damage_file(file, rng)
        try:
            _assert_damage_is_reported(store, target, expected[target], damages_values)
            assert expected.keys() - {target} <= {recording.id for recording in open_store(store).recordings}
        except BaseException as error:
            error.add_note(f"after damage to {file}")
            raise
        file.write_bytes(original)


def _read_contents(recording):
    entries = [(repr(entry), digest) for entry, digest in compute_digests(recording)]
    runs = [repr(recording.run(run)) for run in range(recording.run_count)]
    return entries, runs, sorted(recording.graph.nodes), recording.sources


def _assert_damage_is_reported(store, target, expected, damages_values):
    try:
        entries, *rest = _read_contents(open_store(store).recording(target))
    except DamagedStore as error:
        assert not damages_values, f"one chunk of values made the entire recording unreadable: {error}"
        assert target in str(error)
        return
    assert rest == list(expected[1:])
    errors_by_row = {}
    for row, (actual, before) in enumerate(zip(entries, expected[0], strict=True)):
        if isinstance(actual[1], DamagedStore):
            errors_by_row[row] = actual[1]
        else:
            assert actual == before
    if errors_by_row and damages_values:
        recording = open_store(store).recording(target)
        (tensor,) = {entry.watch.tensor for entry in recording.entries(list(errors_by_row))}
        time = list(recording[tensor].rows).index(min(errors_by_row))
        command = [COMMAND, "show", store, tensor, f"--recording={target}", f"--time={time}", "--json"]
        result = subprocess.run(command, capture_output=True, text=True)
        assert (result.returncode, result.stderr.count("\n")) == (2, 1), result
        assert "damaged" in result.stderr


def damage_live_recording(harness):
    """Damage the newest chunks, which the writer must not pad with zeros. It is irreversible."""
    target = harness.rng.choice(harness.store.recordings)
    before = [digest for _, digest in compute_digests(target)]
    for watch in sorted((harness.broker.store / "recordings" / target.id).glob("watches/**/")):
        if files := [file for file in list_chunk_files(watch) if file.parent == watch]:
            damage_file(max(files, key=lambda file: file.stat().st_mtime_ns), harness.rng)
    for client in harness.clients:
        client.advance()
        client.finish()
    harness.broker.wait_for_recordings()
    after = [digest for _, digest in compute_digests(target.refreshed())]
    assert len(after) > len(before)
    for actual, original in zip(after, before, strict=False):
        assert isinstance(actual, DamagedStore) or actual == original
    return target
