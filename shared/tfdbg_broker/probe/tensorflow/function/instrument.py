"""Builds a copy of a traced function that passes selected tensors to Python. The original is unchanged."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tensorflow.core.framework import function_pb2
from tensorflow.python.eager import context, execute
from tensorflow.python.eager.polymorphic_function.atomic_function import (
    AtomicFunction,
    InterpolateRuntimeError,
)
from tensorflow.python.framework import errors, ops
from tensorflow.python.ops import script_ops

from tfdbg_broker.common import limits
from tfdbg_broker.probe.tensorflow import variables
from tfdbg_broker.probe.tensorflow.function.checkpoints import HOST_DEVICE, Checkpoint, StagingArea
from tfdbg_broker.probe.tensorflow.function.fallible_ops import can_raise
from tfdbg_broker.probe.tensorflow.function.flatten import TapPoint
from tfdbg_broker.probe.tensorflow.function.function_def import (
    LOOP_OPS,
    XLA_ATTRIBUTE,
    FunctionBody,
    OpNode,
    get_callee_attributes,
    merge_devices,
)

# A tap is inserted after this many bytes, so that a step does not hold all its tensors at once.
_MAX_TAP_BYTES = 4 * limits.MIB
_MAX_TAP_TENSORS = 1000
_NAME_PREFIX = "tfdbg_broker"
_STATEFUL_OPS = {"PartitionedCall": "StatefulPartitionedCall"} | {
    f"Stateless{op}": op for op in ("If", "Case", "While")
}
_serial_numbers = itertools.count()

# Receives a tap's index and tensors. Tap 0 has no tensors, and runs before any side effect.
Receiver = Callable[[int, Sequence[Any]], None]


class _PythonCallback(script_ops.EagerFunc):  # type: ignore[misc]
    """The target of an EagerPyFunc op. Unlike `tf.py_function`, it copies no tensor and creates no tape."""

    def __init__(self, function: Callable[[Sequence[Any]], Any]) -> None:
        self._function = function
        self.token: str = script_ops._py_funcs.insert(self)

    def __call__(self, device: str, token: str, tensors: Sequence[Any]) -> Any:
        return list(self._function(tensors) or ())

    def configure_node(self, node: Any, inputs: Iterable[int], outputs: Iterable[int]) -> None:
        node.op, node.device = "EagerPyFunc", HOST_DEVICE
        node.attr["token"].s = self.token.encode()
        node.attr["is_async"].b = False
        _set_types(node, inputs, outputs)


class RandomKernels:
    """Kernels for a function's random ops, which produce the same numbers as the original function."""

    def __init__(self) -> None:
        self.caller_device = ""  # the device scope of the current call, which a callback's thread lacks
        self._callbacks: dict[OpNode, _PythonCallback] = {}
        self._compiled: dict[OpNode, Any] = {}

    def share_kernel(self, op_node: OpNode, node: Any) -> None:
        """Make `node` call the one kernel of the seeded `op_node` that all copies of the function share.

        The position in the random sequence is kernel state.
        """
        if op_node not in self._callbacks:
            function = _register_function(_build_single_op_function(op_node), None)

            def run_kernel(inputs: Sequence[Any]) -> Any:
                # As an op it runs on this thread. A function call would need a free thread, and could hang.
                attributes = ("Tin", op_node.input_dtypes, "Tout", op_node.dtypes, "f", function.name)
                device = merge_devices(self.caller_device, op_node.device)
                with ops.device(device or None):
                    outputs = execute.quick_execute(
                        "StatefulPartitionedCall", len(op_node.dtypes), inputs, attributes, context.context()
                    )
                # Each device has its own generator, and the callback's op must return host tensors.
                return [_copy_to_host(tensor) for tensor in outputs]

            self._callbacks[op_node] = _PythonCallback(run_kernel)
        _clear_attributes(node)
        self._callbacks[op_node].configure_node(node, op_node.input_dtypes, op_node.dtypes)

    def keep_compiled(self, op_node: OpNode, node: Any) -> None:
        """Make `node` run `op_node` under XLA, which generates different numbers from the same seed."""
        if op_node not in self._compiled:
            definition = _build_single_op_function(op_node)
            definition.attr[XLA_ATTRIBUTE].b = True
            self._compiled[op_node] = _register_function(definition, None)
        _clear_attributes(node)
        node.op = "PartitionedCall"
        node.attr["f"].func.name = self._compiled[op_node].name
        node.attr[XLA_ATTRIBUTE].b = True
        _set_types(node, op_node.input_dtypes, op_node.dtypes)


class InstrumentedFunction:
    """A copy of a function with taps.

    `taps` lists, for each tap, the indices in `points` that it delivers.
    """

    def __init__(
        self,
        original: Any,
        body: FunctionBody,
        random_kernels: RandomKernels,
        points: Sequence[TapPoint] = (),
        lockstep: bool = False,
        receiver: Receiver | None = None,
    ) -> None:
        """Copy `original`, parsed as `body`, so that it passes the tensors at `points` to `receiver`.

        Seeded ops use `random_kernels`. If `lockstep`, each op waits until all earlier tensors are received.
        """
        self.taps: list[list[int]] = []
        self.staging_areas: dict[int, StagingArea] = {}  # by the index of the tap that follows
        self.lockstep = lockstep
        self.random_kernels = random_kernels
        self.points = points
        # Collective ops wait for each other, so making one of them wait for a tap could stall them all.
        self.is_ordered = not any(
            op_node.op.startswith(("Collective", "Nccl")) for op_node in body.iter_all_ops()
        )
        self.points_by_op: defaultdict[tuple[FunctionBody, OpNode | None], list[int]] = defaultdict(list)
        for index, point in enumerate(points):
            self.points_by_op[point.body, point.op_node].append(index)
        self.tapped = {(point.body, point.tensor) for point in points}
        self._receiver = receiver
        self._references: list[Any] = []  # TensorFlow unregisters unreferenced functions and callbacks
        self._original_names: dict[str, str] = {}

        definition = _BodyRewriter(self, body, add_start_tap=receiver is not None).build_definition()
        self._function = self._register_copy(definition or body.definition, original.function_type)

    def run(self, original: Any, arguments: Sequence[Any], call_flat: Callable[..., Any]) -> Any:
        """Run the copy on `arguments` through `call_flat`. Errors are rewritten to refer to `original`."""
        self.random_kernels.caller_device = context.context().device_name
        try:
            return call_flat(self._function, *arguments)
        except errors.OpError as error:
            # Restore the original function names and source lines in the error message.
            for name, original_name in reversed(self._original_names.items()):
                error._message = error._message.replace(name, original_name)
            with InterpolateRuntimeError(original):
                raise

    def instrument_callee(self, body: FunctionBody, delays_results: bool) -> str | None:
        """Register an instrumented copy of `body` and return its name, or None if it needs no change.

        If `delays_results`, its results wait for its last tap.
        """
        definition = _BodyRewriter(self, body).build_definition(delays_results)
        return None if definition is None else str(self._register_copy(definition, None).name.decode())

    def add_tap(self, node: Any, indices: list[int], staging_area: StagingArea | None) -> None:
        """Make the NodeDef `node` a tap that delivers the points at `indices` and clears `staging_area`."""
        tap_index, receiver = len(self.taps), self._receiver
        assert receiver
        self.taps.append(indices)
        if staging_area:
            self.staging_areas[tap_index] = staging_area
        self._references.append(_PythonCallback(lambda tensors: receiver(tap_index, tensors)))
        self._references[-1].configure_node(node, [self.points[index].dtype for index in indices], ())

    def _register_copy(self, definition: Any, function_type: Any) -> Any:
        original_name = definition.signature.name
        function = _register_function(definition, function_type)
        self._original_names[function.name.decode()] = original_name
        self._references.append(function)
        return function


class _BodyRewriter:
    """Adds taps to one body. They form a chain, so that tensors arrive in the order of `body.ops`."""

    def __init__(
        self, instrumented: InstrumentedFunction, body: FunctionBody, add_start_tap: bool = False
    ) -> None:
        self._instrumented, self._body = instrumented, body
        self._definition = function_pb2.FunctionDef()
        self._definition.CopyFrom(body.definition)
        self._nodes = {node.name: node for node in self._definition.node_def}
        self._pending: list[tuple[int, str]] = []  # the next tap's point indices and tensors
        self._pending_bytes = 0
        self._staging_area: StagingArea | None = None  # of the checkpoints since the last tap
        self._staged_count = 0  # how many of the pending tensors those have stored
        self._checked_op: str | None = None  # the op after the last checkpoint, which the chain waits for
        self._chain_end: str | None = None  # the end of the chain
        self._barrier: str | None = None  # what the next op waits for
        self._reads: dict[str, str] = {}  # by update: the read that its dependents must wait for
        self._renamed: dict[str, str] = {}
        self._changed = False

        if add_start_tap:
            self._insert_tap()
        self._start_tap = self._chain_end
        self._queue_points(None, None)
        for op_node in body.ops:
            self._rewrite_op(op_node, self._nodes[op_node.name])
        self._flush_pending()

    def build_definition(self, delays_results: bool = False) -> Any:
        definition, signature = self._definition, self._definition.signature
        if not self._changed:
            return None
        signature.is_stateful = True
        definition.attr.pop(XLA_ATTRIBUTE, None)
        if self._chain_end:
            signature.control_output.append(_NAME_PREFIX)
            definition.control_ret[_NAME_PREFIX] = self._chain_end
        for result in signature.output_arg if delays_results and self._chain_end else ():
            node = self._add_node("Identity", [definition.ret[result.name], f"^{self._chain_end}"])
            node.attr["T"].type = result.type
            definition.ret[result.name] = f"{node.name}:output:0"
        if self._renamed:
            for node in definition.node_def:
                node.input[:] = [self._renamed.get(tensor, tensor) for tensor in node.input]
            definition.ret.update(
                {key: self._renamed.get(text, text) for key, text in definition.ret.items()}
            )
        return definition

    def _rewrite_op(self, op_node: OpNode, node: Any) -> None:
        dependencies = [self._reads[name] for name in op_node.controls if name in self._reads]
        dependencies += [self._start_tap] if self._start_tap and op_node.stateful else []
        self._queue_points(op_node, "before", dependencies)
        if op_node.is_seeded or op_node.is_compiled_random_op:
            kernels = self._instrumented.random_kernels
            replace_kernel = kernels.share_kernel if op_node.is_seeded else kernels.keep_compiled
            replace_kernel(op_node, node)
            self._renamed.update(
                (tensor, f"{op_node.name}:output:{slot}") for slot, tensor in enumerate(op_node.outputs)
            )
            self._changed = True
        if op_node.callees and self._redirect_callees(op_node, node):
            self._flush_pending()
            dependencies += [self._chain_end] if self._chain_end and self._instrumented.is_ordered else []
            self._chain_end = op_node.name
            self._barrier = op_node.name if self._instrumented.lockstep else self._barrier
        elif self._instrumented.is_ordered and (checkpoint := self._add_checkpoint(op_node)):
            dependencies.append(checkpoint)
        elif self._barrier and self._instrumented.is_ordered and op_node.op != "Const":
            dependencies.append(self._barrier)
        node.input.extend(f"^{name}" for name in dict.fromkeys(dependencies) if name not in op_node.controls)
        self._queue_points(op_node, None)

    def _add_checkpoint(self, op_node: OpNode) -> str | None:
        """If `op_node` can raise, stage its inputs and the pending tensors, and return the Stage's name."""
        instrumented, body, unstaged = self._instrumented, self._body, self._pending[self._staged_count :]
        is_observed = (body, op_node) in instrumented.points_by_op or any(
            (body, name) in instrumented.tapped for name in op_node.inputs
        )
        if not ((unstaged or is_observed) and can_raise(op_node)):
            return None
        input_dtypes = op_node.input_dtypes if op_node.source is not None else []
        indices = [index for index, dtype in enumerate(input_dtypes) if dtype in variables.WATCHABLE_DTYPES]
        tensors = [tensor for _, tensor in unstaged] + [op_node.inputs[index] for index in indices]
        if not tensors:
            return None
        dtypes = [instrumented.points[point_index].dtype for point_index, _ in unstaged]
        dtypes += [input_dtypes[index] for index in indices]
        node = self._extend_chain(tensors)
        self._staging_area = self._staging_area or StagingArea()
        self._staging_area.add_checkpoint(
            node, Checkpoint(op_node, len(unstaged), tuple(indices), tuple(dtypes))
        )
        self._staged_count, self._checked_op = len(self._pending), op_node.name
        return self._chain_end

    def _redirect_callees(self, op_node: OpNode, node: Any) -> bool:
        is_loop = op_node.op in LOOP_OPS
        # A loop body starts once the condition has a result, so that result waits for its taps.
        names = [
            self._instrumented.instrument_callee(body, is_loop and body is op_node.callees[0])
            for body in op_node.callees
        ]
        if not any(names):
            return False
        for attribute, name in zip(get_callee_attributes(node), names, strict=True):
            attribute.name = name or attribute.name
        node.op = _STATEFUL_OPS.get(node.op, node.op)
        node.attr.pop(XLA_ATTRIBUTE, None)
        if is_loop:
            node.attr["parallel_iterations"].i = 1
        self._changed = True
        return True

    def _queue_points(
        self, op_node: OpNode | None, timing: str | None, dependencies: list[str] | None = None
    ) -> None:
        """Queue the points before `op_node` if `timing` is "before", and otherwise those after it.

        If `dependencies` is given, variable reads run after those nodes instead of after `op_node`, and are
        appended to the list.
        """
        for index in self._instrumented.points_by_op.get((self._body, op_node), ()):
            point = self._instrumented.points[index]
            if (point.read == "before") != (timing == "before"):
                continue
            tensor = point.tensor
            if op_node and point.read:
                predecessors = [op_node.name] if dependencies is None else [*op_node.controls, *dependencies]
                read = self._add_node(variables.READ_OP, [tensor, *(f"^{name}" for name in predecessors)])
                read.attr["dtype"].type = point.dtype
                tensor = f"{read.name}:value:0"
                if dependencies is None:
                    self._reads[op_node.name] = read.name
                else:
                    dependencies.append(read.name)
            self._pending.append((index, tensor))
            self._pending_bytes += point.nbytes
        if (
            self._instrumented.lockstep
            or self._pending_bytes > _MAX_TAP_BYTES
            or len(self._pending) > _MAX_TAP_TENSORS
        ):
            self._flush_pending()

    def _flush_pending(self) -> None:
        if self._pending or self._staging_area:
            previous = self._chain_end
            self._insert_tap()
            # Without lockstep, ops may run one tap ahead, so that they overlap with Python.
            self._barrier = self._chain_end if self._instrumented.lockstep else previous

    def _insert_tap(self) -> None:
        node = self._extend_chain([tensor for _, tensor in self._pending])
        self._instrumented.add_tap(node, [index for index, _ in self._pending], self._staging_area)
        self._pending, self._pending_bytes, self._staging_area, self._staged_count = [], 0, None, 0

    def _extend_chain(self, tensors: list[str]) -> Any:
        """Add a node that takes `tensors` to the end of the chain, and return it."""
        node = self._add_node(
            "", tensors + [f"^{name}" for name in (self._chain_end, self._checked_op) if name]
        )
        self._chain_end, self._checked_op = node.name, None
        return node

    def _add_node(self, op: str, inputs: list[str]) -> Any:
        self._changed = True
        nodes = self._definition.node_def
        return nodes.add(name=f"{_NAME_PREFIX}/{len(nodes)}", op=op, input=inputs)


def _register_function(definition: Any, function_type: Any) -> Any:
    definition.signature.name = f"{definition.signature.name}_{_NAME_PREFIX}{next(_serial_numbers)}_"
    context.context().add_function_def(definition)
    return AtomicFunction(definition.signature.name, context.context(), function_type)


def _build_single_op_function(op_node: OpNode) -> Any:
    """Return a FunctionDef that runs only `op_node`."""
    definition = function_pb2.FunctionDef()
    signature = definition.signature
    signature.name, signature.is_stateful = op_node.op, op_node.stateful
    node = definition.node_def.add()
    node.CopyFrom(op_node.definition)
    node.input[:] = [
        signature.input_arg.add(name=f"in_{offset}", type=dtype).name
        for offset, dtype in enumerate(op_node.input_dtypes)
    ]
    for slot, (tensor, dtype) in enumerate(zip(op_node.outputs, op_node.dtypes, strict=True)):
        definition.ret[signature.output_arg.add(name=f"out_{slot}", type=dtype).name] = tensor
    return definition


def _copy_to_host(tensor: Any) -> Any:
    return tensor if tensor.backing_device.endswith(HOST_DEVICE) else tensor._copy_to_device(HOST_DEVICE)


def _clear_attributes(node: Any) -> None:
    node.ClearField("attr")
    node.ClearField("experimental_type")


def _set_types(node: Any, inputs: Iterable[int], outputs: Iterable[int]) -> None:
    for key, dtypes in (("Tin", inputs), ("Tout", outputs)):
        node.attr[key].list.SetInParent()
        node.attr[key].list.type.extend(dtypes)
