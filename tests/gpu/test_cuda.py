"""The PyTorch probe on a CUDA device. `make test` excludes these: run `pytest tests/gpu` on a GPU machine."""

import math
import os
import signal
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.support.broker import Broker
from tests.support.debugger_thread import run_debugger_thread
from tests.support.recordings import get_last_recording, list_nonfinite_tensors
from tests.support.torch_programs import build_perceptron, make_batches, record_program, train
from tests.support.torch_tensors import check_unusual_tensors
from tfdbg_broker.analysis.explain import explain
from tfdbg_broker.health import COUNT_COLUMNS, STATISTIC_COLUMNS
from tfdbg_broker.probe.torch import attach

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"


@pytest.fixture
def deterministic_algorithms():
    torch.use_deterministic_algorithms(True)  # which also fills new memory with NaN
    yield
    torch.use_deterministic_algorithms(False)


def make_gpu_batches(count=2, shape=(5, 4)):
    return [batch.cuda() for batch in make_batches(count, shape)]


class OutputOnlyLSTM(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


class CausalAttention(nn.Linear):
    def __init__(self, backend):
        super().__init__(64, 64)
        self.backend = backend

    def forward(self, x):
        with torch.autocast("cuda", torch.bfloat16), sdpa_kernel(self.backend):
            heads = super().forward(x)
            return nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)


def build_convnet():
    return nn.Sequential(
        nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(inplace=True), nn.Dropout(), nn.Conv2d(32, 4, 3)
    )


MODELS = {
    "perceptron": (build_perceptron, (5, 4)),
    "convolutions": (build_convnet, (40, 3, 64, 64)),
    "lstm": (lambda: OutputOnlyLSTM(16, 32, 2), (7, 3, 16)),
    "transformer": (lambda: nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), (3, 37, 64)),
    "flash attention": (lambda: CausalAttention(SDPBackend.FLASH_ATTENTION), (2, 4, 37, 64)),
    "efficient attention": (lambda: CausalAttention(SDPBackend.EFFICIENT_ATTENTION), (2, 4, 37, 64)),
}


@pytest.mark.parametrize("name", MODELS)
def test_training_is_bitwise_equal_and_device_health_matches_host_health(
    broker, health_broker, deterministic_algorithms, name
):
    build, shape = MODELS[name]
    data = make_gpu_batches(2, shape)

    def run_program(model, probe):
        return train(model, data, torch.optim.AdamW(model.parameters())), torch.cuda.get_rng_state()

    value_recording, (losses, _) = record_program(broker, run_program, lambda: build().cuda())
    health_recording, _ = record_program(health_broker, run_program, lambda: build().cuda())
    assert value_recording[value_recording.run(0).kind.fetches[0]][:].tolist() == losses
    assert list_nonfinite_tensors(value_recording) == list_nonfinite_tensors(health_recording) == []
    for tensor in value_recording.tensors:
        device_row, host_row = (
            np.array(recording[tensor].entry(-1).health) for recording in (health_recording, value_recording)
        )
        np.testing.assert_array_equal(device_row[COUNT_COLUMNS], host_row[COUNT_COLUMNS], tensor)
        largest = np.nan_to_num(np.abs(host_row[STATISTIC_COLUMNS][:2])).max()
        np.testing.assert_allclose(
            device_row[STATISTIC_COLUMNS], host_row[STATISTIC_COLUMNS], 1e-6, largest * 1e-9, err_msg=tensor
        )


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("size", [4, 3000, 1_000_000])
def test_unusual_tensors_have_exact_values_and_health(broker, health_broker, size):
    check_unusual_tensors(broker, health_broker, size, "cuda")


def test_health_is_fetched_in_one_transfer_per_run(health_broker):
    model, (images,) = build_convnet().cuda(), make_gpu_batches(1, (40, 3, 64, 64))
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    with profiler, attach(health_broker.address, model=model) as probe:
        for _ in range(3):
            with probe.run():
                model(images).sum().backward()
    assert sum("DtoH" in event.name for event in profiler.events()) == 3
    assert get_last_recording(health_broker)["0.weight.grad"].runs.tolist() == [0, 1, 2]


@pytest.mark.parametrize("size", [4, 100_000, 5_000_000])
def test_capture_synchronizes_with_side_streams(broker, health_broker, size):
    side_stream = torch.cuda.Stream()

    def run_program(_, probe):
        for step in range(1, 4):
            with probe.run():
                torch.ones(size, device="cuda")
                with torch.cuda.stream(side_stream):
                    torch.cuda._sleep(200_000_000)
                    torch.full((size,), float(step), device="cuda")

    for current_broker in (broker, health_broker):
        recording, _ = record_program(current_broker, run_program)
        assert recording["full"].health["mean"].tolist() == [1, 2, 3]


def test_non_blocking_download_is_not_read_before_completion(broker):
    def run_program(_, probe):
        sevens = torch.full((100_000,), 7.0, device="cuda")
        torch.cuda._sleep(200_000_000)
        on_host = sevens.to("cpu", non_blocking=True)
        torch.cuda.synchronize()
        return on_host.sum()

    recording, _ = record_program(broker, run_program)
    assert recording.graph.nodes["_to_copy"].outputs == (None,)
    assert recording["sum"][0] == 700_000


def test_cuda_graph_is_captured_unchanged_with_a_notice(health_broker):
    def run_program(model, probe):
        graph, (batch,) = torch.cuda.CUDAGraph(), make_gpu_batches(1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        side_stream = torch.cuda.Stream()
        side_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side_stream):
            train(model, [batch], optimizer)
        optimizer.zero_grad()
        with torch.cuda.graph(graph):
            loss = model(batch).square().mean()
            loss.backward()
            optimizer.step()
        for _ in range(3):
            graph.replay()
        return loss.detach().neg().item()

    recording, negated = record_program(health_broker, run_program, lambda: build_perceptron().cuda())
    assert [notice.code for notice in recording.notices] == ["cuda-graph"]
    assert len(recording["1/relu"]) == 1
    assert recording["neg"].health["max"].tolist() == [negated]


def test_loss_scaler_overflow_is_harmless_and_log_of_zero_is_harmful(health_broker):
    def run_program(model, probe):
        optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cuda", 2.0**20)
        for step, batch in enumerate(make_gpu_batches(12)):
            with probe.run():
                optimizer.zero_grad()
                with torch.autocast("cuda", torch.float16):
                    output = model(batch).float()
                scaler.scale((output.square() * (step < 11) + (step < 11)).log().mean()).backward()
                scaler.step(optimizer)
                scaler.update()

    recording, _ = record_program(health_broker, run_program, lambda: build_perceptron().cuda())
    findings = explain(recording).findings
    assert [(finding.op, finding.run) for finding in findings if finding.harmful] == [("log", 11)]
    assert any(finding.harmful is False for finding in findings)


def test_condition_pauses_in_backward_pass_and_ctrl_c_interrupts(tmp_path):
    weight, exited_block = torch.zeros(100_000, device="cuda", requires_grad=True), threading.Event()

    def control_program(debugger, stop):
        stop.resume(until="bad")
        stop = debugger.wait(60)
        assert stop.tensor == "backward/div:0"
        assert stop.value.tolist() == [math.inf] * 100_000
        assert weight.grad is None
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        assert exited_block.wait(60)

    with Broker(tmp_path) as broker, run_debugger_thread(broker, control_program):
        with pytest.raises(KeyboardInterrupt), attach(broker.address):
            weight.sqrt().sum().backward()
        exited_block.set()
