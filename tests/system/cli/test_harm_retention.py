"""What `--break-on harm` stores when no other option is given."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from tests.support.broker import TIMEOUT_SECONDS, Broker
from tfdbg_broker.probe.torch import attach


def test_break_on_harm_stores_all_health_and_only_the_origin_values(tmp_path):
    def train_model(address):
        weight = torch.nn.Parameter(torch.full((4,), 2.0))
        optimizer = torch.optim.SGD([weight], lr=0.0)
        with attach(address):
            for offset in (0.0, 1.0, 3.0, 0.0):
                optimizer.zero_grad()
                torch.log(weight - offset).sum().backward()
                optimizer.step()

    def resume_at_stop(debugger):
        stop = debugger.wait(TIMEOUT_SECONDS)
        stop.resume()
        return stop

    with Broker(tmp_path, "--break-on", "harm") as broker, ThreadPoolExecutor() as executor:
        pending_stop = executor.submit(resume_at_stop, broker.connect())
        train_model(broker.address)
        stop = pending_stop.result()
        (recording,) = broker.wait_for_recordings()

    assert (stop.condition, stop.run) == ("harm", 2)
    entries = list(recording.entries(np.arange(len(recording.index["bad"]))))
    assert all(entry.health is not None for entry in entries)
    assert {entry.run for entry in entries} == {0, 1, 2, 3}
    stored = {(entry.run, entry.watch.tensor) for entry in entries if entry.state == "kept"}
    assert stored == {(2, "sub:0"), (2, "log:0")}
    assert recording["sub:0"][2].tolist() == [-1] * 4
    assert np.isnan(recording["log:0"][2]).all()
