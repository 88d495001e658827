"""Determines each traced op's scope and forward op: from the hooks, or else from names and stacks."""

import re
from collections import defaultdict
from functools import cache

from tensorflow.python.framework import ops

from tfdbg_broker.probe.core import CallStack, scopes
from tfdbg_broker.probe.tensorflow.function.function_def import FunctionBody, OpNode, get_op_name
from tfdbg_broker.probe.tensorflow.function.trace_metadata import OpProvenance
from tfdbg_broker.probe.tensorflow.keras_conventions import get_default_scope
from tfdbg_broker.proto.events import Node

_GRADIENT_SCOPE = "gradients"
_NUMERIC_SUFFIX = re.compile(r"_\d+$")
_TAPE_SCOPE = "gradient_tape/"
# `tf.gradients`, which also differentiates functions, branches and loops, names its ops after the forward op.
_SYMBOLIC_GRADIENT = re.compile(r"(?:.*/)?gradients(?:_\d+)?/(.+?)_grad(?:_\d+)?/")


def resolve_scope_and_name(
    scope: str, base_name: str, call_stack: CallStack | None, backward: bool, forward: Node | None
) -> tuple[str, str]:
    """Return the final scope and base name of an eager or traced op.

    `scope` and `base_name` are those that it was created with, at `call_stack`. If `backward` or `forward` is
    set, the op is part of a gradient, and `forward` is the node that it differentiates.
    """
    if forward:
        scope = forward.scope or ""
        base_name = f"{forward.name.rpartition('/')[2]}_grad/{base_name}"
    if backward or forward:
        return prefix_gradient_scope(scope), base_name
    return scope or get_default_scope(call_stack), base_name


def prefix_gradient_scope(scope: str) -> str:
    """Return `scope` under the top-level gradient scope, unless it is there already."""
    return scope if scope.partition("/")[0] == _GRADIENT_SCOPE else scopes.join(_GRADIENT_SCOPE, scope)


def get_base_name(op_node: OpNode, body: FunctionBody) -> str:
    """Return the name of `op_node` without its scope and the suffix that makes it unique in `body`."""
    name_counts = body.graph._names_in_use
    parent, _, base_name = op_node.name.rpartition("/")
    if op_node.op == "Const" and (parent in body.by_name or base_name in ("x", "y")):
        return "Const"
    stem = _NUMERIC_SUFFIX.sub("", base_name)
    return stem if name_counts.get(scopes.join(parent, stem).lower(), 0) > 1 else base_name


def find_forward_op_name(op_node: OpNode) -> str | None:
    """Return the name of the forward op if `tf.gradients` created `op_node`.

    That op may be in another function.
    """
    match = _SYMBOLIC_GRADIENT.match(op_node.name) if "_grad" in op_node.name else None
    return match[1] if match else None


def infer_provenance(body: FunctionBody) -> dict[str, OpProvenance]:
    """Return the provenance of each op of `body` by name, inferring those that no hook recorded."""
    recorded = body.metadata.ops if body.metadata else {}
    if all(op_node.name in recorded for op_node in body.ops):
        return recorded
    names = {node.name for node in body.definition.node_def}
    ops_by_type: defaultdict[str, list[OpNode]] = defaultdict(list)
    for op_node in body.ops:
        ops_by_type[op_node.op].append(op_node)
    provenances: dict[str, OpProvenance] = {}
    for op_node in body.ops:
        provenances[op_node.name] = recorded.get(op_node.name) or _infer_op_provenance(
            op_node, names, ops_by_type, provenances
        )
    return provenances


def _infer_op_provenance(
    op_node: OpNode,
    names: set[str],
    ops_by_type: dict[str, list[OpNode]],
    provenances: dict[str, OpProvenance],
) -> OpProvenance:
    path = op_node.name.rpartition(_TAPE_SCOPE)[2]
    segments = path.split("/")[:-1]
    # Auxiliary ops are nested under their op's name, as in `mul/y`, which is not a user scope.
    depth = next(
        (end for end in range(len(segments)) if "/".join(segments[: end + 1]) in names), len(segments)
    )
    if op_node.op == "ReadVariableOp" and segments[-1:] and re.fullmatch(r"(Cast|Read)(_\d+)?", segments[-1]):
        depth = min(depth, len(segments) - 1)
    scope = "/".join(segments[:depth])
    functions = [frame.function for frame in call_stack.frames] if (call_stack := op_node.call_stack) else []
    if "imperative_grad" not in functions:
        return OpProvenance(scope, path != op_node.name or segments[:1] == [_GRADIENT_SCOPE])
    if "_gradient_function" not in functions[:-1]:
        return OpProvenance(scope, True)
    function = functions[functions.index("_gradient_function") + 1]
    candidates = [
        candidate
        for op in _index_gradient_functions().get(function, ())
        for candidate in ops_by_type.get(op, ())
        if path.startswith(candidate.name.rpartition("/")[0] + "/" * ("/" in candidate.name))
        and not provenances.get(candidate.name, OpProvenance("", True)).backward
    ]
    return OpProvenance(scope, True, _select_forward_op(op_node, path, candidates, provenances))


def _select_forward_op(
    op_node: OpNode, path: str, candidates: list[OpNode], provenances: dict[str, OpProvenance]
) -> str | None:
    """Return the one of `candidates` that `path` or the edges of `op_node` identify, or None.

    `provenances` has the forward ops of its inputs. A guess could link the gradient to the wrong source line.
    """
    depth = max((candidate.name.count("/") for candidate in candidates), default=0)
    nearest = [candidate for candidate in candidates if candidate.name.count("/") == depth]
    inherited = {
        provenances[name].forward for name in map(get_op_name, op_node.inputs) if name in provenances
    }
    for matches in (
        [candidate for candidate in candidates if path.startswith(candidate.name + "/")],
        nearest,
        [
            candidate
            for candidate in nearest
            if not set(op_node.inputs).isdisjoint(candidate.inputs + candidate.outputs)
        ],
        [candidate for candidate in nearest if candidate.name in inherited],
    ):
        if len(matches) == 1:
            return matches[0].name
    return None


@cache
def _index_gradient_functions() -> dict[str, list[str]]:
    """Return the op types of each of TensorFlow's gradient functions, by function name."""
    op_types = defaultdict(list)
    for op in ops._gradient_registry.list():
        op_types[getattr(ops._gradient_registry.lookup(op), "__name__", "")].append(op)
    return dict(op_types)
