"""Merges the findings of one fault, such as an optimizer op that fails for every parameter."""

from collections.abc import Hashable, Iterable

from tfdbg_broker.analysis.explain.results import Finding
from tfdbg_broker.analysis.explain.source_locations import is_inside_framework_function
from tfdbg_broker.analysis.explain.trends import has_grown
from tfdbg_broker.analysis.op_semantics import get_op_semantics
from tfdbg_broker.common.tensors import get_node_name
from tfdbg_broker.store import Recording


def merge_findings(recording: Recording, findings: Iterable[Finding]) -> list[Finding]:
    """Keep the first of the `findings` of each fault, and list the others' tensors in its `related`.

    The graph of `recording` determines which findings share a fault.
    """
    merged: dict[Hashable, Finding] = {}
    for finding in findings:
        first = merged.setdefault(compute_fault_key(recording, finding), finding)
        if first is not finding:
            first.related.append(finding.tensor)
    return list(merged.values())


def compute_fault_key(recording: Recording, finding: Finding) -> Hashable:
    """Return a key that is equal for `finding` of `recording` and the other findings of its fault."""
    if finding.origin == "constant" and finding.turned:
        # A mask is deliberate. The fault is the op that converted it to NaN, whichever masks it received.
        return "mask", _compute_call_key(recording, get_node_name(finding.turned.step.tensor))
    if finding.origin == "weight":
        return "weight", finding.run
    if finding.origin in ("feed", "unseen"):
        return "input", finding.tensor
    if _has_diverging_weight(recording, finding):
        return "divergence"  # as the weights grow, the overflow moves to other ops
    return "op", _compute_call_key(recording, get_node_name(finding.tensor))


def _has_diverging_weight(recording: Recording, finding: Finding) -> bool:
    if not (finding.lead_up and has_grown(trend := finding.lead_up[-1])):
        return False
    node = recording.graph.nodes.get(get_node_name(trend.tensor))
    return node is not None and node.role == "weight"


def _compute_call_key(recording: Recording, name: str) -> Hashable:
    """Return a key for the call that created node `name` of `recording`.

    A loop over layers or parameters repeats that call.
    """
    graph, semantics = recording.graph, get_op_semantics(recording)
    node, stack = graph.nodes.get(name), tuple(graph.get_line_stack(name))
    if node is None:
        return name
    if not stack or graph.uses_caller_line(node):
        return node.op if node.role == "update" else node.forward or name
    if node.forward is not None and not graph.is_custom_backward(node):
        forward = graph.nodes.get(node.forward)
        return stack, "backward", forward.op if forward else node.forward
    return stack, "" if is_inside_framework_function(semantics, stack) else semantics.get_family(node.op)
