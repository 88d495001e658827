"""Names the rows in which a softmax produced NaN because every element was -inf."""

import numpy as np

from tfdbg_broker.analysis.dataflow.run_dataflow import TensorInstance
from tfdbg_broker.analysis.explain import elements
from tfdbg_broker.analysis.explain.backward_trace import OriginTracer
from tfdbg_broker.analysis.phrases import format_names

_NAMED_ROW_COUNT = 3


def describe_masked_rows(tracer: OriginTracer, instance: TensorInstance) -> str | None:
    """Describe the fully masked rows of the softmax whose output is `instance`, such as `row [1, 4, :]`.

    Return None if the op and input that `tracer` finds for `instance` are no such softmax. Without its value,
    the rows have no indices.
    """
    node, inputs = tracer.get_node(instance), tracer.get_inputs(instance)
    if not tracer.semantics.has_class(node.op, "softmax") or not inputs:
        return None
    health = tracer.get_health(inputs[0])
    if health is None or health.neg_inf <= 0 or health.pos_inf or health.nan:
        return None
    value = elements.read_real_value(tracer.recording, instance)
    is_nan = np.isnan(value) if value is not None else np.zeros(())
    # The recording lacks the op's axis. It is the one along which each row is all NaN or has none.
    for axis in reversed(range(is_nan.ndim)):
        is_masked = is_nan.all(axis)
        if np.array_equal(is_masked, is_nan.any(axis)):
            indices = np.argwhere(is_masked)
            names = [
                f"[{', '.join([*map(str, index[:axis]), ':', *map(str, index[axis:])])}]"
                for index in indices[:_NAMED_ROW_COUNT].tolist()
            ]
            names += [f"{len(indices) - len(names):,} more"] * (len(indices) > len(names))
            return f"{'row' if len(indices) == 1 else 'rows'} {format_names(names, len(names))}"
    return "at least one row"
