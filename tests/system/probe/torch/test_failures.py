"""What a recording contains of a failed step: the op that raised, optimizer state, and coverage gaps."""

import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from tests.support.broker import wait_until
from tests.support.recordings import find_nodes, get_last_recording, get_source_line, list_nonfinite_tensors
from tests.support.torch_programs import (
    assert_complete,
    build_perceptron,
    make_batches,
    record_program,
    train,
)
from tfdbg_broker.probe.torch import attach
from tfdbg_broker.probe.torch.capture import snapshots
from tfdbg_broker.store import open_store

BATCHES = make_batches(3)


def test_failed_op_has_a_node_and_input_descriptions(health_broker):
    model = nn.Sequential(nn.Embedding(5, 2))
    with pytest.raises(IndexError), attach(health_broker.address, model=model):
        model(torch.tensor([[1, 7, 3]]))
    recording = get_last_recording(health_broker)
    exception = recording.exception
    assert (recording.status, exception.type, exception.run) == ("failed", "IndexError", 0)
    assert (exception.node, exception.op) == ("0/embedding", "embedding")
    weight, indices = exception.inputs
    assert (weight.tensor, weight.dtype, weight.shape) == ("0.weight:0", "float32", (5, 2))
    assert (indices.shape, indices.health.min, indices.health.max) == ((1, 3), 1, 7)
    assert recording.graph.nodes[exception.node].inputs == ("0.weight:0", "input:0")
    assert get_source_line(recording, exception.node) == "model(torch.tensor([[1, 7, 3]]))"


def test_failed_op_without_tensor_results_has_a_source_line(health_broker):
    with pytest.raises(torch.linalg.LinAlgError), attach(health_broker.address):
        torch.linalg.cholesky(-torch.eye(2))
    recording = get_last_recording(health_broker)
    assert get_source_line(recording, recording.exception.node) == "torch.linalg.cholesky(-torch.eye(2))"


class WrongShapeBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * torch.ones(3)


def test_failed_custom_backward_op_has_its_own_source_line(health_broker):
    with pytest.raises(RuntimeError, match="must match"), attach(health_broker.address):
        WrongShapeBackward.apply(torch.ones(2, requires_grad=True)).sum().backward()
    recording = get_last_recording(health_broker)
    exception = recording.exception
    assert [op_input.shape for op_input in exception.inputs] == [(2,), (3,)]
    assert recording.graph.nodes[exception.node].forward == "clone"
    assert get_source_line(recording, exception.node) == "return gradient * torch.ones(3)"


def test_caught_exception_does_not_fail_the_recording(broker):
    def run_program(_, probe):
        with pytest.raises(RuntimeError):
            torch.ones(2) @ torch.ones(3)
        return torch.ones(2).sum()

    recording, _ = record_program(broker, run_program)
    assert (recording.exception, recording["sum"][0]) == (None, 2)


@pytest.mark.parametrize("variant", [{}, {"foreach": True}, {"fused": True}])
def test_optimizer_state_overflow_is_recorded_in_an_update(broker, variant):
    def run_program(model, probe):
        optimizer = torch.optim.Adam(model.parameters(), **variant)
        train(model, [BATCHES[0], BATCHES[1] * 1e12, BATCHES[2]], optimizer)
        return optimizer.state[model.weight]["exp_avg_sq"]

    recording, state = record_program(broker, run_program, lambda: nn.Linear(4, 1, bias=False))
    nodes = recording.graph.nodes
    read, *updates = sorted(
        (node for node in nodes.values() if node.weight == "weight.exp_avg_sq"),
        key=lambda node: node.op != "state",
    )
    assert (read.name, read.role) == ("weight.exp_avg_sq", "weight")
    assert {node.role for node in updates} == {"update"}
    assert {node.variable_kind for node in (read, *updates)} == {"optimizer_state"}
    assert recording[updates[-1].name].health["pos_inf"].tolist() == [0, 4, 4]
    np.testing.assert_array_equal(recording[updates[-1].name][-1], state)


def test_replaced_optimizer_state_has_an_update(broker):
    class AccumulatingOptimizer(torch.optim.Optimizer):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                self.state[parameter]["total"] = self.state[parameter].get("total", 0) + parameter.grad

    def run_program(model, probe):
        optimizer = AccumulatingOptimizer(model.parameters(), {})
        train(model, BATCHES, optimizer)
        return optimizer.state[model.bias]["total"]

    recording, total = record_program(broker, run_program, lambda: nn.Linear(4, 1))
    assert recording["bias.total.update"].runs.tolist() == [0, 1, 2]
    np.testing.assert_array_equal(recording["bias.total.update"][-1], total)


def test_parameters_and_buffers_have_variable_kinds(broker):
    recording, _ = record_program(
        broker, lambda model, probe: train(model, BATCHES), lambda: nn.BatchNorm1d(4)
    )
    names = ("weight", "weight.update", "running_var", "running_var.update", "weight.grad")
    kinds = [recording.graph.nodes[name].variable_kind for name in names]
    assert kinds == ["parameter", "parameter", "buffer", "buffer", None]


@pytest.mark.parametrize("fused", [False, True])
def test_step_skipped_by_loss_scaler_has_a_positive_flag(broker, fused):
    def run_program(model, probe):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**126, backoff_factor=2.0**-100)
        optimizer = torch.optim.Adam(model.parameters(), fused=fused)
        for batch in BATCHES:
            optimizer.zero_grad()
            scaler.scale((model(batch) * 100).square().sum()).backward()
            scaler.step(optimizer)
            scaler.update()

    recording, _ = record_program(broker, run_program, build_perceptron)
    (flag,) = find_nodes(recording, op="found_inf")
    assert recording[flag.name][:].tolist() == [1, 0, 0]
    assert recording.run_count == 3


@pytest.mark.parametrize("action", ["backward", "step", "report"])
def test_training_on_another_thread_is_a_coverage_gap(health_broker, action):
    weight = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    with attach(health_broker.address) as probe, ThreadPoolExecutor(1) as pool:
        loss = weight.sum()
        functions = {
            "backward": loss.backward,
            "step": optimizer.step,
            "report": lambda: probe.report(loss=loss),
        }
        pool.submit(functions[action]).result()
    assert [notice.code for notice in get_last_recording(health_broker).notices] == ["other-thread"]


@pytest.mark.parametrize("host_device", ["cpu", "no device"])
def test_open_run_is_flushed_while_the_program_is_idle(health_broker, monkeypatch, host_device):
    monkeypatch.setattr(snapshots, "HOST_DEVICE", host_device)
    recording_count = len(open_store(health_broker.store).recordings)

    def has_rows(row_count):
        recordings = open_store(health_broker.store).recordings
        return len(recordings) > recording_count and recordings[-1].rows == row_count

    with attach(health_broker.address):
        logarithm = torch.full((10_000,), -1.0)[:2].log()
        wait_until(lambda: has_rows(3), "the first entries")
        logarithm.sum()
        wait_until(lambda: has_rows(4), "the last entry")
    recording = get_last_recording(health_broker)
    assert_complete(recording)
    assert list_nonfinite_tensors(recording) == ["log:0", "sum:0"]
    assert recording["full"].health["negative"].tolist() == [10_000]


KILLED_PROGRAM = """
import sys, torch
from tfdbg_broker.probe.torch import attach
with attach(sys.argv[1], label="killed"):
    torch.full((2,), -1.0).log()
    print("computed", flush=True)
    sys.stdin.read()
"""


def test_nan_is_stored_before_the_program_is_killed(health_broker):
    def has_nan():
        recordings = open_store(health_broker.store).recordings
        return any(
            recording.opened.label == "killed" and list_nonfinite_tensors(recording)
            for recording in recordings
        )

    command = [sys.executable, "-c", KILLED_PROGRAM, health_broker.address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"computed\n"
            wait_until(has_nan, "the NaN")
        finally:
            process.kill()
    wait_until(lambda: get_last_recording(health_broker).status == "gone", "the end of the recording")
    recording = get_last_recording(health_broker)
    assert not recording.run(0).complete
    assert math.isnan(recording["log"][0, 0])
