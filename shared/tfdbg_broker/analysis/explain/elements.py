"""Finds the non-finite elements of a tensor, and the operands from which they were computed."""

from collections.abc import Sequence

import numpy as np

from tfdbg_broker.analysis.dataflow.run_dataflow import SUMMARY_DEBUG_OPS, TensorInstance
from tfdbg_broker.analysis.explain.results import Element
from tfdbg_broker.analysis.op_semantics import get_op_semantics
from tfdbg_broker.analysis.phrases import format_number
from tfdbg_broker.common.tensors import TEXT_DTYPES, Array
from tfdbg_broker.proto.events import Node
from tfdbg_broker.store import DamagedStore, Recording, ValueNotKept

MAX_ELEMENTS = 5
_CHUNK_ELEMENTS = 1 << 20


def read_real_value(recording: Recording, instance: TensorInstance) -> Array | None:
    """Read the value of `instance` from `recording`, if it was kept and is an array of real numbers."""
    if instance.row is None:
        return None
    entry = recording.entry(instance.row)
    if (
        entry.dtype in TEXT_DTYPES
        or entry.dtype.startswith("complex")
        or entry.watch.debug_op in SUMMARY_DEBUG_OPS
    ):
        return None
    try:
        return recording.view(instance.row)
    except (ValueNotKept, DamagedStore):
        return None


def _find_flat_indices(value: Array, is_nan: bool) -> list[int]:
    """Return the flat indices of the first NaNs of `value` if `is_nan`, and otherwise of its infinities."""
    flat_value = value.reshape(-1)
    indices: list[int] = []
    for start in range(0, flat_value.size, _CHUNK_ELEMENTS):
        chunk = flat_value[start : start + _CHUNK_ELEMENTS]
        mask = np.isnan(chunk) if is_nan else np.isinf(chunk)
        indices += (np.flatnonzero(mask)[:MAX_ELEMENTS] + start).tolist()
        if len(indices) >= MAX_ELEMENTS:
            break
    return indices[:MAX_ELEMENTS]


def _broadcast_operand(value: Array | None, shape: tuple[int, ...]) -> Array | None:
    try:
        return None if value is None else np.broadcast_to(value, shape)
    except ValueError:
        return None


def find_nonfinite_elements(
    recording: Recording, instance: TensorInstance, node: Node, inputs: Sequence[TensorInstance], is_nan: bool
) -> list[Element]:
    """Return the first NaNs of `instance` in `recording` if `is_nan`, and otherwise its first infinities.

    If `node` is elementwise, each has the corresponding elements of `inputs`.
    """
    value = read_real_value(recording, instance)
    if value is None:
        return []
    is_elementwise = get_op_semantics(recording).has_class(node.op, "elementwise") and not node.opaque
    sources = inputs if is_elementwise else ()
    arrays = [_broadcast_operand(read_real_value(recording, source), value.shape) for source in sources]
    if not (value.ndim or sources):
        return []
    elements = []
    for flat_index in _find_flat_indices(value, is_nan):
        index = tuple(map(int, np.unravel_index(flat_index, value.shape)))
        operands = tuple(None if array is None else float(array[index]) for array in arrays)
        text = format_number(float(value[index]))
        if any(operand is not None for operand in operands):
            arguments = ", ".join("?" if operand is None else format_number(operand) for operand in operands)
            text = f"{node.op}({arguments}) = {text}"
        elements.append(Element(index, float(value[index]), operands, text))
    return elements
