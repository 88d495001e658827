"""Adapts a cause and its advice to the op's context: a derivative, an optimizer, a loss or a layer."""

from tfdbg_broker.analysis.dataflow.run_dataflow import RunDataflow, TensorInstance
from tfdbg_broker.analysis.explain.backward_trace import OriginTracer, PropagationPath
from tfdbg_broker.analysis.explain.causes import ROOT_DERIVATIVE_ADVICE, NumericalCause
from tfdbg_broker.analysis.explain.source_locations import is_inside_framework_function, is_inside_optimizer
from tfdbg_broker.analysis.op_semantics import OpClass
from tfdbg_broker.graph.graph import is_gradient_op
from tfdbg_broker.proto.events import Node

_DERIVATIVE_ADVICE: dict[OpClass, str] = {
    "root": ROOT_DERIVATIVE_ADVICE,
    "power": "The derivative of a power below 1 is infinite at 0: keep the base above 0.",
    "log": "The derivative of a logarithm is infinite at 0: keep its input above 0.",
    "singular_boundary": (
        "The derivative is infinite at the edge of the domain: clip the input to just inside it."
    ),
    "decomposition": (
        "The gradient of eigenvectors and singular vectors is undefined where two eigenvalues or "
        "singular values are equal: use only the values, or perturb the matrix so that they differ."
    ),
}
_FLOAT16_OPTIMIZER_ADVICE = (
    "In float16, the optimizer's epsilon and small squared gradients round to 0: keep the weights in "
    "float32 and use mixed precision."
)
_OPTIMIZER_EPSILON_ADVICE = (
    "The optimizer's second moment and its epsilon are both 0: set the epsilon above 0."
)
_OPTIMIZER_OVERFLOW_ADVICE = "The gradient was finite but too large for the optimizer: clip the gradients."
_EMPTY_BATCH_ADVICE = "Skip a batch without labels, or sum the loss and divide by a count of at least 1."
_EMPTY_COUNT_ADVICE = (
    "The divisor is a count, and nothing was selected: skip that case, or clamp the count to at least 1."
)
_MAX_CONVERSION_HOPS = 8


def find_contextual_cause(tracer: OriginTracer, propagation: PropagationPath) -> NumericalCause | None:
    """Find why the op at the start of `propagation` produced its value, with advice only if it applies.

    `tracer` finds the numerical cause, and the op's role and stack select the advice.
    """
    cause, start = tracer.find_cause(propagation), propagation.start
    node, graph, semantics = tracer.get_node(start), tracer.recording.graph, tracer.semantics
    if _are_all_labels_ignored(tracer, start, node):
        text = "by averaging over no labels: all are ignored, or have weight 0"
        return NumericalCause(text, "unknown", 0, _EMPTY_BATCH_ADVICE)
    if cause is None:
        return None
    stack = graph.get_line_stack(node)
    if is_inside_optimizer(semantics, stack) or node.variable_kind in ("parameter", "optimizer_state"):
        advice = _get_optimizer_advice(tracer, propagation, cause)
    elif is_gradient_op(node) and not graph.is_custom_backward(node):
        advice = _get_derivative_advice(tracer, start, node, cause)
    elif _is_division_by_count(tracer, start, node, cause):
        advice = _EMPTY_COUNT_ADVICE
    elif (
        cause.fault != "unknown"
        and is_inside_framework_function(semantics, stack)
        and semantics.has_class(node.op, "division")
    ):
        advice = ""  # the user cannot edit the divisor
    else:
        advice = cause.advice
    return cause._replace(advice=advice)


def _are_all_labels_ignored(tracer: OriginTracer, instance: TensorInstance, node: Node) -> bool:
    if not tracer.semantics.has_class(node.op, "weighted_loss") or node.forward is not None:
        return False
    dataflow = tracer.get_dataflow(instance.run)
    total_weight = tracer.get_health(dataflow.resolve_read(f"{node.name}:1", dataflow.end_row))
    return total_weight is not None and total_weight.zero == 1


def _get_optimizer_advice(tracer: OriginTracer, propagation: PropagationPath, cause: NumericalCause) -> str:
    row = propagation.start.row
    if cause.fault == "zero":
        is_float16 = row is not None and tracer.recording.entry(row).dtype == "float16"
        return _FLOAT16_OPTIMIZER_ADVICE if is_float16 else _OPTIMIZER_EPSILON_ADVICE
    has_state = any(
        node.variable_kind == "optimizer_state" for node in map(tracer.get_node, propagation.path)
    )
    return _OPTIMIZER_OVERFLOW_ADVICE if cause.fault == "large" and has_state else ""


def _get_derivative_advice(
    tracer: OriginTracer, instance: TensorInstance, node: Node, cause: NumericalCause
) -> str:
    """Return the advice for `node`, which is part of the framework's own formula for a gradient.

    `node` computed `instance`, which is non-finite because of `cause`. `tracer` finds its forward op.
    """
    has_class = tracer.semantics.has_class
    if cause.fault == "zero" and has_class(node.op, "root_gradient"):
        return cause.advice
    if node.forward is None or cause.fault not in ("zero", "outside"):
        return ""
    forward_op = tracer.get_dataflow(instance.run).get_node(node.forward).op
    return next(
        (text for op_class, text in _DERIVATIVE_ADVICE.items() if has_class(forward_op, op_class)), ""
    )


def _is_division_by_count(
    tracer: OriginTracer, instance: TensorInstance, node: Node, cause: NumericalCause
) -> bool:
    """Return whether `cause` is that `node` divides by a sum of integers or booleans that is 0.

    `instance` is the output of `node`, whose inputs `tracer` resolves.
    """
    inputs, dataflow = tracer.get_inputs(instance), tracer.get_dataflow(instance.run)
    has_class = tracer.semantics.has_class
    if cause.fault != "zero" or not has_class(node.op, "division") or cause.input_index >= len(inputs):
        return False
    divisor = _skip_conversions(dataflow, inputs[cause.input_index].tensor)
    if not (has_class(divisor.op, "sum") and divisor.inputs):
        return False
    return not dataflow.may_be_nonfinite(f"{_skip_conversions(dataflow, divisor.inputs[0]).name}:0")


def _skip_conversions(dataflow: RunDataflow, tensor: str) -> Node:
    """Return the node in `dataflow` that computed `tensor`, before any casts and reshapes."""
    node = dataflow.get_node(tensor)
    for _ in range(_MAX_CONVERSION_HOPS):
        if node.inputs and dataflow.semantics.has_class(node.op, "pass_through", "cast"):
            node = dataflow.get_node(node.inputs[0])
    return node
