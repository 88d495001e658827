"""Decides which dispatched ops are recorded, and tracks a run through its forward and backward passes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tfdbg_broker.probe.core import MAX_UNMARKED_RUN_OPS, Probe, capture_stack, scopes
from tfdbg_broker.probe.torch.capture.failures import describe_input
from tfdbg_broker.probe.torch.dispatch.op_call import OpCall
from tfdbg_broker.probe.torch.dispatch.op_schema import OpSchema, TensorArgument, flatten_tensors
from tfdbg_broker.probe.torch.graph.autograd_context import (
    BACKWARD_SCOPE,
    AutogradContexts,
    OpContext,
    intern_context,
)
from tfdbg_broker.probe.torch.graph.builder import TorchGraphBuilder
from tfdbg_broker.probe.torch.tensors.storage_state import TensorVersion
from tfdbg_broker.proto.events import Node

_ACCUMULATE_GRAD: type = torch._C._functions.AccumulateGrad
_get_running_node = torch._C._current_autograd_node
_COMPILE_NOTICE = (
    "Code under torch.compile runs eagerly while the probe is attached, so that its ops can be observed."
)
# The probe's frames that a stack capture skips: `capture_stack`, `get_current`, the tracer's method and
# `__torch_dispatch__`. A value that is too high drops a frame of the program.
_TRACER_DEPTH = 4
_BEGIN_CALLS_DEPTH = _TRACER_DEPTH + 1

# A pure op needs only its context and inputs. Any other op has one call, or one per list index.
PendingOp = tuple[OpContext, list[TensorVersion]] | list[OpCall]


class OpTracer:
    """Converts the ops that the dispatch mode intercepts into nodes and observations."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._recorder = probe.recorder
        self.builder = TorchGraphBuilder(probe.recorder)
        self.contexts = AutogradContexts()
        self._versions = self.builder.versions
        self._is_run_open = False  # a run has begun, and is recorded
        self._accumulating: tuple[Any, OpContext] | None = None  # the running AccumulateGrad node
        self._default_results: list[str] = []  # the results of a run without a loss or report
        self._has_backward_pass = False

    @property
    def is_recording(self) -> bool:
        """Whether a run is in progress and is recorded."""
        return self._is_run_open or (self._recorder.in_run and self._may_record())

    def begin_op(self, schema: OpSchema, args: Sequence[Any], kwargs: Mapping[str, Any]) -> PendingOp | None:
        """Resolve the inputs of the op of `schema` in `args` and `kwargs`, before its kernel runs.

        Return the state for `end_op`, or None if `end_op` need not be called.
        """
        node = _get_running_node()
        if self._accumulating and node is not self._accumulating[0]:
            self.finish_gradient()
        # Outside modules and backward passes, an op may be part of an optimizer's work.
        if (
            schema.pure
            and self._is_run_open
            and (self.contexts.module_stack if node is None else type(node) is not _ACCUMULATE_GRAD)
        ):
            context = self.contexts.get_current(node, _TRACER_DEPTH)
            if context.is_ordinary and self._recorder.op_count < MAX_UNMARKED_RUN_OPS:
                inputs = []
                for index, label in schema.operands:
                    tensor = args[index] if index < len(args) else kwargs.get(label)
                    if isinstance(tensor, torch.Tensor):
                        version = self._versions.find_version(tensor)
                        storage = version.storage
                        if storage.uninitialized or storage.in_flight:
                            break
                        if node is None or not version.name or version.version != storage.version:
                            version = self.builder.read_tensor(tensor, version, context, label)
                        inputs.append(version)
                else:
                    return context, inputs
        if schema.aliases_input or schema.imports_storage:
            if type(node) is _ACCUMULATE_GRAD and self.is_recording:
                self._begin_accumulation(node)
            return []
        if not (schema.returns_tensors or schema.writes):
            if schema.name == "_local_scalar_dense":
                self.add_default_results(args[0])
            return None
        return self._begin_calls(schema, args, kwargs, node)

    def end_op(
        self,
        schema: OpSchema,
        pending: PendingOp,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        result: Any,
    ) -> None:
        """Record the op of `schema`, which returned `result` for `args` and `kwargs`.

        `pending` is from `begin_op`. It may pause.
        """
        if isinstance(pending, tuple):
            if result is not None:
                context, inputs = pending
                name = self.builder.add_pure_op(
                    schema.name, context, inputs, self._versions.locate_tensor(result)
                )
                self.contexts.register_op(name, schema.name, context)
        elif schema.aliases_input:
            self._register_alias(args[0], result)
        elif pending:
            self._end_calls(schema, pending, args, kwargs, result)
        else:
            for tensor in flatten_tensors(result):
                self._versions.register_alias(tensor, None)
            if schema.imports_storage:
                version = self._versions.locate_tensor(result)
                version.storage.is_literal = not (version.layout.shape and version.layout.nbytes)

    def add_failed_op(
        self, schema: OpSchema, args: Sequence[Any], kwargs: Mapping[str, Any], error: Exception
    ) -> None:
        """Add a node without outputs for the op of `schema`, which raised `error` on `args` and `kwargs`."""
        context = self.contexts.get_current(_get_running_node(), _TRACER_DEPTH)
        observed = self._may_record() and self._ensure_run(context)
        inputs = []
        for tensor, use, label in schema.get_arguments(args, kwargs):
            version = self._versions.find_version(tensor)
            if observed and use not in ("overwrites", "metadata"):
                version = self.builder.read_tensor(tensor, version, context, label)
            inputs.append(describe_input(tensor, version))
        name = None
        if observed:
            name = self._recorder.assign_name(context.call_stack, context.scope, schema.name)
            node = Node(name, schema.name, scope=context.scope, forward=context.forward)
            node.inputs = tuple([op_input.tensor for op_input in inputs if op_input.tensor])
            node.note = f"It raised {type(error).__name__}."
            self.builder.add_node(node, context.call_stack, (), ())
        self.contexts.register_unobserved_op()
        self._recorder.add_failed_op(error, name, schema.name, inputs, context.call_stack)

    def add_arguments(self, module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Add named input nodes for the tensors in `args` and `kwargs` of a call of the model `module`."""
        if self._may_record() and (arguments := self.builder.modules.name_arguments(module, args, kwargs)):
            context = intern_context(capture_stack(), scopes.get_current())
            if self._ensure_run(context):
                self.builder.add_arguments(arguments, context)

    def add_result(self, tensor: torch.Tensor) -> None:
        """Mark `tensor`, a loss or a reported value, as a result of the run."""
        if self.is_recording and (version := self._versions.find_version(tensor).get_last_named()):
            self._recorder.add_result(version.name)

    def add_default_results(self, output: Any) -> None:
        """Use the tensors in `output` as results if the run has no loss or report.

        `output` is a model's return value, or a tensor that the program reads outside any module.
        """
        if self.is_recording and not self.contexts.module_stack:
            versions = [
                self._versions.find_version(tensor).get_last_named() for tensor in flatten_tensors(output)
            ]
            self._default_results += [version.name for version in versions if version]

    def begin_backward(self, losses: Sequence[Any]) -> None:
        """Mark the run as a training step, with `losses` as its results."""
        self._has_backward_pass = self.is_recording
        for loss in flatten_tensors(losses):
            self.add_result(loss)

    def add_gradients(self, leaves: Sequence[Any], gradients: Sequence[Any]) -> None:
        """Add the `gradients` of `leaves` that `torch.autograd.grad` returns instead of accumulating."""
        for leaf, gradient in zip(leaves, gradients, strict=True):
            if self.is_recording and isinstance(leaf, torch.Tensor) and gradient is not None:
                self.builder.add_gradient(leaf, gradient, intern_context(capture_stack(), BACKWARD_SCOPE))

    def finish_gradient(self) -> None:
        """Add the gradient that the last AccumulateGrad node stored, if it has not been added."""
        accumulating, self._accumulating = self._accumulating, None
        if accumulating and self.is_recording:
            leaf = accumulating[0].variable
            if leaf.grad is not None:
                self.builder.add_gradient(leaf, leaf.grad, accumulating[1])

    def end_run(self) -> None:
        """Add the run's weight updates and default results, and reset the per-run state."""
        recorder = self._recorder
        try:
            if recorder.in_run and recorder.active:
                self.builder.add_updates()
                recorder.set_run_defaults(
                    tuple(dict.fromkeys(self._default_results)), "train" if self._has_backward_pass else ""
                )
        finally:
            self._accumulating, self._default_results, self._has_backward_pass, self._is_run_open = (
                None,
                [],
                False,
                False,
            )
            self.builder.end_run()
            self.contexts.end_run()

    def _may_record(self) -> bool:
        return not self._probe.between_runs and (self._recorder.active or not self._recorder.in_run)

    def _ensure_run(self, context: OpContext) -> bool:
        """Return whether an op at `context` is recorded, and begin a run for it if necessary."""
        recorder, caller_flags = self._recorder, context.caller_flags
        if self._is_run_open and context.is_ordinary and recorder.op_count < MAX_UNMARKED_RUN_OPS:
            return True
        if caller_flags.is_excluded or (caller_flags.in_scaler_update and not recorder.in_run):
            return False
        self._probe.enforce_run_limit()
        if not recorder.in_run:
            if recorder.plan.get_stop_reason_before_run(recorder.run + 1) == "start":
                self.builder.preview_parameters()
            recorder.begin_run()
        if caller_flags.is_compiled:
            recorder.add_notice("torch-compile", _COMPILE_NOTICE, echo=True)
        self._is_run_open = recorder.active
        return self._is_run_open

    def _begin_accumulation(self, node: Any) -> OpContext:
        if self._accumulating is None:
            fallback = self.contexts.backward_origin or intern_context(capture_stack(), BACKWARD_SCOPE)
            self._accumulating = (node, self.builder.get_gradient_context(node.variable, fallback))
        return self._accumulating[1]

    def _is_external(self, tensor: torch.Tensor) -> bool:
        """Return whether `tensor` is data from outside the run, rather than a weight or an op's output."""
        version = self._versions.find_version(tensor)
        return not (
            version.storage.writes
            or version.storage.weights
            or tensor.requires_grad
            or version.get_last_named()
        )

    def _begin_calls(
        self, schema: OpSchema, args: Sequence[Any], kwargs: Mapping[str, Any], node: Any
    ) -> PendingOp | None:
        context = None
        if self._is_run_open or self._may_record():
            context = (
                self._begin_accumulation(node)
                if type(node) is _ACCUMULATE_GRAD
                else self.contexts.get_current(node, _BEGIN_CALLS_DEPTH)
            )
        if context and schema.selects and self._is_external(args[0]):
            return []  # a slice of a data set becomes a feed when it is read
        if context is None or not self._ensure_run(context):
            self.contexts.register_unobserved_op()
            if not (schema.writes or schema.allocates):
                return [] if schema.views else None
            context = None
        if schema.listwise:
            return [
                self._create_call(schema, item, context, node)
                for item in schema.iter_list_items(args, kwargs)
            ]
        return [self._create_call(schema, schema.get_arguments(args, kwargs), context, node)]

    def _create_call(
        self, schema: OpSchema, arguments: list[TensorArgument], context: OpContext | None, node: Any
    ) -> OpCall:
        call = OpCall(
            self.builder,
            schema,
            arguments,
            [self._versions.find_version(argument[0]) for argument in arguments],
            context,
        )
        if context:
            call.read_inputs(context)
            if node is None and not self.contexts.module_stack:
                call.find_owner(context)
        return call

    def _end_calls(
        self,
        schema: OpSchema,
        calls: list[OpCall],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        result: Any,
    ) -> None:
        in_flight = schema.collective or (schema.copies and _is_unawaited_download(args, kwargs, result))
        for index, call in enumerate(calls):
            results = flatten_tensors(result[index] if schema.listwise and result else result)
            outputs = call.apply_writes(results, in_flight)
            if outputs and (context := call.context):
                name = self._recorder.assign_name(context.call_stack, context.scope, schema.name)
                written = call.arguments[0][0] if schema.writes else None
                self.contexts.register_op(name, schema.name, context, written)
                call.emit_node(name, context, outputs)
        if schema.name == "_amp_foreach_non_finite_check_and_unscale_" and (context := calls[-1].context):
            self.builder.add_overflow_flag(args[1], context)
        # A loss scaler has skipped the optimizer's step, which would have ended the run.
        if schema.name == "_amp_update_scale_" and self._has_backward_pass:
            self._probe.end_optimizer_step()

    def _register_alias(self, tensor: torch.Tensor, result: torch.Tensor) -> None:
        """Give `result`, which `detach` or `alias` returned, the name of `tensor`."""
        version = self._versions.find_version(tensor).get_last_named()
        # Without a storage, nothing else identifies the two objects as one tensor.
        if version and version.layout.strides is None and result is not tensor:
            alias = self._versions.locate_tensor(result)
            alias.name, alias.owner = version.name, version.owner
            self._versions.register_version(alias, renames=True)
        else:
            self._versions.register_alias(result, version if version and version.address else None)


def _is_unawaited_download(args: Sequence[Any], kwargs: Mapping[str, Any], result: torch.Tensor) -> bool:
    non_blocking = kwargs.get("non_blocking") or (len(args) > 2 and args[2])
    return bool(non_blocking) and result.is_cpu and not all(tensor.is_cpu for tensor in flatten_tensors(args))
