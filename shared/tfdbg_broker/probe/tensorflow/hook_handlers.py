"""The handlers of the hooks, which observe eager ops and collect metadata on traced ops."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

from tensorflow.python.eager import context
from tensorflow.python.framework import errors, indexed_slices, ops
from tensorflow.python.util import compat, nest

from tfdbg_broker.probe.core import Probe, capture_stack, scopes
from tfdbg_broker.probe.tensorflow import failures
from tfdbg_broker.probe.tensorflow.call_tracer import CallTracer
from tfdbg_broker.probe.tensorflow.eager_tracer import EagerTracer
from tfdbg_broker.probe.tensorflow.function import cache, trace_metadata

Original = Callable[..., Any]


def get_current_handlers(ctx: Any) -> "HookHandlers | None":
    """Return the innermost handlers of the calling thread in the eager context `ctx`, if any.

    They are stored as an op callback, because TensorFlow copies those to its replica threads.
    """
    for callback in reversed(ctx.op_callbacks):
        if type(callback) is HookHandlers:
            return callback
    return None


class HookHandlers:
    """Handles the hooks for one probe. Each `original` parameter is the function that a hook replaced."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._recorder = recorder = probe.recorder
        self.eager = EagerTracer(recorder)
        self._calls = CallTracer(self.eager)
        self._in_function = False
        self._backward = False  # while tracing; `eager` has its own
        self._forward: str | None = None
        recorder.set_periodic_flush(self._calls.deliver_staged)

    @property
    def _is_observing(self) -> bool:
        return not (self._in_function or self._probe.between_runs or self._recorder.closed)

    def reset_run_state(self) -> None:
        """Clear the per-run state of both tracers."""
        self.eager.reset_run_state()
        self._calls.reset_run_state()

    def __call__(
        self,
        op_type: str | bytes,
        inputs: Sequence[Any],
        attributes: object,
        outputs: Sequence[Any],
        op_name: str | None = None,
        graph: Any = None,
    ) -> Any:
        """Observe the eager op `op_name` of type `op_type`, with its `inputs`, `attributes` and `outputs`.

        This is TensorFlow's op callback. For an op that is traced into `graph`, it only returns `outputs`.
        """
        if graph is not None:
            # TensorFlow passes a tuple and uses the return value as the op's outputs, which are a list.
            return None if outputs is None else list(outputs)
        if self._is_observing and get_current_handlers(context.context()) is self:
            with self._recorder.contain_errors():
                self._probe.enforce_run_limit()
                self.eager.add_op(compat.as_str(op_type), inputs, attributes, outputs or (), op_name)
        return None

    def call_function(self, original: Original, function: Any, *arguments: Any) -> Any:
        """Call the traced `function` on `arguments`, and observe it if execution is eager.

        `original` is the hooked function, which makes the call while a graph is being traced.
        """
        if not context.executing_eagerly():
            return original(function, *arguments)
        is_observing, outer, self._in_function = False, self._in_function, True
        try:
            if not (outer or self._recorder.closed):
                with self._recorder.contain_errors():
                    cache.get_function_state(function)
                    self._probe.enforce_run_limit()
                    is_observing = not self._probe.between_runs
            if not is_observing:
                return cache.call_unobserved(function, arguments)
            outputs, is_optimizer_step = self._calls.call(function, arguments)
        finally:
            self._in_function = outer
        if is_optimizer_step and not self.eager.optimizer:
            self._probe.end_optimizer_step()
        return outputs

    def convert_status(self, original: Original, status: Any) -> Any:
        """Convert the error `status` of a fast-path op to an exception with `original`, and record the op."""
        error = original(status)
        if self._is_observing and context.executing_eagerly():
            with self._recorder.contain_errors():
                caller = sys._getframe(2)  # above this method and the hook's wrapper
                if call := self.call_untraced(failures.find_fast_path_call, caller, status.message):
                    self.call_untraced(self.eager.add_failed_op, error, call)
        return error

    def execute_op(
        self,
        original: Original,
        op_name: str | bytes,
        num_outputs: int,
        inputs: Sequence[Any],
        attrs: object,
        ctx: Any,
        name: str | None = None,
    ) -> Any:
        """Run the op `op_name` on `inputs` through `original`, and record it as `name` if it raises.

        This is TensorFlow's slow path. `num_outputs`, `attrs` and `ctx` are passed on unchanged.
        """
        try:
            return original(op_name, num_outputs, inputs, attrs, ctx, name)
        except errors.OpError as error:
            if self._is_observing:
                with self._recorder.contain_errors():
                    call = failures.EagerCall(compat.as_str(op_name), list(inputs), name, capture_stack())
                    self.call_untraced(self.eager.add_failed_op, error, call)
            raise

    def trace_function(self, original: Original, *arguments: Any, **options: Any) -> Any:
        """Trace a function through `original`, isolated from the caller's scope and gradient state."""
        outer = self._backward, self._forward, self.eager.optimizer
        self._backward, self._forward, self.eager.optimizer = False, None, ""
        try:
            with scopes.enter_absolute(""):
                return self.call_untraced(original, *arguments, **options)
        finally:
            self._backward, self._forward, self.eager.optimizer = outer

    def call_untraced(self, original: Original, *arguments: Any, **options: Any) -> Any:
        """Call `original` with op observation disabled, for example during variable initialization."""
        was_in_function, self._in_function = self._in_function, True
        try:
            return original(*arguments, **options)
        finally:
            self._in_function = was_in_function

    def create_op(self, original: Original, graph: Any, *arguments: Any, **options: Any) -> Any:
        """Create an op in `graph` by calling `original`, and store its provenance."""
        op = original(graph, *arguments, **options)
        # Gradients add ops to finished graphs. A graph that was traced without hooks gets no metadata.
        if metadata := trace_metadata.get_metadata(graph) or (
            trace_metadata.create_metadata(graph) if graph.version <= 1 else None
        ):
            metadata.ops[op.name] = trace_metadata.OpProvenance(
                self.eager.get_scope(), self._backward, self._forward
            )
        return op

    def record_tape_op(
        self, original: Original, op_type: str, inputs: Any, attributes: Any, outputs: Any
    ) -> None:
        """Record an op of type `op_type` from `inputs` to `outputs` on the active tapes, with `original`.

        Also store which traced op `attributes` belongs to.
        """
        if (
            outputs
            and ops.is_symbolic_tensor(outputs[0])
            and (metadata := trace_metadata.get_metadata(outputs[0].graph))
        ):
            metadata.taped[id(attributes)] = attributes, outputs[0].op.name
        original(op_type, inputs, attributes, outputs)

    def differentiate_op(self, original: Original, op_type: str, attributes: Any, *arguments: Any) -> Any:
        """Call the gradient function of `op_type` through `original`.

        The ops that it creates are linked to the forward op with `attributes`.
        """
        eager, outer = self.eager, (self.eager.forward, self._forward)
        if context.executing_eagerly():
            eager.forward = eager.find_forward_node(attributes)
        elif metadata := trace_metadata.get_metadata(ops.get_default_graph()):
            self._forward = metadata.taped.get(id(attributes), (None, None))[1]
        try:
            return original(op_type, attributes, *arguments)
        finally:
            eager.forward, self._forward = outer

    def start_tape(self, original: Original, tape: Any) -> Any:
        """Enter `tape` by calling `original`.

        If the run has updated a weight without an optimizer, end the run first.
        """
        # A manual weight update ends when the next forward pass begins.
        if self.eager.has_updated_weights and self._is_observing and context.executing_eagerly():
            self._probe.end_optimizer_step()
        return original(tape)

    def compute_gradient(
        self, original: Original, tape: Any, target: Any, sources: Any, *arguments: Any, **options: Any
    ) -> Any:
        """Return the gradients of `target` for `sources`, which `original` computes from `tape`.

        Add a node for each variable's gradient.
        """
        eager, outer = self.eager, (self.eager.backward, self._backward)
        with self._recorder.contain_errors():
            for loss in nest.flatten(target):
                self.add_result(loss)
        if context.executing_eagerly():
            eager.backward = True
        else:
            self._backward = True
        try:
            gradients = original(tape, target, sources, *arguments, **options)
        finally:
            eager.backward, self._backward = outer
        with self._recorder.contain_errors():
            for source, gradient in zip(nest.flatten(sources), nest.flatten(gradients), strict=False):
                if gradient is not None and (handle := _get_handle(source)) is not None:
                    self._add_gradient(handle, gradient)
        return gradients

    def apply_optimizer(self, original: Original, optimizer: Any, *arguments: Any, **options: Any) -> Any:
        """Apply gradients by calling `original` on `optimizer`, and mark the end of the step.

        Its ops are in a scope with the optimizer's name.
        """
        outer = self.eager.optimizer  # optimizers can be nested
        self.eager.optimizer = outer or str(getattr(optimizer, "name", "") or "optimizer")
        try:
            result = original(optimizer, *arguments, **options)
        finally:
            self.eager.optimizer = outer
        if not context.executing_eagerly():
            if metadata := trace_metadata.get_metadata(ops.get_default_graph()):
                metadata.applies_optimizer = True
        elif self._is_observing and not outer:
            self._probe.end_optimizer_step()
        return result

    def read_tensor(self, original: Original, tensor: Any) -> Any:
        """Return the NumPy value that `original` reads from the eager `tensor`.

        A non-finite scalar is marked as a result. `float`, `print` and `.numpy()` all pass through here.
        Without the mark, a validation loss that only Python consumes would appear to have no effect.
        """
        value = original(tensor)
        if self._is_observing and getattr(value, "size", 0) == 1:
            with self._recorder.contain_errors():
                if tensor.dtype.is_floating and not math.isfinite(value.item()):
                    self.eager.add_result(tensor)
        return value

    def add_result(self, tensor: Any) -> None:
        """Mark the eager or symbolic `tensor` as a result of the run."""
        if not ops.is_symbolic_tensor(tensor):
            self.eager.add_result(tensor)
        elif metadata := trace_metadata.get_metadata(tensor.graph):
            metadata.results.add(trace_metadata.get_output_key(tensor))

    def _add_gradient(self, handle: Any, gradient: Any) -> None:
        sparse = isinstance(gradient, indexed_slices.IndexedSlices)
        tensor = gradient.values if sparse else gradient
        if isinstance(tensor, ops.EagerTensor):
            if self._is_observing:
                self.eager.add_gradient(handle, tensor, sparse)
        elif ops.is_symbolic_tensor(tensor) and (metadata := trace_metadata.get_metadata(tensor.graph)):
            key = handle.op.name if ops.is_symbolic_tensor(handle) else handle._id
            metadata.gradients.setdefault(trace_metadata.get_output_key(tensor), []).append(
                trace_metadata.GradientTarget(key, sparse)
            )


def _get_handle(source: Any) -> Any:
    try:
        return source.handle
    except (AttributeError, ValueError):  # a tensor, or a mirrored variable outside its replicas
        return None
