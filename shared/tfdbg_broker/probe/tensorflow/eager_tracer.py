"""Builds the graph of eager code from the ops that run, and observes their outputs."""

import re
from collections.abc import Sequence
from typing import Any

from tensorflow.python.eager import context

from tfdbg_broker.probe.core import CallStack, GraphOp, Recorder, capture_stack, is_tapped, scopes
from tfdbg_broker.probe.tensorflow import failures, keras_conventions, variables
from tfdbg_broker.probe.tensorflow.function import op_provenance
from tfdbg_broker.probe.tensorflow.variables import (
    RESOURCE_DTYPE,
    WATCHABLE_DTYPES,
    TrackedVariable,
    VariableRegistry,
    to_array,
)
from tfdbg_broker.proto.events import Node

# These ops get no node. Their outputs are external data, which becomes a feed at its first use.
_is_infrastructure_op = re.compile(
    r".*(Iterator|Dataset|Optional|Summary)|VarHandleOp|VarIsInitializedOp|Disable"
).match


class EagerTracer:
    """Adds a node for each eager op of a run, and passes the op's outputs to `recorder`."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.weights = VariableRegistry(recorder)
        self.backward = False
        self.forward: Node | None = None  # the op that a tape is differentiating
        self.optimizer = ""  # the name of the optimizer that is being applied
        self.has_updated_weights = False  # this run has changed a trainable weight
        self._tensor_names: dict[int, str] = {}  # by TensorFlow's id, which is never reused
        self._current_tensors: dict[
            TrackedVariable, str
        ] = {}  # the tensor that is known to hold each weight's value
        self._taped_ops: dict[int, tuple[object, Node]] = {}  # see TraceMetadata.taped
        self._results: dict[str, None] = {}  # function outputs that no op has consumed
        self._has_gradients = False
        self._output_dtypes: dict[str, tuple[str | None, ...]] = {}  # by node, for when its op raises

    def reset_run_state(self) -> None:
        """Mark the unconsumed function outputs as results, and clear the per-run state."""
        for tensor in self._results:
            self.recorder.add_result(tensor)
        self._tensor_names, self._current_tensors, self._taped_ops, self._results = {}, {}, {}, {}
        self.has_updated_weights = self._has_gradients = False

    def get_scope(self) -> str:
        """Return the current scope, which defaults to the name of the active optimizer."""
        return scopes.get_current() or self.optimizer

    def invalidate_weights(self) -> None:
        """Discard the cached weight tensors, since a function may have written any variable."""
        self._current_tensors.clear()

    def get_tensor_name(self, tensor: Any) -> str | None:
        """Return the name of `tensor` in this run, if it has one, and mark it as consumed."""
        name = self._tensor_names.get(tensor._id)
        if name and self._results:
            self._results.pop(name, None)
        return name

    def name_tensor(self, tensor: Any, name: str, is_result: bool) -> None:
        """Associate `tensor` with `name`. If `is_result`, it is a result unless an op consumes it."""
        self._tensor_names[tensor._id] = name
        if is_result:
            self._results[name] = None

    def add_result(self, tensor: Any) -> None:
        """Mark `tensor` as a result, if an op of this run produced it."""
        if name := self._tensor_names.get(getattr(tensor, "_id", -1)):
            self.recorder.add_result(name)

    def find_forward_node(self, attributes: object) -> Node | None:
        """Return the node of the op whose tuple `attributes` a tape passes to its gradient function."""
        taped_op = self._taped_ops.get(id(attributes))
        return taped_op[1] if taped_op else None

    def add_op(
        self,
        op_type: str,
        inputs: Sequence[Any],
        attributes: object,
        outputs: Sequence[Any],
        label: str | None,
    ) -> None:
        """Add and observe an op of type `op_type` that computed `outputs` from `inputs`.

        `attributes` identifies the op to a tape, and `label` is its `name=` argument.
        """
        if _is_infrastructure_op(op_type):
            return
        handle = inputs[0] if inputs and inputs[0]._datatype_enum() == RESOURCE_DTYPE else None
        weight = None if handle is None else self.weights.find_by_handle(handle)
        if op_type == "IdentityN":
            for tensor, source in zip(outputs, inputs, strict=True):
                if name := self._tensor_names.get(source._id):
                    self._tensor_names[tensor._id] = name
        elif weight and op_type == variables.READ_OP:
            self._tensor_names[outputs[0]._id] = self._read_weight(weight, handle, outputs[0])
        elif weight and variables.is_update(op_type):
            self._add_update(weight, op_type, inputs)
        elif outputs:
            if weight and op_type in variables.GATHER_OPS:
                self._read_weight(weight, handle, None)
            node = self._add_node(op_type, _get_base_name(op_type, label), inputs, outputs)
            self._taped_ops[id(attributes)] = attributes, node

    def add_failed_op(self, error: BaseException, call: failures.EagerCall) -> None:
        """Add the node of the op `call`, which raised `error`, and pass its inputs to the recorder."""
        recorder, call_stack, forward = self.recorder, call.call_stack, self.forward
        if _is_infrastructure_op(call.op):
            recorder.add_failed_op(error, None, call.op, (), call_stack)
            return
        base_name = _get_base_name(call.op, call.name)
        scope, base_name = op_provenance.resolve_scope_and_name(
            self.get_scope(), base_name, call_stack, self.backward, forward
        )
        recorder.begin_run()
        sources: list[str] = []
        inputs = []
        for tensor in call.inputs:
            names = self._resolve_inputs([tensor], scope, call_stack)
            sources += names
            weight = (
                self.weights.find_by_handle(tensor) if tensor._datatype_enum() == RESOURCE_DTYPE else None
            )
            inputs.append(failures.describe_tensor(names[0] if names else None, tensor, weight))
        name = recorder.assign_name(call_stack, scope, base_name)
        device, outputs = context.context().device_name, self._output_dtypes.get(name, ())
        forward_name = forward.name if forward else None
        node = Node(name, call.op, device, tuple(sources), (), outputs, scope, forward=forward_name)
        recorder.add_op(node, call_stack)
        recorder.add_failed_op(error, name, call.op, list(filter(None, inputs)), call_stack)

    def add_opaque_call(self, label: str, note: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Add one node, `label`, for a function call whose ops were not observed, as `note` explains.

        `inputs` and `outputs` are the tensors of the call. The outputs count as results of the run.
        """
        self._current_tensors.clear()
        node = self._add_node("PartitionedCall", label, inputs, outputs, note)
        self._results.update((f"{node.name}:{slot}", None) for slot in range(len(outputs)))

    def add_gradient(self, handle: Any, gradient: Any, sparse: bool) -> None:
        """Add and observe `gradient` for the variable `handle`. If `sparse`, it holds only some rows."""
        weight, source = self.weights.find_by_handle(handle), self.get_tensor_name(gradient)
        if weight and source:
            recorder, call_stack = self.recorder, capture_stack()
            self._has_gradients = True
            name = recorder.assign_name(call_stack, weight.name, "gradient")
            op = recorder.add_op(
                weight.build_gradient_node(name, source, gradient._datatype_enum(), sparse), call_stack
            )
            self._tensor_names[gradient._id] = op.tensors[0]
            self.observe(op, (gradient,))

    def observe(self, op: GraphOp, outputs: Sequence[Any]) -> None:
        """Pass the watchable `outputs` of `op` to the recorder, beginning a run if none is open."""
        recorder = self.recorder
        if not recorder.in_run:
            recorder.begin_run()
        if recorder.plan.is_idle:
            return
        for output_slot, tensor in zip(op.slots, outputs, strict=True):
            if output_slot:
                array = to_array(tensor)
                # A tensor made from a NumPy array may share its memory, which the program can write to.
                recorder.observe(output_slot, array.copy() if op.node.role == "feed" else array)

    def _add_node(
        self,
        op_type: str,
        base_name: str,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        note: str | None = None,
    ) -> Node:
        recorder, call_stack, forward = self.recorder, capture_stack(), self.forward
        scope, base_name = op_provenance.resolve_scope_and_name(
            self.get_scope(), base_name, call_stack, self.backward, forward
        )
        sources = self._resolve_inputs(inputs, scope, call_stack)
        node = Node(
            recorder.assign_name(call_stack, scope, base_name),
            op_type,
            context.context().device_name,
            sources,
            outputs=tuple([WATCHABLE_DTYPES.get(tensor._datatype_enum()) for tensor in outputs]),
            scope=scope,
            forward=forward.name if forward else None,
            note=note,
            opaque=note is not None,
        )
        op = recorder.add_op(node, call_stack)
        self._output_dtypes[node.name] = node.outputs
        for tensor, name in zip(outputs, op.tensors, strict=True):
            self._tensor_names[tensor._id] = name
        self.observe(op, outputs)
        return node

    def _resolve_inputs(self, inputs: Sequence[Any], scope: str, call_stack: CallStack) -> tuple[str, ...]:
        sources = []
        for tensor in inputs:
            if name := self.get_tensor_name(tensor):
                sources.append(name)
            elif (dtype := tensor._datatype_enum()) in WATCHABLE_DTYPES:
                sources.append(self._add_input(tensor, dtype, scope, call_stack))
            elif dtype == RESOURCE_DTYPE and (weight := self.weights.find_by_handle(tensor)):
                sources.append(
                    self._current_tensors.get(weight) or self._add_weight_node(weight, call_stack).tensors[0]
                )
        return tuple(sources)

    def _add_input(self, tensor: Any, dtype: int, scope: str, call_stack: CallStack) -> str:
        """Add a node for `tensor`, which no op of this run produced, and return its tensor name.

        The node has the output type `dtype`, and is created in `scope` at `call_stack`. A scalar or a shape
        becomes a constant, and any other tensor a feed.
        """
        recorder, outputs, rank = self.recorder, (WATCHABLE_DTYPES[dtype],), tensor._rank()
        is_constant = rank == 0 or (
            rank == 1 and WATCHABLE_DTYPES[dtype] == "int32" and tensor._num_elements() <= 8
        )
        name = recorder.assign_name(call_stack, scope, "Const" if is_constant else "input")
        if is_constant:
            node = Node(name, "Const", "", (), (), outputs, scope)
        else:
            node = Node(name, "Placeholder", "", (), (), outputs, scope, "feed")
            self._tensor_names[tensor._id] = f"{name}:0"
        op = recorder.add_op(node, call_stack)
        self.observe(op, (tensor,))
        return op.tensors[0]

    def _add_weight_node(self, weight: TrackedVariable, call_stack: CallStack) -> GraphOp:
        return self.recorder.add_op(
            weight.get_node(self.get_scope() or keras_conventions.get_default_scope(call_stack), call_stack),
            call_stack,
        )

    def _read_weight(self, weight: TrackedVariable, handle: Any, value: Any) -> str:
        if weight not in self._current_tensors:
            self._current_tensors[weight] = weight.tensor
            op = self._add_weight_node(weight, capture_stack())
            if value is None:
                self._observe_variable(op, weight, handle)
            else:
                self.observe(op, (value,))
        return self._current_tensors[weight]

    def _add_update(self, weight: TrackedVariable, op_type: str, inputs: Sequence[Any]) -> None:
        recorder, call_stack, is_overwrite = self.recorder, capture_stack(), op_type == variables.OVERWRITE_OP
        if weight not in self._current_tensors:
            self._add_weight_node(weight, call_stack)
        sources = self._resolve_inputs(inputs[1:] if is_overwrite else inputs, self.get_scope(), call_stack)
        name = recorder.assign_name(call_stack, weight.name, "update")
        op = recorder.add_op(weight.build_update_node(name, op_type, sources), call_stack)
        for tensor in inputs[1:]:
            if other_weight := self.weights.by_handle.get(tensor._id):
                self._current_tensors.pop(other_weight, None)
        self._current_tensors[weight] = op.tensors[0]
        self.has_updated_weights |= weight.trainable and self._has_gradients
        self._observe_variable(op, weight, inputs[0])

    def _observe_variable(self, op: GraphOp, weight: TrackedVariable, handle: Any) -> None:
        # Reading an embedding copies all of it, so it is read only if the plan needs the value.
        self.recorder.begin_run()
        if is_tapped(self.recorder.plan, op.tensors[0], op.node.op):
            self.observe(op, (weight.read(handle),))


def _get_base_name(op_type: str, label: object) -> str:
    return label.strip("/").rpartition("/")[2] if label and isinstance(label, str) else op_type
