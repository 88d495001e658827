"""Tensors of every layout and of unusual dtypes, and a check that each is recorded exactly."""

import math

import ml_dtypes
import numpy as np
import torch

from tests.support.recordings import get_last_recording
from tfdbg_broker.health import compute_health
from tfdbg_broker.probe.torch import attach


def build_unusual_tensors(size):
    grid = torch.arange(-6.0, size * 6 - 6).reshape(size, 6)
    grid[0, :3] = torch.tensor([math.nan, math.inf, -math.inf])
    complex_grid = torch.complex(grid, grid.flip(0))
    return {
        "transposed": grid.t(),
        "strided": grid[::2, 1::2],
        "expanded": grid[:, :1].expand(size, 7),
        "windows": grid.flatten().unfold(0, 4, 2),
        "channels_last": grid.reshape(1, size, 2, 3).contiguous(memory_format=torch.channels_last),
        "scalar": grid[1, 1],
        "empty": grid[:0],
        "conjugated": complex_grid.conj(),
        "negated": complex_grid.conj().imag,
        "coo": grid.relu().to_sparse(),
        "repeated": torch.sparse_coo_tensor([[1, 1]], [2.0, -5.0], (size * 6,), check_invariants=True),
        "csr": grid.relu().to_sparse_csr(),
        "bfloat16": grid.bfloat16(),
        "float8": grid.to(torch.float8_e5m2),
        "half": grid.half(),
        "bool": grid > 0,
        "int64": torch.arange(size * 6) - 3,
    }


def to_array(tensor):
    tensor = tensor.to_dense().resolve_conj().resolve_neg().cpu()
    if hasattr(ml_dtypes, name := str(tensor.dtype).removeprefix("torch.")):
        return tensor.view(torch.uint8).numpy().view(getattr(ml_dtypes, name))
    return tensor.numpy()


class KeywordInputModel(torch.nn.Sequential):
    def forward(self, **tensors):
        pass


def check_unusual_tensors(broker, health_broker, size, device):
    with torch.device(device):
        tensors, model = build_unusual_tensors(size), KeywordInputModel(torch.nn.Linear(1, 1))
    for current_broker in (broker, health_broker):
        with attach(current_broker.address, model=model):
            model(**tensors)
    value_recording, health_recording = get_last_recording(broker), get_last_recording(health_broker)
    for name, tensor in tensors.items():
        expected = to_array(tensor)
        assert value_recording[name][0].dtype == expected.dtype, name
        assert value_recording[name][0].shape == expected.shape, name
        assert value_recording[name][0].tobytes() == expected.tobytes(), name
        np.testing.assert_allclose(
            health_recording[name].entry(0).health, compute_health(expected), 1e-9, 1e-9, err_msg=name
        )
