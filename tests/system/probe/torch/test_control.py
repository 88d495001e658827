"""Pausing a PyTorch program, interrupting it, and running it without a broker."""

import math
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from tests.support.broker import Broker, wait_until
from tests.support.debugger_thread import run_debugger_thread
from tests.support.recordings import get_last_recording
from tests.support.torch_programs import assert_complete, build_perceptron, make_batches, to_bits, train
from tfdbg_broker.probe.core import scopes
from tfdbg_broker.probe.torch import attach
from tfdbg_broker.probe.torch.graph import builder

BATCHES = make_batches(4)


@pytest.fixture(scope="module")
def pausing_broker(tmp_path_factory):
    with Broker(tmp_path_factory.mktemp("pausing")) as running_broker:
        yield running_broker


def get_hook_state():
    from torch._dynamo import eval_frame
    from torch.optim import optimizer

    return (
        nn.Module.__call__,
        torch.autograd._engine_run_backward,
        torch._C._len_torch_dispatch_stack(),
        len(optimizer._global_optimizer_pre_hooks) + len(optimizer._global_optimizer_post_hooks),
        eval_frame._stance.stance,
        torch._C._dispatch_has_kernel_for_dispatch_key("aten::linalg_svdvals", "AutogradCPU"),
        torch._C._is_multithreading_enabled(),
        torch._tensor_str._str,
        type(BATCHES[0].numpy),
        scopes.get_current(),
    )


def train_without_probe():
    torch.manual_seed(0)
    losses = train(build_perceptron(), BATCHES)
    torch.manual_seed(0)
    return losses


def test_breakpoints_and_steps_pause_in_forward_and_backward_passes(pausing_broker):
    expected, model = train_without_probe(), build_perceptron()

    def control_program(debugger, stop):
        assert "2.weight:0" in debugger.tensors
        debugger.break_at("^1/relu")
        stop.resume()
        stop = debugger.wait(60)
        assert (stop.reason, stop.run, stop.tensor) == ("breakpoint", 0, "1/relu:0")
        np.testing.assert_array_equal(stop.value, model[0].forward(BATCHES[0]).relu().detach())
        assert get_last_recording(pausing_broker).graph.line("1/relu").function == "train"
        debugger.clear(".")
        stop.step()
        stop = debugger.wait(60)
        assert (stop.reason, stop.tensor) == ("step", "2.weight:0")
        stop.resume(to="2.weight.grad:0")
        stop = debugger.wait(60)
        np.testing.assert_array_equal(stop.value, model[2].weight.grad)
        assert model[0].weight.grad is None
        stop.resume(runs=2)
        stop = debugger.wait(60)
        assert (stop.reason, stop.run) == ("runs", 2)

    with run_debugger_thread(pausing_broker, control_program), attach(pausing_broker.address, model=model):
        assert train(model, BATCHES) == expected


@pytest.mark.parametrize("size", [1, 10_000])
def test_condition_pauses_before_the_value_is_consumed(pausing_broker, size):
    consumed = []

    def control_program(debugger, stop):
        stop.resume(until="bad")
        stop = debugger.wait(60)
        assert (stop.reason, stop.run, stop.tensor) == ("condition", 3, "log:0")
        assert stop.value.tolist() == [-math.inf] * size
        assert len(consumed) == 3

    with run_debugger_thread(pausing_broker, control_program), attach(pausing_broker.address) as probe:
        for step in range(5):
            with probe.run():
                consumed.append(torch.full((size,), 3.0 - step).log())


@pytest.mark.parametrize("tensor", ["1/relu:0", "1/backward/threshold_backward:0", "0.bias.update:0"])
def test_ctrl_c_interrupts_a_pause_and_removes_all_hooks(pausing_broker, tensor):
    model, hook_state = build_perceptron(), get_hook_state()
    exited_block = threading.Event()

    def control_program(debugger, stop):
        stop.resume(to=tensor)
        assert debugger.wait(60).tensor == tensor
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        assert exited_block.wait(60)

    with run_debugger_thread(pausing_broker, control_program):
        with pytest.raises(KeyboardInterrupt), attach(pausing_broker.address, model=model):
            train(model, BATCHES)
        exited_block.set()
    assert get_hook_state() == hook_state
    assert not get_last_recording(pausing_broker).run(0).complete


def test_program_exception_propagates_and_removes_all_hooks(broker):
    model, hook_state = build_perceptron(), get_hook_state()
    with pytest.raises(RuntimeError, match="cannot be multiplied"), attach(broker.address, model=model):
        train(model, [BATCHES[0], torch.ones(2, 3)])
    assert get_hook_state() == hook_state
    assert [run.complete for run in get_last_recording(broker).runs] == [True, False]
    assert [vars(weight) for weight in model.parameters()] == [{}] * 4


def test_probe_error_ends_the_recording_and_training_continues(broker, monkeypatch, capsys):
    expected, model = train_without_probe(), build_perceptron()
    monkeypatch.setattr(builder.TorchGraphBuilder, "add_gradient", lambda *arguments: 1 / 0)
    with attach(broker.address, model=model):
        assert train(model, BATCHES) == expected
    (line,) = capsys.readouterr().err.splitlines()
    assert "continues unwatched (ZeroDivisionError" in line
    assert [notice.code for notice in get_last_recording(broker).notices] == ["probe-failed"]


def test_unreachable_broker_prints_one_line_and_training_continues(capsys):
    expected, model = train_without_probe(), build_perceptron()
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        with attach(f"127.0.0.1:{port}", model=model) as probe:
            assert train(model, BATCHES) == expected
            probe.report(loss=torch.ones(()))
    (line,) = capsys.readouterr().err.splitlines()
    assert f"127.0.0.1:{port}" in line
    assert line.endswith(f"tfdbg-broker up --debugger-port {port}")


def test_replacement_broker_receives_the_graph_after_reconnection(tmp_path, capsys):
    expected, model = train_without_probe(), build_perceptron()
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
    with Broker(tmp_path / "first", "--record") as first, attach(first.address, model=model) as probe:
        losses = train(model, BATCHES[:1])
        probe.recorder.drain()
        first.stop()
        losses += train(model, BATCHES[1:2])
        with Broker(tmp_path / "second", "--record", debugger_port=first.debugger_port) as second:
            wait_until(lambda: "connected to" in capsys.readouterr().err, "the probe to connect again")
            losses += train(model, BATCHES[2:])
            probe.recorder.close()
            recording = get_last_recording(second)
    assert losses == expected
    assert_complete(recording)
    assert recording["mean"][:].tolist() == losses[2:]
    assert recording.graph.line("1/relu").function == "train"


def test_loopback_connection_ignores_proxy_variables(broker, monkeypatch):
    with socket.socket() as dead_proxy:
        dead_proxy.bind(("127.0.0.1", 0))
        for name in ("grpc_proxy", "https_proxy", "http_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{dead_proxy.getsockname()[1]}")
        for name in ("no_proxy", "no_grpc_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        with attach(broker.address):
            torch.full((1,), 7)
    assert get_last_recording(broker)["full"][0].tolist() == [7]


def test_module_call_on_another_thread_is_unobserved_with_a_warning(broker, capsys):
    model = build_perceptron()
    with attach(broker.address, model=model), ThreadPoolExecutor(1) as pool:
        output = pool.submit(model, BATCHES[0]).result()
    assert to_bits(output) == to_bits(model(BATCHES[0]))
    assert "another thread" in capsys.readouterr().err
    assert get_last_recording(broker).rows == 0
