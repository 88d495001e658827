"""A recorded value is the value when its op returned, and uninitialized memory is not observed."""

import math
import tracemalloc
import weakref

import pytest
import torch

from tests.support.recordings import find_nodes, get_last_recording, list_nonfinite_tensors
from tests.support.torch_programs import record_program
from tests.support.torch_tensors import check_unusual_tensors
from tfdbg_broker.probe.torch import attach
from tfdbg_broker.probe.torch.capture import snapshots


@pytest.mark.parametrize("size", [4, 10_000])
def test_later_writes_do_not_change_recorded_values(broker, size):
    def run_program(_, probe):
        grid = torch.ones(2, size)
        row = grid[0]
        row.mul_(5)
        grid.add_(1)
        grid.numpy()[:] = -1

    recording, _ = record_program(broker, run_program)
    first_columns = {name: recording[name][0][..., 0].tolist() for name in recording.tensors}
    assert first_columns == {
        "ones:0": [1, 1],
        "select:0": 1,
        "mul_:0": 5,
        "modified:0": [5, 1],
        "add_:0": [6, 2],
    }
    assert recording.graph.nodes["modified"].inputs == ("ones:0", "mul_:0")
    assert recording.graph.nodes["add_"].inputs == ("modified:0",)


def test_view_depends_only_on_overlapping_writes(broker):
    def run_program(_, probe):
        grid = torch.zeros(3, 2)
        left, right = grid.unbind(1)
        left.add_(1)
        return right.exp(), grid[:, 0].neg()

    recording, _ = record_program(broker, run_program)
    assert recording.graph.nodes["exp"].inputs == ("unbind:1",)
    assert "add_:0" in recording.graph.nodes["select"].inputs


@pytest.fixture
def nan_filled_allocations():
    """Make PyTorch fill new memory with NaN."""
    torch.use_deterministic_algorithms(True)
    assert torch.empty(3).isnan().all()
    yield
    torch.use_deterministic_algorithms(False)


def test_uninitialized_memory_is_not_reported_as_nonfinite(broker, nan_filled_allocations):
    def run_program(_, probe):
        cache = torch.empty(3, 4).to(torch.float64)
        scattered = torch.empty_like(cache).t()
        grown = torch.zeros(2).resize_(50)
        for step in range(2):
            with probe.run():
                cache[step] = torch.ones(4)
                scattered[torch.tensor([step])] = 1.0
                torch.sin(cache[step, :2], out=grown[:2])
                cache[: step + 1].sum()
                cache.view(-1)

    recording, _ = record_program(broker, run_program)
    assert list_nonfinite_tensors(recording) == []
    assert recording["sum"][:].tolist() == [4, 8]
    assert recording.graph.nodes["empty"].outputs == (None,)
    assert "not been written" in recording.graph.nodes["view"].note


def test_result_computed_from_uninitialized_memory_is_reported(broker, nan_filled_allocations):
    recording, _ = record_program(broker, lambda _, probe: torch.empty(3) + 1)
    assert list_nonfinite_tensors(recording) == ["add:0"]


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("size", [4, 3000])
@pytest.mark.parametrize("host_device", ["cpu", "no device"])
def test_unusual_tensors_have_exact_values_and_health(broker, health_broker, monkeypatch, size, host_device):
    """If `host_device` matches no device, CPU tensors take the code path of GPU tensors."""
    monkeypatch.setattr(snapshots, "HOST_DEVICE", host_device)
    check_unusual_tensors(broker, health_broker, size, "cpu")


def test_device_health_is_fetched_in_one_transfer_per_run(health_broker, monkeypatch):
    transfers = []
    monkeypatch.setattr(snapshots, "HOST_DEVICE", "no device")
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: transfers.append(tensor.shape) or tensor)

    def run_program(model, probe):
        for _ in range(3):
            with probe.run():
                model(torch.ones(500, 50)).sum().backward()

    recording, _ = record_program(health_broker, run_program, lambda: torch.nn.Linear(50, 50))
    assert len(transfers) == 3
    assert sum(map(math.prod, transfers)) < 25_000
    assert recording["ones"].health["positive"].tolist() == [25_000] * 3


def test_oversized_sparse_tensor_has_health_but_no_value(broker):
    def run_program(_, probe):
        torch.sparse_coo_tensor([[5], [7]], [3.0], (10**6, 10**6), check_invariants=True) * 2

    recording, _ = record_program(broker, run_program)
    entry = recording["mul"].entry(0)
    assert (entry.state, entry.health.zero, entry.health.max) == ("not_kept", 10**12 - 1, 6)


@pytest.mark.parametrize("size", [4, 10_000])
@pytest.mark.parametrize("log", [torch.log, torch.log_])
def test_health_only_keeps_the_values_at_a_nonfinite_origin(health_broker, size, log):
    def run_program(_, probe):
        log(torch.arange(float(size)).flip(0)).mul(2).sum()

    recording, _ = record_program(health_broker, run_program)
    kept = [name for name in recording.tensors if recording[name].kept.any()]
    assert kept == ["flip:0", f"{log.__name__}:0"]
    assert [recording[name][0, -1] for name in kept] == [0, -math.inf]


def test_unreadable_tensors_have_a_note(broker):
    def run_program(_, probe):
        torch.ones(2, device="meta").exp()
        return torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged).sin().values()

    recording, _ = record_program(broker, run_program)
    for node in find_nodes(recording, op="exp") + find_nodes(recording, op="sin"):
        assert node.outputs == (None,)
        assert "not observed" in node.note


def test_probe_neither_retains_storages_nor_prevents_resizing(broker):
    with attach(broker.address):
        tensor = torch.ones(100_000) * 2
        view = tensor[:50_000]
        tensor.untyped_storage().resize_(0)
        storage = weakref.ref(tensor.untyped_storage())
        del tensor, view
        assert storage() is None
    assert get_last_recording(broker)["mul"][0, -1] == 2


def test_recording_a_large_weight_holds_one_copy_at_a_time(broker):
    model, batch = torch.nn.Linear(4096, 4096, bias=False), torch.ones(1, 4096)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, fused=True)
    model(batch).sum().backward()
    optimizer.step()
    with attach(broker.address, model=model):
        torch.ones(10_000).exp()  # loads the health kernels
        tracemalloc.start()  # it counts NumPy's allocations, and not PyTorch's
        try:
            optimizer.step()
            _, peak_bytes = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert model.weight.nbytes < peak_bytes < 1.75 * model.weight.nbytes
    assert get_last_recording(broker)["weight.update"][0, -1, -1] == model.weight[-1, -1].item()
