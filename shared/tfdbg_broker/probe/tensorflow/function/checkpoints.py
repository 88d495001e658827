"""Keeps the pending tensors of a tap readable while an op blocks, or after it has raised.

A tap calls Python, which is too slow to do before every op that can raise. A `Stage` op only keeps
references to its inputs, in a resource that outlives the call. Python reads it only when the tap is late.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorflow.core.framework import types_pb2
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context
from tensorflow.python.framework import ops

from tfdbg_broker.probe.tensorflow.function.function_def import OpNode

HOST_DEVICE = "/device:CPU:0"
_serial_numbers = itertools.count()


class Checkpoint(NamedTuple):
    """What one `Stage` op stores, just before `op_node` runs."""

    op_node: OpNode
    pending_count: int  # its first tensors, which continue those of the tap; inputs of `op_node` follow
    input_indices: tuple[int, ...]  # which inputs of `op_node` those are
    dtypes: tuple[int, ...]  # of all its tensors


class StagedTensors(NamedTuple):
    """The contents of a staging area."""

    pending: list[Any]  # a prefix of the tap's tensors
    op_node: OpNode  # the last op that the execution reached
    inputs: dict[int, Any]  # of `op_node`, by index


class StagingArea:
    """The checkpoints between two taps. They run in order, and the second tap clears them.

    Callers serialize `read` and `clear`: a peek at a cleared area would block.
    """

    def __init__(self) -> None:
        self.checkpoints: list[Checkpoint] = []
        self._name = f"tfdbg_broker_{next(_serial_numbers)}"

    def add_checkpoint(self, node: Any, checkpoint: Checkpoint) -> None:
        """Make the NodeDef `node` the `Stage` op of `checkpoint`."""
        node.op, node.device = "Stage", HOST_DEVICE
        node.attr["shared_name"].s = self._name.encode()
        node.attr["dtypes"].list.type.extend(checkpoint.dtypes)
        self.checkpoints.append(checkpoint)

    def read(self) -> StagedTensors | None:
        """Return what has been staged since the last `clear`, or None if no checkpoint has run."""
        count = int(self._execute_op("StageSize", 1)[0])
        staged, pending = None, []
        for index, checkpoint in enumerate(self.checkpoints[:count]):
            op_node, pending_count, input_indices, dtypes = checkpoint
            tensors = self._execute_op("StagePeek", len(dtypes), [_create_index(index)], dtypes)
            pending += tensors[:pending_count]
            inputs = dict(zip(input_indices, tensors[pending_count:], strict=True))
            staged = StagedTensors(pending, op_node, inputs)
        return staged

    def clear(self) -> None:
        """Release the staged tensors."""
        self._execute_op("StageClear", 0)

    def _execute_op(
        self, op: str, output_count: int, inputs: Sequence[Any] = (), dtypes: Sequence[int] = ()
    ) -> list[Any]:
        """Run `op` with `inputs` on this area, bypassing tapes and op callbacks.

        `dtypes` is the op's attribute of that name, and `output_count` is the number of outputs to return.
        """
        attributes = ("shared_name", self._name, "dtypes", list(dtypes))
        handle = context.context()._handle
        return (
            pywrap_tfe.TFE_Py_Execute(handle, HOST_DEVICE, op, list(inputs), attributes, output_count) or []
        )


def _create_index(index: int) -> Any:
    return ops.EagerTensor(index, HOST_DEVICE, types_pb2.DT_INT32)
