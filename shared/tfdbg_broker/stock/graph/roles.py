"""Infers the training roles of TensorFlow's nodes: weights, gradients, updates and backward ops."""

import re
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from tfdbg_broker.common.tensors import get_node_name
from tfdbg_broker.proto.events import Node

_VARIABLE_OPS = frozenset({"Variable", "VariableV2", "VarHandleOp"})
_READ_OPS = frozenset({"ReadVariableOp", "ResourceGather", "ResourceGatherNd"})
_PASS_THROUGH_OPS = frozenset({"Identity", "RefIdentity", "Switch", "RefSwitch", "Enter", "RefEnter"})
_UPDATE = re.compile(r"(Resource)?(Sparse)?Apply[A-Z]|Assign(Add|Sub)?(VariableOp)?$|(Resource)?Scatter[A-Z]")
_OPTIMIZER = re.compile(r"(?:Resource)?(Sparse)?Apply(\w+)")
# The index of the gradient among the inputs of each optimizer op.
_GRADIENT_INPUT = {
    "AdaMax": 8,
    "Adadelta": 6,
    "Adagrad": 3,
    "AdagradDA": 3,
    "AdagradV2": 4,
    "Adam": 9,
    "AdamWithAmsgrad": 10,
    "AddSign": 6,
    "CenteredRMSProp": 8,
    "Ftrl": 3,
    "FtrlV2": 3,
    "GradientDescent": 2,
    "KerasMomentum": 3,
    "Momentum": 3,
    "PowerSign": 6,
    "ProximalAdagrad": 5,
    "ProximalGradientDescent": 4,
    "RMSProp": 7,
}
_GRADIENT_SCOPE = re.compile(r"(?:^|(?<=/))gradients(?:_\d+)?/")
_BACKWARD = re.compile(r"(.+)_grad(?:_\d+)?/")
_BACKWARD_TAIL = re.compile(r"_grad/.*")
_TAPE_TAIL = re.compile(r"(Grad|Backprop)[A-Za-z0-9]*$")
_INLINED = re.compile(r"(.+?)/(?:body|then|else)/_\d+/(.+)")
_NESTED = re.compile(r"(.+?/)(?:body|then|else)/_\d+/(gradients/.+)")
_DATA_SOURCE = re.compile(r"IteratorGetNext(Sync)?|QueueDequeue\w*")
_MAX_PASS_THROUGH_DEPTH = 64


def is_data_source(op: str) -> bool:
    """Return whether `op` outputs the elements of an input pipeline."""
    return bool(_DATA_SOURCE.fullmatch(op))


def takes_variable(op: str) -> bool:
    """Return whether `op` reads or writes the resource variable that is its first input."""
    return op in _READ_OPS or (bool(_UPDATE.match(op)) and (op.startswith("Resource") or "Variable" in op))


def _is_data_unwrap(node: Node, nodes: Mapping[str, Node]) -> bool:
    """Return whether `node` extracts input data from an optional, judging by its source in `nodes`.

    The gradient of a branch also reads optionals, but those contain intermediate values.
    """
    if node.op != "OptionalGetValue":
        return False
    source = _find_source(node, nodes)
    return source is None or source.op not in ("Merge", "If", "StatelessIf", "Placeholder")


def _find_variable(node: Node, nodes: Mapping[str, Node]) -> Node | None:
    source = _find_source(node, nodes)
    return source if source and source.op in _VARIABLE_OPS else None


def _find_source(node: Node, nodes: Mapping[str, Node]) -> Node | None:
    """Return the one of `nodes` whose output reaches the first input of `node` unchanged."""
    for _ in range(_MAX_PASS_THROUGH_DEPTH):
        source = nodes.get(get_node_name(node.inputs[0])) if node.inputs else None
        if source is None or source.op not in _PASS_THROUGH_OPS:
            return source
        node = source
    return None


class _ForwardOpResolver:
    """Finds the op that a node differentiates, from the names that `tf.gradients` and tapes assign."""

    def __init__(self, node_names: Collection[str]) -> None:
        self._node_names = node_names
        inlined = filter(None, (_INLINED.fullmatch(name) for name in node_names if "/_" in name))
        self._inlined = {(match[1], match[2]): match[0] for match in inlined}

    def find_forward_op(self, name: str) -> str | None:
        """Return the name of the op that the node `name` differentiates, or None."""
        if nested := _NESTED.fullmatch(name):
            # The gradient of a loop or a branch is a function, which contains nested gradients.
            outer = self._resolve_gradient_name(nested[1])
            inner = self._resolve_gradient_name(nested[2])
            # An output that the function returns takes its op's name, and the op gets a suffix.
            candidates = (self._inlined.get((outer or "", f"{inner}{suffix}")) for suffix in ("", "_0"))
            return next(filter(None, candidates), outer)
        return self._resolve_gradient_name(name) or self._resolve_tape_name(name)

    def _resolve_gradient_name(self, name: str) -> str | None:
        backward = _BACKWARD.match(name)
        if not backward:
            return None
        path = backward[1]
        scopes = list(_GRADIENT_SCOPE.finditer(path))
        candidates = [path[scope.end() :] for scope in scopes]
        candidates += [path[: scope.start()] + path[scope.end() :] for scope in scopes]  # inside a function
        candidates.append(path.partition("/")[2])  # tf.gradients(name=...)
        # The forward op may be on another device, fused into its neighbour, or lowered to other ops.
        fallback_name = _BACKWARD_TAIL.sub("", path[scopes[-1].end() :]) if scopes else None
        return next((candidate for candidate in candidates if candidate in self._node_names), fallback_name)

    def _resolve_tape_name(self, name: str) -> str | None:
        """Return the forward op of the node `name`, which a tape created.

        A tape preserves the forward op's scope, and for some gradients also its name.
        """
        function, tape, path = name.partition("gradient_tape/")
        candidates = [function + path.rpartition("/")[0], function + _TAPE_TAIL.sub("", path)]
        return next((candidate for candidate in candidates if tape and candidate in self._node_names), None)


def _find_gradient(update: Node, nodes: Mapping[str, Node]) -> Node | None:
    optimizer = _OPTIMIZER.fullmatch(update.op)
    index = _GRADIENT_INPUT.get(optimizer[2], len(update.inputs)) if optimizer else len(update.inputs)
    source = nodes.get(get_node_name(update.inputs[index])) if index < len(update.inputs) else None
    # A role applies to all outputs, so a node with several cannot be the gradient of one weight.
    return source if source and len(source.outputs) <= 1 and source.role == "op" else None


def assign_roles(nodes: Mapping[str, Node]) -> dict[str, Node]:
    """Return a copy of `nodes` with `role`, `weight` and `forward` set."""
    result = dict(nodes)
    for name, node in nodes.items():
        if node.op in _VARIABLE_OPS:
            result[name] = replace(node, role="weight", weight=name)
        elif is_data_source(node.op) or _is_data_unwrap(node, nodes):
            result[name] = replace(node, role="feed")
        elif node.op in _READ_OPS or node.op == "Identity":
            variable = _find_variable(node, nodes)
            # An Identity of a resource forwards the handle. An Identity of a reference variable reads it.
            if variable and (node.op in _READ_OPS or variable.op in ("Variable", "VariableV2")):
                result[name] = replace(node, role="weight", weight=variable.name)
        elif _UPDATE.match(node.op) and (variable := _find_variable(node, nodes)):
            result[name] = replace(node, role="update", weight=variable.name)
    for node in list(result.values()):
        if node.role == "update" and (gradient := _find_gradient(node, result)):
            result[gradient.name] = replace(gradient, role="gradient", weight=node.weight)
    resolver = _ForwardOpResolver(nodes)
    for name, node in result.items():
        if "grad" in name and (forward := resolver.find_forward_op(name)):
            result[name] = replace(node, forward=forward)
    return result
