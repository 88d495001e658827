"""Parses a traced function into a tree of its ops and the functions that they call."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

from tensorflow.python.framework import op_def_registry
from tensorflow.python.framework.device_spec import DeviceSpecV2

from tfdbg_broker.probe.core import CallStack, intern_frame, intern_stack
from tfdbg_broker.probe.tensorflow import keras_conventions
from tfdbg_broker.probe.tensorflow.function import trace_metadata
from tfdbg_broker.probe.tensorflow.variables import is_update

XLA_ATTRIBUTE = "_XlaMustCompile"
CALL_OPS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
BRANCH_OPS = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})
LOOP_OPS = frozenset({"While", "StatelessWhile"})
_CALLEE_ATTRIBUTES = ("f", "then_branch", "else_branch", "branches", "cond", "body")
_is_stateless_random_op = re.compile(r"Stateless.*(Random|Normal|Multinomial|Shuffle)").match


@dataclass(eq=False)
class OpNode:
    """One op. Tensor names are those of a FunctionDef: an argument name, or `node:output:index`."""

    definition: Any  # its NodeDef
    name: str
    op: str
    inputs: list[str]
    controls: list[str]
    outputs: list[str]
    dtypes: list[int]
    stateful: bool
    source: Any  # the op in the traced graph, if that has it
    callees: list["FunctionBody"] = field(default_factory=list)  # in the order of `get_callee_attributes`
    opaque_reason: str | None = None  # why the functions that it calls are not observed
    is_keras_kernel: bool = False  # it calls such a function, which counts as one op
    compiled: bool = False  # XLA would compile it if no probe were attached
    device: str = ""  # requested for the op or for a call that encloses it

    @property
    def is_seeded(self) -> bool:
        """Whether it generates a seeded random sequence, whose state is in its kernel."""
        attributes = self.definition.attr
        has_seed = any(key in attributes and attributes[key].i for key in ("seed", "seed2"))
        return self.stateful and has_seed and not self.compiled  # XLA ignores these seeds

    @property
    def is_compiled_random_op(self) -> bool:
        """Whether it is a stateless random op that XLA would compile."""
        return self.compiled and bool(_is_stateless_random_op(self.op))

    @property
    def input_dtypes(self) -> list[int]:
        """The DataType numbers of its inputs."""
        return [tensor.dtype.as_datatype_enum for tensor in self.source.inputs]

    @property
    def call_stack(self) -> CallStack | None:
        """The stack that created it, if known."""
        return None if self.source is None else get_op_stack(self.source)


class FunctionBody:
    """One use of a function. `ops` is in execution order, and omits the ops that TensorFlow prunes."""

    def __init__(
        self,
        function: Any,
        used_results: Iterable[int] | None = None,
        compiled: bool = False,
        device: str = "",
    ) -> None:
        """Parse `function` and its callees.

        `used_results` has the indices of the results that the caller reads, or is None for all. `compiled` is
        true if XLA compiles the caller. `device` is the device requested for the calling op.
        """
        self.definition = definition = function.definition
        self.graph = graph = function.graph
        self.name: str = definition.signature.name
        self.metadata = trace_metadata.get_metadata(graph)
        self.arguments: list[str] = [argument.name for argument in definition.signature.input_arg]
        self.argument_dtypes: list[int] = [argument.type for argument in definition.signature.input_arg]
        self.results: list[str] = [definition.ret[result.name] for result in definition.signature.output_arg]
        must_compile = XLA_ATTRIBUTE in definition.attr and bool(definition.attr[XLA_ATTRIBUTE].b)
        self.compiled = compiled or must_compile
        self.is_keras_kernel = must_compile and keras_conventions.is_kernel_function(self.label)

        functions = {child.name.decode(): child for child in (*graph._functions.values(), *function.children)}
        sources = {op.name: op for op in graph.get_operations()}
        ops_by_name = {
            node.name: _build_op_node(node, sources.get(node.name), functions) for node in definition.node_def
        }
        required_tensors = set(
            self.results if used_results is None else [self.results[slot] for slot in used_results]
        )
        for name, slot in self.metadata.reports if self.metadata else ():
            required_tensors.update(ops_by_name[name].outputs[slot : slot + 1] if name in ops_by_name else ())
        self.ops = _sort_topologically(
            ops_by_name, [*definition.control_ret.values(), *map(get_op_name, required_tensors)]
        )
        self.by_name = {op_node.name: op_node for op_node in self.ops}
        required_tensors.update(tensor for op_node in self.ops for tensor in op_node.inputs)
        for op_node in self.ops:
            op_node.compiled = self.compiled
            op_node.device = merge_devices(device, op_node.definition.device)
            _resolve_callees(op_node, functions, required_tensors)

    @property
    def label(self) -> str:
        """The name of the Python function."""
        return str(self.graph.name)

    @property
    def is_gradient(self) -> bool:
        """Whether a tape generated it as the backward function of another."""
        return self.name.startswith("__inference___backward_")

    @property
    def is_taped(self) -> bool:
        """Whether it is a tape's forward or backward function, whose results include intermediate values."""
        return self.is_gradient or self.name.startswith("__forward_")

    @cached_property
    def applies_gradients(self) -> bool:
        """Whether it applies gradients, based on op names and types alone."""
        names = [op_node.name for op_node in self.iter_all_ops()]
        has_updates = any(is_update(op_node.op) for op_node in self.iter_all_ops())
        return has_updates and any("gradient_tape/" in name or "gradients/" in name for name in names)

    def get_argument_label(self, index: int) -> str:
        """Return the display name of the argument `index`.

        A captured tensor has no name of its own: only a number, or the name of a consumer.
        """
        if index < len(self._batch_labels):
            return self._batch_labels[index]
        inputs = self.graph.inputs
        name = inputs[index].op.name if index < len(inputs) else ""
        return name if name.isidentifier() else "captured"

    @cached_property
    def _batch_labels(self) -> list[str]:
        return keras_conventions.list_batch_labels(self.graph)

    def iter_all_ops(self) -> Iterator[OpNode]:
        """Yield each op, followed by the ops of its callees."""
        for op_node in self.ops:
            yield op_node
            for callee in op_node.callees:
                yield from callee.iter_all_ops()

    def list_all_bodies(self) -> list["FunctionBody"]:
        """Return this body and those of all its direct and indirect callees."""
        return [self, *(callee for op_node in self.iter_all_ops() for callee in op_node.callees)]

    def get_xla_requirement(self) -> str | None:
        """Return the reason why the function must stay compiled with XLA, or None."""
        if self.is_keras_kernel:
            return "it is one op that Keras compiles with XLA"
        for op_node in self.iter_all_ops() if self.compiled else ():
            if op_node.op.startswith("Xla"):
                return f"it is compiled with XLA, which alone can run its {op_node.op}"
        return None


def get_op_stack(op: Any) -> CallStack | None:
    """Return the stack that created the graph operation `op`, if TensorFlow stored one."""
    stack = op.traceback
    return (
        intern_stack(intern_frame(frame.filename, frame.lineno, frame.name) for frame in stack)
        if stack
        else None
    )


@cache
def merge_devices(outer: str, inner: str) -> str:
    """Return the device specification `inner`, with the fields that it omits taken from `outer`."""
    return str(DeviceSpecV2.from_string(outer).make_merged_spec(DeviceSpecV2.from_string(inner)).to_string())


def get_op_name(tensor: str) -> str:
    """Return the name of the op or argument that produces `tensor`."""
    return tensor.partition(":")[0]


def get_callee_attributes(node: Any) -> list[Any]:
    """Return the attributes of the NodeDef `node` that name the functions of a call, branch or loop."""
    attributes = [node.attr[key] for key in _CALLEE_ATTRIBUTES if key in node.attr]
    return [
        reference
        for value in attributes
        for reference in ([value.func] if value.func.name else value.list.func)
    ]


def _resolve_callees(op_node: OpNode, functions: dict[str, Any], required_tensors: set[str]) -> None:
    if op_node.op in CALL_OPS or op_node.op in BRANCH_OPS or op_node.op in LOOP_OPS:
        names = [reference.name for reference in get_callee_attributes(op_node.definition)]
        if not all(name in functions for name in names):
            op_node.opaque_reason = "its definition could not be found"
            return
        used_results = [slot for slot, tensor in enumerate(op_node.outputs) if tensor in required_tensors]
        callees = [
            FunctionBody(
                functions[name],
                None if op_node.op in LOOP_OPS else used_results,
                op_node.compiled,
                op_node.device,
            )
            for name in names
        ]
        op_node.opaque_reason = next(filter(None, map(FunctionBody.get_xla_requirement, callees)), None)
        op_node.is_keras_kernel = op_node.op in CALL_OPS and callees[0].is_keras_kernel
        op_node.callees = [] if op_node.opaque_reason else callees
    elif "PyFunc" in op_node.op:
        op_node.opaque_reason = "it is Python code"
    elif op_node.op in functions or any(value.func.name for value in op_node.definition.attr.values()):
        op_node.opaque_reason = f"{op_node.op} calls a function that cannot be instrumented"


def _build_op_node(node: Any, source: Any, functions: dict[str, Any]) -> OpNode:
    op_def = op_def_registry.get(node.op) or functions[node.op].cached_definition.signature

    def get_attribute(name: str) -> Any:
        if name in node.attr:
            return node.attr[name]
        return next(
            attribute_def.default_value for attribute_def in op_def.attr if attribute_def.name == name
        )

    outputs, dtypes = [], []
    for output in op_def.output_arg:
        if output.type_list_attr:
            types = list(get_attribute(output.type_list_attr).list.type)
        else:
            count = get_attribute(output.number_attr).i if output.number_attr else 1
            types = [output.type or get_attribute(output.type_attr).type] * count
        outputs += [f"{node.name}:{output.name}:{index}" for index in range(len(types))]
        dtypes += types
    inputs = [text for text in node.input if text[0] != "^"]
    controls = [text[1:] for text in node.input if text[0] == "^"]
    if source is not None and len(source.outputs) < len(outputs):
        source = None
    return OpNode(node, node.name, node.op, inputs, controls, outputs, dtypes, op_def.is_stateful, source)


def _sort_topologically(ops_by_name: dict[str, OpNode], roots: list[str]) -> list[OpNode]:
    """Return the ops of `ops_by_name` that `roots` depend on, in tracing order, but with inputs first.

    A gradient can add an input after its consumer was traced.
    """
    reachable, unvisited = set(), list(roots)
    sources = {
        name: [*map(get_op_name, op_node.inputs), *op_node.controls] for name, op_node in ops_by_name.items()
    }
    while unvisited:
        name = unvisited.pop()
        if name in ops_by_name and name not in reachable:
            reachable.add(name)
            unvisited += sources[name]
    ordered: dict[str, OpNode] = {}
    unvisited = [name for name in reversed(ops_by_name) if name in reachable]
    while unvisited:
        missing = [name for name in sources[unvisited[-1]] if name in ops_by_name and name not in ordered]
        if missing:
            unvisited += missing
        else:
            name = unvisited.pop()
            ordered[name] = ops_by_name[name]
    return list(ordered.values())
