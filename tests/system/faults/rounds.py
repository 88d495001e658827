"""The fault test. In each round, real clients train through every fault, in random order at random moments.

Then the store is compared with what they computed. The seed fixes the order and the delays.
"""

import argparse
import contextlib
import os
import random
import sys
import tempfile
import time
from pathlib import Path

from tests.support.clients import TF1_PYTHON
from tests.support.namespaces import AS_OWN_ROOT
from tests.support.verification import verify_store
from tests.system.faults.damage import damage_finished_recordings, damage_live_recording
from tests.system.faults.faults import FAULTS, interrupt_broker
from tests.system.faults.harness import FaultHarness

_NAMESPACE_VARIABLE = "TFDBG_BROKER_OWN_MOUNTS"


def run_round(seed, kinds, names, lag_seconds):
    rng = random.Random(seed)
    print(f"Seed {seed}, with {', '.join(kinds)}", flush=True)
    with contextlib.ExitStack() as stack:
        harness = FaultHarness(
            stack, Path(stack.enter_context(tempfile.TemporaryDirectory())), kinds, rng, lag_seconds
        )
        for name in rng.sample(names, len(names)):
            print(f"  {name}", end=" ", flush=True)
            start_time = time.monotonic()
            if not harness.can_kill_again:
                interrupt_broker(harness)
                harness.assert_recording_continues()
            harness.sleep_random_interval()
            FAULTS[name](harness)
            harness.assert_recording_continues()
            print(f"({time.monotonic() - start_time:.1f} s)", flush=True)
        # Each step that had ended before this check is stored after it.
        checked_at = time.monotonic()
        harness.assert_recording_continues()
        compared = sum(
            verify_store(harness.store, client, before=checked_at)[0] for client in harness.clients
        )
        damaged = damage_live_recording(harness)
        recordings = harness.broker.wait_for_recordings()
        assert {recording.status for recording in recordings} == {"finished"}
        for client in harness.clients:
            if client.kind != damaged.opened.client:
                verify_store(harness.store, client)
        intact_ids = [recording.id for recording in recordings if recording != damaged]
        damage_finished_recordings(harness.broker.store, intact_ids, rng, repeat_count=4)
    print(f"  {compared:,} values match. A kill lost steps up to {harness.max_lag_seconds:.2f} s old.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="of the first round")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--repeat", type=int, default=2, help="how often a round has each fault")
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=list(FAULTS), metavar="FAULT")
    parser.add_argument("--clients", nargs="+", choices=["stock", "stock-1.15", "tensorflow", "torch"])
    parser.add_argument(
        "--lag-seconds", type=float, default=1.0, help="seconds that a kill may cost a stock client"
    )
    options = parser.parse_args()
    if _NAMESPACE_VARIABLE not in os.environ:
        command = [*AS_OWN_ROOT, "--mount", sys.executable, *sys.orig_argv[1:]]
        os.execvpe(command[0], command, os.environ | {_NAMESPACE_VARIABLE: "1"})
    for seed in range(options.seed, options.seed + options.rounds):
        stock = "stock-1.15" if seed % 2 and TF1_PYTHON.exists() else "stock"
        kinds = options.clients or [stock, "tensorflow", "torch"]
        run_round(seed, kinds, options.faults * options.repeat, options.lag_seconds)


if __name__ == "__main__":
    main()
