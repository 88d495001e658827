"""Classifies and describes the variable that a node reads or writes."""

from typing import Literal

from tfdbg_broker.analysis.dataflow.run_dataflow import RunDataflow
from tfdbg_broker.analysis.explain.results import Harm
from tfdbg_broker.proto.events import Node, VariableKind

# "variable": the client does not state the kind, and no gradient shows that it is a parameter.
KnownKind = VariableKind | Literal["variable"]

KINDS_BY_SEVERITY: tuple[KnownKind, ...] = ("parameter", "buffer", "optimizer_state", "variable", "metric")
_NOUNS: dict[KnownKind, str] = {
    "parameter": "weight",
    "buffer": "buffer",
    "optimizer_state": "optimizer state",
    "variable": "variable",
    "metric": "metric state",
}
_HARMS: dict[KnownKind, Harm] = {"optimizer_state": "optimizer_state", "metric": "metric"}


def get_variable_kind(dataflow: RunDataflow, node: Node) -> KnownKind:
    """Return the kind of the variable that `node` reads or writes in the run of `dataflow`."""
    if dataflow.semantics.has_class(node.op, "optimizer_state"):
        return "optimizer_state"
    variable = dataflow.recording.graph.nodes.get(node.weight or node.name, node)
    if kind := node.variable_kind or variable.variable_kind:
        return kind
    is_trained = (
        dataflow.semantics.has_class(variable.op, "parameter")
        or variable.name in dataflow.run_graph.trained_weights
    )
    return "parameter" if is_trained else "variable"


def get_harm(kind: KnownKind) -> Harm:
    """Return what a finding has reached when a variable of this `kind` holds its value."""
    return _HARMS.get(kind, "weight")


def describe_variable(dataflow: RunDataflow, node: Node) -> str:
    """Describe the variable that `node` reads or writes in `dataflow`, such as `the weight 'fc.bias'`."""
    is_state = dataflow.semantics.has_class(node.op, "optimizer_state")
    name = node.name if is_state else node.weight or node.name
    return f"the {_NOUNS[get_variable_kind(dataflow, node)]} '{name}'"
