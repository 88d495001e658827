"""Observes calls of traced functions by running an instrumented copy, with taps on the watched tensors."""

import contextlib
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from tensorflow.python.eager import context
from tensorflow.python.framework import errors, ops

from tfdbg_broker.policy.plan import CapturePlan
from tfdbg_broker.probe.core import (
    CallStack,
    OutputSlot,
    capture_stack,
    format_scalar_error,
    scopes,
    select_taps,
)
from tfdbg_broker.probe.tensorflow import failures
from tfdbg_broker.probe.tensorflow.eager_tracer import EagerTracer
from tfdbg_broker.probe.tensorflow.function import cache
from tfdbg_broker.probe.tensorflow.function.cache import FunctionState
from tfdbg_broker.probe.tensorflow.function.checkpoints import StagedTensors
from tfdbg_broker.probe.tensorflow.function.flatten import FlatGraph, FlatTensor, InlinedCall, TapPoint
from tfdbg_broker.probe.tensorflow.function.instrument import InstrumentedFunction
from tfdbg_broker.probe.tensorflow.variables import (
    RESOURCE_DTYPE,
    WATCHABLE_DTYPES,
    TrackedVariable,
    to_array,
)
from tfdbg_broker.proto.control import Keep
from tfdbg_broker.proto.events import Node

_MAX_VARIANTS = 8  # instrumented copies per function, cached in case an earlier plan returns
_XLA_OFF_NOTICE = "XLA is disabled for functions that are being watched, so that their ops can be observed."


class _TapTargets(NamedTuple):
    output_slots: list[OutputSlot]
    keeps: list[Keep]
    reports: dict[int, tuple[str, str]]  # by index among the tap's tensors


@dataclass(eq=False)
class _CallInstance:
    """One call of a function in a run. A second call in that run is another instance, with its own names."""

    flat_graph: FlatGraph
    call_stack: CallStack
    arguments: dict[int, str]  # node names by index, for all but resources
    names: frozenset[str]
    plan: CapturePlan | None = None
    instrumented: InstrumentedFunction | None = None  # for that plan
    taps: list[_TapTargets] = field(default_factory=list)


@dataclass
class _FunctionCache:
    calls: dict[tuple[object, ...], list[_CallInstance]] = field(default_factory=dict)
    variants: dict[tuple[object, ...], InstrumentedFunction] = field(default_factory=dict)


class CallTracer:
    """Runs and observes traced functions, and links their tensors to those of the `eager` tracer."""

    def __init__(self, eager: EagerTracer) -> None:
        self._eager = eager
        self._recorder = eager.recorder
        self._function_caches: WeakKeyDictionary[Any, _FunctionCache] = WeakKeyDictionary()
        self._inlined_calls: list[InlinedCall] = []  # of this run
        self._origins: dict[int, InlinedCall] = {}  # the functions that returned this run's tensors
        self._call_counts: dict[tuple[object, ...], int] = {}
        self._running_call: _CallInstance | None = None
        self._started = False
        self._interrupt: BaseException | None = None
        self._delivery_lock = threading.Lock()  # between taps and the flush timer
        self._delivered_counts: dict[int, int] = {}  # by tap: tensors that were read ahead of it
        self._staged: StagedTensors | None = None  # of the call that has just raised

    def reset_run_state(self) -> None:
        """Clear the record of the current run's calls."""
        self._inlined_calls, self._origins, self._call_counts = [], {}, {}

    def call(self, original: Any, arguments: Sequence[Any]) -> tuple[Any, bool]:
        """Call the function `original` on `arguments`.

        Return its outputs, and whether it was an optimizer step.
        """
        recorder, function, call = self._recorder, cache.get_function_state(original), None
        if not function.opaque_reason:
            with recorder.contain_errors():
                call = self._prepare_call(original, function, arguments)
        try:
            outputs = self._execute_call(original, call, arguments)
        except errors.OpError as error:
            with recorder.contain_errors():
                if call:
                    self._record_failure(error, call, arguments)
                elif function.opaque_reason:
                    self._record_opaque_call(function, arguments, ())
            raise
        with recorder.contain_errors():
            if function.opaque_reason:
                self._record_opaque_call(function, arguments, outputs or ())
            elif call:
                self._register_results(call, outputs or ())
        return outputs, call.flat_graph.is_optimizer_step if call else function.body.applies_gradients

    def _prepare_call(
        self, original: Any, function: FunctionState, arguments: Sequence[Any]
    ) -> _CallInstance:
        recorder, eager, body = self._recorder, self._eager, function.body
        with recorder.exclude_flushes():
            function_cache = self._function_caches.get(original) or self._function_caches.setdefault(
                original, _FunctionCache()
            )
            call = self._find_call(function_cache, function, arguments)
            feeds = []
            for index, name in call.arguments.items():
                tensor = arguments[index]
                source = eager.get_tensor_name(tensor)
                outputs = (WATCHABLE_DTYPES.get(body.argument_dtypes[index]),)
                if source:
                    node = Node(name, "Identity", "", (source,), (), outputs)
                else:
                    node = Node(name, "Placeholder", "", (), (), outputs, role="feed")
                feeds.append((recorder.add_op(node, call.call_stack), tensor))
            recorder.add_subgraph(call.flat_graph.subgraph)
            self._inlined_calls.append(call.flat_graph.root_call)
            for loss in call.flat_graph.losses:
                recorder.add_result(loss)
        recorder.begin_run()
        for op, tensor in feeds:
            eager.observe(op, (tensor,))
        if call.plan is not recorder.plan:
            self._select_variant(original, function, function_cache, call)
        return call

    def _find_call(
        self, function_cache: _FunctionCache, function: FunctionState, arguments: Sequence[Any]
    ) -> _CallInstance:
        """Return the instance for this call of `function` on `arguments`.

        An earlier run's instance in `function_cache` is reused if its names are free.
        """
        recorder, body = self._recorder, function.body
        find_weight, origins = self._eager.weights.find_by_handle, self._origins
        weights = [
            find_weight(tensor) if dtype == RESOURCE_DTYPE else None
            for tensor, dtype in zip(arguments, body.argument_dtypes, strict=True)
        ]
        producers = [origins.get(tensor._id) for tensor in arguments] if origins and body.is_gradient else []
        key = (function, scopes.get_current(), *weights, *producers)
        calls = function_cache.calls.setdefault(key, [])
        for count in range(self._call_counts.get(key, 0), len(calls) + 1):
            if count == len(calls):
                calls.append(self._flatten_call(function, weights, producers))
            elif not recorder.reuse_names(calls[count].call_stack, calls[count].names):
                continue
            break
        self._call_counts[key] = count + 1
        return calls[count]

    def _flatten_call(
        self,
        function: FunctionState,
        weights: list[TrackedVariable | None],
        producers: list[InlinedCall | None],
    ) -> _CallInstance:
        recorder, body, call_stack = self._recorder, function.body, capture_stack()
        recorder.set_default_run_call_stack(call_stack)
        used_tensors = {tensor for op_node in body.ops for tensor in op_node.inputs}.union(body.results)
        arguments, inputs = {}, []
        for index, (name, dtype) in enumerate(zip(body.arguments, body.argument_dtypes, strict=True)):
            if dtype != RESOURCE_DTYPE and name in used_tensors:
                scope = (
                    scopes.join("gradients", scopes.get_current())
                    if body.is_gradient
                    else scopes.get_current()
                )
                arguments[index] = recorder.assign_name(call_stack, scope, body.get_argument_label(index))
            origin = producers[index] if producers else None
            tensor = f"{arguments[index]}:0" if index in arguments else None
            inputs.append(FlatTensor(tensor, weights[index], (origin,) if origin else ()))
        flat_graph = FlatGraph(body, inputs, call_stack, recorder, self._eager.weights, self._inlined_calls)
        for node in flat_graph.opaque_nodes:
            recorder.add_notice("sealed-call", f"{node.name}: {node.note}", echo=True)
        return _CallInstance(
            flat_graph, call_stack, arguments, frozenset({*flat_graph.names, *arguments.values()})
        )

    def _select_variant(
        self, original: Any, function: FunctionState, function_cache: _FunctionCache, call: _CallInstance
    ) -> None:
        """Give `call` the instrumented copy of `original` that the current plan needs, if any.

        `function` is the state of `original`. The copies are cached in `function_cache`.
        """
        call.plan = plan = self._recorder.plan
        selected = _select_points(call.flat_graph.points, plan)
        call.instrumented, call.taps = None, []
        if not selected:
            return
        points = [point for point, _ in selected]
        key = (plan.may_stop, *((point.body, point.op_node, point.tensor, point.read) for point in points))
        if key not in function_cache.variants:
            if len(function_cache.variants) >= _MAX_VARIANTS:
                del function_cache.variants[next(iter(function_cache.variants))]
            body, random_kernels = function.body, function.random_kernels
            function_cache.variants[key] = InstrumentedFunction(
                original, body, random_kernels, points, plan.may_stop, self._receive_tap
            )
        call.instrumented = function_cache.variants[key]
        for indices in call.instrumented.taps:
            call.taps.append(tap := _TapTargets([], [], {}))
            for offset, (point, keep) in enumerate(selected[index] for index in indices):
                if isinstance(point.target, OutputSlot):
                    tap.output_slots.append(point.target)
                    tap.keeps.append(keep)
                else:
                    tap.reports[offset] = point.target
        if function.compiled:
            self._recorder.add_notice("xla-off", _XLA_OFF_NOTICE, echo=True)
        if plan.may_stop and not call.instrumented.is_ordered:
            text = "A function with collective ops continues to compute while it is paused."
            self._recorder.add_notice("collective", text, echo=True)

    def _execute_call(self, original: Any, call: _CallInstance | None, arguments: Sequence[Any]) -> Any:
        if not (call and (instrumented := call.instrumented)):
            return cache.call_unobserved(original, arguments)
        ctx = context.context()
        device, options = ctx.device_name, ctx.function_call_options

        def run_on_helper_thread() -> Any:
            ctx.function_call_options = options
            with ops.device(device) if device else contextlib.nullcontext():
                return instrumented.run(original, arguments, cache.call_flat)

        self._running_call, self._started = call, False
        try:
            # Only these variants can block on the broker during the call.
            if instrumented.lockstep or len(instrumented.taps) > 2:
                return self._recorder.call_interruptibly(run_on_helper_thread)
            outputs = instrumented.run(original, arguments, cache.call_flat)
            ctx.executor.wait()
            return outputs
        except errors.OpError as error:
            if self._started:
                self._collect_after_error(call)
                raise
            startup_error = error
        except BaseException:
            self._collect_after_error(call)
            raise
        finally:
            self._running_call, interrupt, self._interrupt = None, self._interrupt, None
            if interrupt:
                raise interrupt
        # The copy has had no side effect, so the original shows whether the probe caused the error.
        outputs = cache.call_unobserved(original, arguments)
        self._recorder.abort(startup_error)
        return outputs

    def _receive_tap(self, tap_index: int, tensors: Sequence[Any]) -> None:
        call = self._running_call
        self._started = True
        if not (call and call.instrumented):
            return
        try:
            with self._delivery_lock, self._recorder.contain_errors():
                if staging_area := call.instrumented.staging_areas.get(tap_index):
                    staging_area.clear()
                self._deliver_tensors(call, tap_index, tensors, self._delivered_counts.pop(tap_index, 0))
        except BaseException as interrupt:
            # Raised here, Ctrl+C would abort the step midway and surface as a different error.
            self._interrupt = interrupt

    def deliver_staged(self) -> None:
        """Deliver the tensors that the running call has staged for its next tap. The flush timer calls it."""
        # A tap that holds the lock is delivering them itself, and may be paused.
        if self._running_call and self._delivery_lock.acquire(blocking=False):
            try:
                with self._recorder.contain_errors():
                    if call := self._running_call:
                        self._read_staged(call)
            finally:
                self._delivery_lock.release()

    def _read_staged(self, call: _CallInstance) -> StagedTensors | None:
        """Deliver and return what `call` has staged since its last tap. The caller holds the lock."""
        for tap_index, staging_area in call.instrumented.staging_areas.items() if call.instrumented else ():
            if staged := staging_area.read():
                self._deliver_tensors(
                    call, tap_index, staged.pending, self._delivered_counts.get(tap_index, 0)
                )
                self._delivered_counts[tap_index] = len(staged.pending)
                return staged
        return None

    def _deliver_tensors(
        self, call: _CallInstance, tap_index: int, tensors: Sequence[Any], start: int
    ) -> None:
        """Observe `tensors[start:]` for the tap `tap_index` of `call`.

        `tensors` are the first ones of that tap, or all.
        """
        if start >= len(tensors):
            return
        recorder, (output_slots, keeps, reports) = self._recorder, call.taps[tap_index]
        arrays = list(map(to_array, tensors[start:]))
        for offset, (scope, name) in reversed(reports.items()):
            if not start <= offset < len(tensors):
                continue
            if (report_value := arrays.pop(offset - start)).size == 1:
                recorder.add_report(scope, {name: float(report_value.item())})
            else:
                text = format_scalar_error(name, str(report_value.size))
                recorder.add_notice(f"report-{name}", text, echo=True)
        if len(arrays) < len(output_slots):
            first_index = start - sum(offset < start for offset in reports)
            output_slots, keeps = (
                output_slots[first_index : first_index + len(arrays)],
                keeps[first_index : first_index + len(arrays)],
            )
        if call.instrumented and call.instrumented.lockstep:
            for output_slot, array in zip(output_slots, arrays, strict=True):
                recorder.observe(output_slot, array)
        else:
            recorder.observe_many(output_slots, arrays, keeps)

    def _collect_after_error(self, call: _CallInstance) -> None:
        """Deliver what the aborted `call` had computed, and leave its staging areas empty."""
        with self._delivery_lock, self._recorder.contain_errors():
            self._running_call = None
            self._staged = self._read_staged(call)
            for staging_area in call.instrumented.staging_areas.values() if call.instrumented else ():
                staging_area.clear()
            self._delivered_counts = {}

    def _record_failure(self, error: Any, call: _CallInstance, arguments: Sequence[Any]) -> None:
        """Identify the op of `call` that raised `error`, and pass it to the recorder.

        The variable handles among the call's `arguments` give the values of the op's variable inputs.
        """
        recorder, traced_ops = self._recorder, call.flat_graph.traced_ops
        staged, self._staged = self._staged, None
        op_node = failures.find_failed_op(error.message, traced_ops, staged.op_node if staged else None)
        if op_node is None:
            return
        node, scope, call_stack, inputs = traced_ops[op_node]
        if node is None:
            sources = tuple(value.tensor for value in inputs if value.tensor)
            node = Node(
                recorder.assign_name(call_stack, scope, op_node.op), op_node.op, "", sources, scope=scope
            )
            recorder.add_op(node, call_stack)
        find_weight = self._eager.weights.find_by_handle
        handles = {
            find_weight(tensor): tensor for tensor in arguments if tensor._datatype_enum() == RESOURCE_DTYPE
        }
        staged_inputs = staged.inputs if staged and staged.op_node is op_node else {}
        op_inputs = failures.describe_traced_inputs(op_node, inputs, staged_inputs, handles)
        recorder.add_failed_op(error, node.name, op_node.op, op_inputs, call_stack)

    def _register_results(self, call: _CallInstance, outputs: Sequence[Any]) -> None:
        flat_graph, body = call.flat_graph, call.flat_graph.root_call.body
        self._eager.invalidate_weights()
        for tensor, name in zip(outputs, flat_graph.results, strict=True):
            self._origins[tensor._id] = flat_graph.root_call
            if name:
                self._eager.name_tensor(tensor, name, is_result=not body.is_taped)

    def _record_opaque_call(
        self, function: FunctionState, arguments: Sequence[Any], outputs: Sequence[Any]
    ) -> None:
        body = function.body
        self._eager.add_opaque_call(
            body.label, f"The ops inside it were not observed: {function.opaque_reason}.", arguments, outputs
        )
        if not body.is_keras_kernel:
            text = f"the ops inside {body.label} are not observed: {function.opaque_reason}."
            self._recorder.add_notice(f"sealed-{body.label}", text, echo=True)


def _select_points(points: Sequence[TapPoint], plan: CapturePlan) -> list[tuple[TapPoint, Keep]]:
    """Return those of `points` that `plan` needs, with what is kept of each. Reports are always included."""
    keeps = select_taps(plan, (point.target for point in points if isinstance(point.target, OutputSlot)))
    return [
        (point, keeps[point.target.tensor] if isinstance(point.target, OutputSlot) else "nothing")
        for point in points
        if not isinstance(point.target, OutputSlot) or point.target.tensor in keeps
    ]
