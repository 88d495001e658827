"""Describes the inputs of an op that raised an exception."""

from contextlib import suppress

import torch

from tfdbg_broker import health
from tfdbg_broker.probe.torch.capture.snapshots import TorchBackend, create_snapshot
from tfdbg_broker.probe.torch.tensors.storage_state import TensorVersion
from tfdbg_broker.proto.events import OpInput


def describe_input(tensor: torch.Tensor, version: TensorVersion) -> OpInput:
    """Return the dtype, shape and current health of `tensor`, under the name of its `version`."""
    shape: tuple[int, ...] = ()
    measured = None
    # A nested tensor has no shape, and a device rejects all work after a failed assertion.
    with suppress(Exception):
        shape = tuple(map(int, tensor.shape))
        if version.dtype is not None:
            snapshot = create_snapshot(version.get_current_version())
            measured = health.row_to_health(TorchBackend().compute_health([snapshot])[0])
    if measured and measured.nan == health.NOT_OBSERVED:
        measured = None
    return OpInput(version.name or None, str(tensor.dtype).removeprefix("torch."), shape, measured)
