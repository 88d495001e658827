"""Flattens one call of a traced function into a graph, and lists the points where it can be tapped."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from tfdbg_broker.probe.core import CallStack, OutputSlot, Recorder, Subgraph, build_output_slots, scopes
from tfdbg_broker.probe.tensorflow import keras_conventions, variables
from tfdbg_broker.probe.tensorflow.function import op_provenance
from tfdbg_broker.probe.tensorflow.function.function_def import (
    BRANCH_OPS,
    CALL_OPS,
    FunctionBody,
    OpNode,
    get_op_name,
)
from tfdbg_broker.probe.tensorflow.function.trace_metadata import GradientTarget, OpProvenance, OutputKey
from tfdbg_broker.probe.tensorflow.variables import WATCHABLE_DTYPES, TrackedVariable, VariableRegistry
from tfdbg_broker.proto.events import Node

_RETURN_NAME = re.compile(r"(.*/)?Identity(_\d+)?")
_DATA_SOURCE_OP = re.compile(r"IteratorGetNext|QueueDequeue")
_ASSUMED_DIMENSION_SIZE = 32  # for a dimension that is unknown after tracing


class TapPoint(NamedTuple):
    """A value that can be observed: a tensor of the graph, or a reported scalar."""

    target: OutputSlot | tuple[str, str]  # a report is its scope and its name
    body: FunctionBody
    op_node: OpNode | None  # the op that it follows, or None at the start of the body
    tensor: str  # as the body names it
    dtype: int
    nbytes: int  # an estimate
    read: Literal["before", "after"] | None = None  # `tensor` is a variable, read around `op_node`


class FlatTensor(NamedTuple):
    """The counterpart, in the flat graph, of a tensor of a function body."""

    tensor: str | None
    weight: TrackedVariable | None = None  # for a variable's handle
    origin: tuple["InlinedCall", ...] = ()  # the functions of the call, branch or loop that returned it


class TracedOp(NamedTuple):
    """The counterpart, in the flat graph, of an op of a function body."""

    node: Node | None  # None for an op without outputs, such as Assert
    scope: str
    call_stack: CallStack
    inputs: list[FlatTensor]


@dataclass(eq=False)
class InlinedCall:
    """The nodes and tensors that one use of a function contributes to the flat graph."""

    body: FunctionBody
    scope: str
    index: int = 0  # among the functions of its op
    values: dict[str, FlatTensor] = field(default_factory=dict)
    backward: bool = False  # the entire function is part of a gradient
    inner_scopes: dict[str, str] = field(default_factory=dict)  # of its calls, branches and loops
    nodes: dict[str, Node] = field(default_factory=dict)  # by the name of the op in the body


class FlatGraph:
    """The nodes and tap points of one function call, with all its callees inlined."""

    def __init__(
        self,
        body: FunctionBody,
        arguments: Sequence[FlatTensor],
        call_stack: CallStack,
        recorder: Recorder,
        weights: VariableRegistry,
        earlier_calls: Sequence[InlinedCall],
    ) -> None:
        """Inline `body`, called on `arguments` at `call_stack`.

        `recorder` assigns the node names, and `weights` resolves variable handles. `earlier_calls` are the
        previous calls of the run, one of which `body` may differentiate.
        """
        self.points: list[TapPoint] = []
        self.losses: list[str] = []
        self.names: set[str] = set()
        self.inlined_calls = list(earlier_calls)
        self.opaque_nodes: list[Node] = []
        self.traced_ops: dict[OpNode, TracedOp] = {}
        self._nodes: dict[str, Node] = {}
        self._call_stacks: dict[str, CallStack] = {}
        self._call_stack, self._recorder, self._weights = call_stack, recorder, weights
        self._current_tensors: dict[
            TrackedVariable, str
        ] = {}  # the tensor that is known to hold each weight's value
        self._applies_updates = self._has_backward_ops = self._writes_trainable = self._backward = False

        self.root_call = self._inline_body(body, scopes.get_current(), arguments)
        self.results = [self.root_call.values.get(tensor, FlatTensor(None)).tensor for tensor in body.results]
        self.is_optimizer_step = self._applies_updates or (self._has_backward_ops and self._writes_trainable)
        self.subgraph = Subgraph(list(self._nodes.values()), self._call_stacks)

    def _inline_body(
        self,
        body: FunctionBody,
        scope: str,
        arguments: Sequence[FlatTensor],
        index: int = 0,
        inputs: Sequence[FlatTensor] | None = None,
    ) -> InlinedCall:
        call = InlinedCall(
            body, scope, index, dict(zip(body.arguments, arguments, strict=True)), self._backward
        )
        forward_call = self._find_forward_call(call, inputs or arguments)
        provenances = op_provenance.infer_provenance(body)
        metadata = body.metadata
        self._applies_updates |= bool(metadata and metadata.applies_optimizer)
        gradients = metadata.gradients if metadata else self._infer_gradients(call, provenances)
        for op_node in body.ops:
            provenance, call_stack = provenances[op_node.name], op_node.call_stack or self._call_stack
            forward_name = op_provenance.find_forward_op_name(op_node)
            forward = (
                forward_call.nodes.get(forward_name)
                if forward_name
                else call.nodes.get(provenance.forward or "")
            )
            self._has_backward_ops |= provenance.backward
            backward = provenance.backward or call.backward or bool(forward_name)
            self._add_op(call, op_node, call_stack, provenance._replace(backward=backward), forward)
            for slot in range(len(op_node.outputs)):
                self._add_annotations(
                    call, op_node, slot, call_stack, gradients.get((op_node.name, slot), ())
                )
        self.inlined_calls.append(call)
        return call

    def _find_forward_call(self, call: InlinedCall, inputs: Sequence[FlatTensor]) -> InlinedCall:
        """Return the call that `call` differentiates: itself, a producer of `inputs`, or else the latest."""
        forward_names = set(filter(None, map(op_provenance.find_forward_op_name, call.body.ops)))
        if not forward_names or not forward_names.isdisjoint(call.body.by_name):
            return call
        producers = [candidate for value in reversed(inputs) for candidate in value.origin]
        candidates = dict.fromkeys([*producers, *reversed(self.inlined_calls), call])
        return max(
            candidates,
            key=lambda candidate: (
                len(forward_names & candidate.nodes.keys()),
                candidate.index == call.index,
            ),
        )

    def _add_op(
        self,
        call: InlinedCall,
        op_node: OpNode,
        call_stack: CallStack,
        provenance: OpProvenance,
        forward: Node | None,
    ) -> None:
        inputs = [call.values.get(tensor, FlatTensor(None)) for tensor in op_node.inputs]
        weight = inputs[0].weight if inputs else None
        scope = scopes.join(call.scope, provenance.scope)
        self.traced_ops[op_node] = TracedOp(None, scope, call_stack, inputs)
        if op_node.op == "IdentityN" or (
            op_node.op == "Identity" and (weight or _is_return(op_node, call.body))
        ):
            call.values.update(zip(op_node.outputs, inputs, strict=True))
        elif weight and op_node.op == variables.READ_OP:
            call.values[op_node.outputs[0]] = FlatTensor(
                self._read_weight(weight, call, op_node, scope, call_stack)
            )
        elif weight and variables.is_update(op_node.op):
            self._add_update(weight, call, op_node, scope, call_stack, inputs)
        elif op_node.callees:
            if provenance.backward:
                scope = op_provenance.prefix_gradient_scope(
                    call.inner_scopes.get(provenance.forward or "", scope)
                )
            call.inner_scopes[op_node.name], self._backward = scope, provenance.backward
            self._add_callees(call, op_node, scope, call_stack, inputs)
            self._backward = call.backward
        elif op_node.outputs:
            if weight and op_node.op in variables.GATHER_OPS:
                self._read_weight(weight, call, op_node, scope, call_stack)
            base_name = op_provenance.get_base_name(op_node, call.body)
            scope, base_name = op_provenance.resolve_scope_and_name(
                scope, base_name, call_stack, provenance.backward, forward
            )
            node = Node(
                self._assign_name(call_stack, scope, base_name),
                op_node.op,
                op_node.definition.device,
                self._resolve_inputs(inputs, scope, call_stack),
                outputs=tuple(map(WATCHABLE_DTYPES.get, op_node.dtypes)),
                scope=scope,
                role="feed" if _DATA_SOURCE_OP.match(op_node.op) else "op",
                forward=forward.name if forward else None,
            )
            if op_node.opaque_reason:
                node = replace(
                    node, opaque=True, note=f"The ops inside it were not observed: {op_node.opaque_reason}."
                )
                self.opaque_nodes += [node] if op_node.op in CALL_OPS and not op_node.is_keras_kernel else []
                self._current_tensors.clear()
            call.nodes[op_node.name] = node
            self.traced_ops[op_node] = TracedOp(node, scope, call_stack, inputs)
            call.values.update(
                (tensor, FlatTensor(f"{node.name}:{slot}")) for slot, tensor in enumerate(op_node.outputs)
            )
            for slot, output_slot in enumerate(self._add_node(node, call_stack)):
                self._add_tap_point(output_slot, call.body, op_node, slot)

    def _read_weight(
        self, weight: TrackedVariable, call: InlinedCall, op_node: OpNode, scope: str, call_stack: CallStack
    ) -> str:
        if weight not in self._current_tensors:
            self._current_tensors[weight] = weight.tensor
            (output_slot,) = self._add_node(
                weight.get_node(scope or keras_conventions.get_default_scope(call_stack), call_stack),
                call_stack,
            )
            if op_node.op == variables.READ_OP:
                self._add_tap_point(output_slot, call.body, op_node, 0)
            elif output_slot:
                size = _estimate_bytes(weight.shape)
                self.points.append(
                    TapPoint(output_slot, call.body, op_node, op_node.inputs[0], weight.dtype, size, "before")
                )
        return self._current_tensors[weight]

    def _add_update(
        self,
        weight: TrackedVariable,
        call: InlinedCall,
        op_node: OpNode,
        scope: str,
        call_stack: CallStack,
        inputs: list[FlatTensor],
    ) -> None:
        is_overwrite = op_node.op == variables.OVERWRITE_OP
        self._writes_trainable |= weight.trainable
        self._applies_updates |= weight.trainable and not is_overwrite
        if is_overwrite:
            self._add_node(
                weight.get_node(scope or keras_conventions.get_default_scope(call_stack), call_stack),
                call_stack,
            )
        else:
            self._read_weight(weight, call, op_node, scope, call_stack)
        sources = self._resolve_inputs(inputs[1:] if is_overwrite else inputs, scope, call_stack)
        node = weight.build_update_node(
            self._assign_name(call_stack, weight.name, "update"), op_node.op, sources
        )
        self.traced_ops[op_node] = TracedOp(node, scope, call_stack, inputs)
        for value in inputs:
            if value.weight:
                self._current_tensors.pop(value.weight, None)
        self._current_tensors[weight] = f"{node.name}:0"
        if output_slot := self._add_node(node, call_stack)[0]:
            size = _estimate_bytes(weight.shape)
            self.points.append(
                TapPoint(output_slot, call.body, op_node, op_node.inputs[0], weight.dtype, size, "after")
            )

    def _add_callees(
        self, call: InlinedCall, op_node: OpNode, scope: str, call_stack: CallStack, inputs: list[FlatTensor]
    ) -> None:
        if op_node.op in CALL_OPS:
            inner_call = self._inline_body(op_node.callees[0], scope, inputs)
            for tensor, result in zip(op_node.outputs, inner_call.body.results, strict=True):
                call.values[tensor] = inner_call.values.get(result, FlatTensor(None))._replace(
                    origin=(inner_call,)
                )
            return
        # Scopes for the loop and branches of `steps_per_execution` would only nest the model deeper.
        omit_scope = keras_conventions.is_trainer_stack(call_stack) and not self._backward
        if op_node.op in BRANCH_OPS:
            self._add_branches(call, op_node, scope, call_stack, inputs, omit_scope)
        else:
            self._add_loop(
                call, op_node, scope if omit_scope else scopes.join(scope, "while"), call_stack, inputs
            )
        self._current_tensors = {}

    def _add_branches(
        self,
        call: InlinedCall,
        op_node: OpNode,
        scope: str,
        call_stack: CallStack,
        inputs: list[FlatTensor],
        omit_scope: bool,
    ) -> None:
        entry_tensors, branches = self._current_tensors, []
        scope = scope if omit_scope else scopes.join(scope, "cond")
        for index, callee in enumerate(op_node.callees):
            self._current_tensors = dict(entry_tensors)
            label = ("then", "else")[index] if op_node.op.endswith("If") else f"case_{index}"
            branches.append(
                self._inline_body(
                    callee, scope if omit_scope else scopes.join(scope, label), inputs[1:], index
                )
            )
        for slot, tensor in enumerate(op_node.outputs):
            results = [branch.values.get(branch.body.results[slot], FlatTensor(None)) for branch in branches]
            value = results[0]
            if any(result.tensor for result in results):
                node = self._build_junction_node("Merge", scope, call_stack, results, op_node.dtypes[slot])
                self._add_tap_point(self._add_node(node, call_stack)[0], call.body, op_node, slot)
                value = FlatTensor(f"{node.name}:0")
            call.values[tensor] = value._replace(origin=tuple(branches))

    def _add_loop(
        self, call: InlinedCall, op_node: OpNode, scope: str, call_stack: CallStack, inputs: list[FlatTensor]
    ) -> None:
        condition, body = op_node.callees
        loop_values, merges = list(inputs), {}
        for slot, dtype in enumerate(op_node.dtypes):
            if dtype != variables.RESOURCE_DTYPE and not _is_loop_invariant(body, slot):
                merges[slot] = self._build_junction_node(
                    "Merge", scope, call_stack, inputs[slot : slot + 1], dtype
                )
                loop_values[slot] = FlatTensor(f"{merges[slot].name}:0")
                if output_slot := self._add_node(merges[slot], call_stack)[0]:
                    self.points.append(
                        TapPoint(
                            output_slot,
                            condition,
                            None,
                            condition.arguments[slot],
                            dtype,
                            _estimate_output_bytes(op_node, slot),
                        )
                    )
        self._current_tensors = {}
        self._inline_body(condition, scope, loop_values)
        self._current_tensors = {}
        inner_call = self._inline_body(body, scope, loop_values, 1, inputs)
        for slot, tensor in enumerate(op_node.outputs):
            if slot in merges:
                back_edges = self._resolve_inputs(
                    [inner_call.values.get(body.results[slot], FlatTensor(None))], scope, call_stack
                )
                self._add_node(replace(merges[slot], inputs=merges[slot].inputs + back_edges), call_stack)
            call.values[tensor] = loop_values[slot]._replace(origin=(inner_call,))

    def _build_junction_node(
        self, op: str, scope: str, call_stack: CallStack, inputs: Sequence[FlatTensor], dtype: int
    ) -> Node:
        sources = tuple(dict.fromkeys(self._resolve_inputs(inputs, scope, call_stack)))
        return Node(
            self._assign_name(call_stack, scope, op),
            op,
            "",
            sources,
            (),
            (WATCHABLE_DTYPES.get(dtype),),
            scope,
        )

    def _add_annotations(
        self,
        call: InlinedCall,
        op_node: OpNode,
        slot: int,
        call_stack: CallStack,
        gradient_targets: Sequence[GradientTarget],
    ) -> None:
        """Add the gradient nodes, loss marks and reports of the output `slot` of `op_node` in `call`.

        `gradient_targets` are the weights whose gradient that output is. Their nodes get `call_stack`.
        """
        body, source = call.body, call.values.get(op_node.outputs[slot], FlatTensor(None)).tensor
        for handle, sparse in gradient_targets:
            if source and (weight := self._find_weight(call, handle)):
                name = self._assign_name(call_stack, weight.name, "gradient")
                node = weight.build_gradient_node(name, source, op_node.dtypes[slot], sparse)
                self._add_node(weight.get_node(""), call_stack)
                self._add_tap_point(self._add_node(node, call_stack)[0], body, op_node, slot)
                call.values[op_node.outputs[slot]] = FlatTensor(f"{name}:0")
        if body.metadata:
            if source and (op_node.name, slot) in body.metadata.results:
                self.losses.append(source)
            for scope, name in body.metadata.reports.get((op_node.name, slot), ()):
                self._add_tap_point((scopes.join(call.scope, scope), name), body, op_node, slot)

    def _find_weight(self, call: InlinedCall, handle: int | str) -> TrackedVariable | None:
        if isinstance(handle, int):
            return self._weights.by_handle.get(handle)
        arguments = zip(call.body.graph.inputs, call.body.arguments, strict=False)
        return next(
            (call.values[name].weight for tensor, name in arguments if tensor.op.name == handle), None
        )

    def _infer_gradients(
        self, call: InlinedCall, provenances: dict[str, OpProvenance]
    ) -> dict[OutputKey, list[GradientTarget]]:
        """Infer the gradient tensors of `call`, which was traced without hooks.

        A weight's gradient is the only tensor of its shape that the gradients of its consumers produce.
        `provenances` links each backward op to its forward op.
        """
        body = call.body
        handles = {tensor: index for index, tensor in enumerate(body.arguments)}
        read_arguments: defaultdict[str, set[int]] = defaultdict(set)
        escaping_tensors = set(body.results)
        candidates: defaultdict[int, set[OutputKey]] = defaultdict(set)
        for op_node in body.ops:
            if not provenances[op_node.name].backward:
                escaping_tensors.update(op_node.inputs)
                read_arguments[op_node.name].update(
                    handles[tensor] for tensor in op_node.inputs if tensor in handles
                )
                if (
                    op_node.op in (variables.READ_OP, "Identity", "Cast", "Reshape")
                    and op_node.inputs[0] in handles
                ):
                    handles[op_node.outputs[0]] = handles[op_node.inputs[0]]
        for op_node in body.ops:
            sources = map(get_op_name, op_node.inputs) if op_node.op == "AddN" else [op_node.name]
            forwards = [provenances[name].forward or "" for name in sources if name in provenances]
            for index in set().union(*(read_arguments[name] for name in forwards)):
                weight = call.values[body.arguments[index]].weight
                for slot, tensor in enumerate(op_node.outputs):
                    shape = op_node.source.outputs[slot].shape if op_node.source is not None else None
                    if weight and weight.trainable and tensor in escaping_tensors and shape == weight.shape:
                        candidates[index].add((op_node.name, slot))
        return {
            outputs.pop(): [GradientTarget(body.graph.inputs[index].op.name, False)]
            for index, outputs in candidates.items()
            if len(outputs) == 1
        }

    def _resolve_inputs(
        self, inputs: Sequence[FlatTensor], scope: str, call_stack: CallStack
    ) -> tuple[str, ...]:
        tensors = []
        for value in inputs:
            if value.weight:
                self._add_node(
                    value.weight.get_node(
                        scope or keras_conventions.get_default_scope(call_stack), call_stack
                    ),
                    call_stack,
                )
                tensors.append(self._current_tensors.get(value.weight, value.weight.tensor))
            elif value.tensor:
                tensors.append(value.tensor)
        return tuple(tensors)

    def _assign_name(self, call_stack: CallStack, scope: str, base_name: str) -> str:
        name = self._recorder.assign_name(call_stack, scope, base_name)
        self.names.add(name)
        return name

    def _add_node(self, node: Node, call_stack: CallStack) -> tuple[OutputSlot | None, ...]:
        self._nodes[node.name] = node
        self._call_stacks.setdefault(node.name, call_stack)
        return build_output_slots(node)

    def _add_tap_point(
        self, target: OutputSlot | tuple[str, str] | None, body: FunctionBody, op_node: OpNode, slot: int
    ) -> None:
        if target:
            self.points.append(
                TapPoint(
                    target,
                    body,
                    op_node,
                    op_node.outputs[slot],
                    op_node.dtypes[slot],
                    _estimate_output_bytes(op_node, slot),
                )
            )


def _is_return(op_node: OpNode, body: FunctionBody) -> bool:
    """Return whether `op_node` is the Identity in which tracing wraps a result of `body`."""
    return op_node.outputs[0] in body.results and bool(_RETURN_NAME.fullmatch(op_node.name))


def _is_loop_invariant(body: FunctionBody, slot: int) -> bool:
    tensor = body.results[slot]
    while (op_node := body.by_name.get(get_op_name(tensor))) and op_node.op == "Identity":
        tensor = op_node.inputs[0]
    return tensor == body.arguments[slot]


def _estimate_output_bytes(op_node: OpNode, slot: int) -> int:
    return _estimate_bytes(op_node.source.outputs[slot].shape if op_node.source is not None else None)


def _estimate_bytes(shape: Any) -> int:
    size = 4
    for dimension in [None] * 3 if shape is None or shape.rank is None else shape.as_list():
        size *= _ASSUMED_DIMENSION_SIZE if dimension is None else dimension
    return size
