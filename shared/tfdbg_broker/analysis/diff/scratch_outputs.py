"""Finds the op outputs that are not a function of the inputs, and so can differ between identical runs.

They are uninitialized allocations, workspaces for the backward pass, and random generator state.
"""

from tfdbg_broker.analysis.dataflow.run_dataflow import get_output_names
from tfdbg_broker.analysis.op_semantics import get_op_semantics
from tfdbg_broker.analysis.op_semantics.table import SLOT_LIMIT
from tfdbg_broker.store import Recording


def find_scratch_tensors(recording: Recording) -> set[str]:
    """Return the recorded tensors of `recording` that are scratch outputs, or copies or views of one."""
    graph, semantics = recording.graph, get_op_semantics(recording)
    pending = [
        f"{node.name}:{slot}"
        for node in graph.nodes.values()
        if (slots := semantics.get_scratch_slots(node.op))
        for slot in range(len(node.outputs) or SLOT_LIMIT)
        if slot in slots
    ]
    scratch_tensors = set(pending)
    while pending:
        tensor = pending.pop()
        for consumer in map(graph.nodes.__getitem__, graph.get_consumers(tensor)):
            if (
                consumer.role == "op"
                and consumer.inputs[0] == tensor
                and semantics.has_class(consumer.op, "pass_through", "cast", "partial_write")
            ):
                outputs = set(get_output_names(consumer))
                pending += outputs - scratch_tensors
                scratch_tensors |= outputs
    return scratch_tensors.intersection(recording.tensors)
