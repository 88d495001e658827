"""Builds the nodes of a variable: its value, its gradient and its updates.

The analyses join these nodes by `Node.weight`. An adapter chooses the names and op types, and may set
`device`, `inputs` and `outputs` afterwards, up to the call of `Recorder.add_op`.
"""

from tfdbg_broker.proto.events import Node, VariableKind


def build_weight_node(
    name: str,
    op: str,
    *,
    scope: str,
    variable_kind: VariableKind | None,
    weight: str | None = None,
    outputs: tuple[str | None, ...] = (),
) -> Node:
    """Return the node `name` of type `op` in `scope`, for the value of the variable `weight`.

    `weight` defaults to `name`. `outputs` has the dtype name of each slot, or None for one that cannot be
    watched. `variable_kind` says what the variable holds, which decides how `explain` words its harm.
    """
    return Node(name, op, "", (), (), outputs, scope, "weight", weight or name, variable_kind=variable_kind)


def build_gradient_node(
    name: str,
    op: str,
    *,
    weight: str,
    scope: str | None,
    inputs: tuple[str, ...] = (),
    outputs: tuple[str | None, ...] = (),
    forward: str | None = None,
    note: str | None = None,
) -> Node:
    """Return the node `name` of type `op` in `scope`, for the gradient of the variable `weight`.

    `inputs` are tensor names, and `outputs` is as for `build_weight_node`. `forward` is the node whose
    source line it shares, and `note` is shown to the user.
    """
    return Node(name, op, "", inputs, (), outputs, scope, "gradient", weight, forward, note)


def build_update_node(
    name: str,
    op: str,
    *,
    weight: str,
    scope: str | None,
    variable_kind: VariableKind | None,
    inputs: tuple[str, ...] = (),
    outputs: tuple[str | None, ...] = (),
) -> Node:
    """Return the node `name` of type `op` in `scope`, for a write to the variable `weight`.

    Its output is the new value. `inputs` are tensor names, and `outputs` and `variable_kind` are as for
    `build_weight_node`.
    """
    return Node(name, op, "", inputs, (), outputs, scope, "update", weight, variable_kind=variable_kind)


def mark_as_update(node: Node, weight: str, variable_kind: VariableKind | None) -> None:
    """Turn `node`, an ordinary op whose first output is the variable `weight`, into an update of it.

    `variable_kind` is as for `build_weight_node`.
    """
    node.role, node.weight, node.variable_kind = "update", weight, variable_kind
