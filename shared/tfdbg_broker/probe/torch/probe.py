"""`attach`, and the hooks that observe a PyTorch program."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import TracebackType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tfdbg_broker.errors import UserError
from tfdbg_broker.probe.core import (
    DEFAULT_ADDRESS,
    Endpoint,
    Probe,
    Recorder,
    Tls,
    capture_stack,
    get_program_name,
    scopes,
    wrap_function,
)
from tfdbg_broker.probe.torch.capture.snapshots import TorchBackend
from tfdbg_broker.probe.torch.dispatch import bitwise_parity
from tfdbg_broker.probe.torch.dispatch.compilation import CompilerHooks
from tfdbg_broker.probe.torch.dispatch.host_reads import observe_host_reads
from tfdbg_broker.probe.torch.dispatch.mode import ProbeDispatchMode, is_tracing
from tfdbg_broker.probe.torch.dispatch.module_calls_importlib_bootstrap import patch_module_calls
from tfdbg_broker.probe.torch.dispatch.op_schema import OpSchema
from tfdbg_broker.probe.torch.dispatch.tracer import OpTracer
from tfdbg_broker.probe.torch.graph.module_registry import Models, name_models, unwrap_module
from tfdbg_broker.probe.torch.graph.optimizer_state import OptimizerStep
from tfdbg_broker.probe.torch.tensors.swapping import allow_tensor_swaps

_OTHER_THREAD_NOTICE = (
    "PyTorch code ran on another thread than the one that called attach. Ops on other threads are not "
    "observed: call attach on the thread that trains."
)
_CUDA_GRAPH_NOTICE = (
    "The ops inside a CUDA graph are not observed. To observe them, run the step without one."
)
_attach_lock = threading.Lock()  # the hooks are process-wide


def attach(
    address: str | int = DEFAULT_ADDRESS,
    model: Models = None,
    *,
    label: str = "",
    token: str | None = None,
    tls: Tls = None,
) -> "TorchProbe":
    """Return a probe that sends every op in its `with` block to the broker at `address`.

    `model` is one module, or a dict or list of modules, whose submodules and parameters keep their own names.
    `label` names the recording. `token` and `tls` are for a broker that requires them.
    """
    if isinstance(address, nn.Module):
        raise UserError("attach takes the broker's address first: write attach(model=model)")
    endpoint, models = Endpoint.parse(address, token, tls), name_models(model)
    return TorchProbe(
        lambda: Recorder(endpoint, "torch", _append_rank(label or get_program_name()), TorchBackend()), models
    )


class TorchProbe(Probe):
    """Observes the PyTorch ops of the thread that enters it."""

    def __init__(self, connect: Callable[[], Recorder], models: list[tuple[str | None, nn.Module]]) -> None:
        super().__init__(connect)
        self._models = models
        self._capturing_thread: int | None = None  # the observed thread, while it captures a CUDA graph
        self._tracer: OpTracer
        self._mode: ProbeDispatchMode

    @contextmanager
    def install_hooks(self) -> Iterator[None]:
        """Install the dispatch mode and all patches for the duration of the block."""
        if not _attach_lock.acquire(blocking=False):
            raise UserError("a PyTorch probe is attached already: exit its `with` block first")
        with ExitStack() as stack:
            stack.callback(_attach_lock.release)
            self._tracer = OpTracer(self)
            self._mode = ProbeDispatchMode(self._tracer, self.recorder)
            builder = self._tracer.builder
            self.recorder.set_periodic_flush(builder.sampler.flush_ready)
            stack.callback(self._call_guarded, builder.sampler.flush)  # the ops that precede an exception
            for name, model in self._models:
                self._call_guarded(self._tracer.builder.modules.add_model, model, name)
            stack.enter_context(allow_tensor_swaps(builder.versions))
            stack.enter_context(wrap_function(torch.autograd, "_engine_run_backward", self._run_backward))
            stack.enter_context(wrap_function(torch.cuda.CUDAGraph, "capture_begin", self._begin_capture))
            stack.enter_context(wrap_function(torch.cuda.CUDAGraph, "capture_end", self._end_capture))
            stack.enter_context(wrap_function(torch.cuda.CUDAGraph, "replay", self._replay_cuda_graph))
            stack.enter_context(observe_host_reads(self._handle_host_read))
            stack.callback(register_optimizer_step_pre_hook(self._begin_optimizer_step).remove)
            stack.callback(register_optimizer_step_post_hook(self._finish_optimizer_step).remove)
            stack.enter_context(CompilerHooks(self._mode, self._patch_module_calls).install_hooks())
            stack.enter_context(bitwise_parity.prevent_op_decomposition())
            stack.enter_context(self._mode)
            yield

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            super().__exit__(error_type, error, traceback)
        finally:
            self._tracer.builder.versions.release_all()

    def reset_run_state(self) -> None:
        """Add the run's weight updates, and reset the tracer."""
        if not self.recorder.closed:
            with torch._C.DisableTorchFunction():
                self._tracer.end_run()

    def convert_report_value(self, value: Any) -> Any:
        """Convert a one-element tensor `value` to a number, and mark it as a result of the run."""
        if not isinstance(value, torch.Tensor):
            return value
        if value.numel() != 1:
            return np.broadcast_to(0.0, tuple(value.shape))
        if self._check_thread():
            self._call_guarded(self._tracer.add_result, value)
        return value.item()

    def _is_observed_thread(self) -> bool:
        return not self.recorder.closed and threading.get_ident() == self._mode.observed_thread

    def _check_thread(self) -> bool:
        """Return whether this thread's ops are observed, and record a coverage gap for another thread."""
        if self._is_observed_thread():
            return True
        if self._mode.observed_thread:
            self.recorder.add_notice("other-thread", _OTHER_THREAD_NOTICE, echo=True)
        return False

    def _call_guarded[T](self, function: Callable[..., T], *args: Any) -> T | None:
        """Call `function` with `args`. If it raises, end the recording and return None."""
        with self.recorder.contain_errors(), torch._C.DisableTorchFunction():
            return function(*args)
        return None

    def _patch_module_calls(self) -> AbstractContextManager[None]:
        return patch_module_calls(self._enter_module, self._exit_module, self._add_default_results)

    def _enter_module(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool | None:
        """Push the scope of `module`, and return whether it is the outermost model, or None if unobserved.

        For an outermost model with submodules, `args` and `kwargs` are added as its arguments.
        """
        if not self._check_thread() or is_tracing() or unwrap_module(module) is not None:
            return None
        module_stack = self._tracer.contexts.module_stack
        caller = module_stack[-1] if module_stack else None
        in_backward = torch._C._current_autograd_node() is not None
        info = self._call_guarded(self._tracer.builder.modules.enter_module, module, caller, in_backward)
        if info is None:
            return None
        is_outermost = info.is_model and caller is None and not in_backward
        module_stack.append(info)
        scopes.push(info.scope)
        if is_outermost and module._modules:
            try:
                self._call_guarded(self._tracer.add_arguments, module, args, kwargs)
            except BaseException:  # Ctrl+C while paused at an argument
                self._exit_module()
                raise
        return is_outermost

    def _exit_module(self) -> None:
        scopes.pop()
        self._tracer.contexts.module_stack.pop()

    def _add_default_results(self, output: Any) -> None:
        self._call_guarded(self._tracer.add_default_results, output)

    def _handle_host_read(self, tensor: torch.Tensor) -> None:
        """Treat `tensor`, whose values the program converts or prints, like one on which it calls `item`."""
        if self._is_observed_thread() and not is_tracing():
            self._add_default_results(tensor)

    def _run_backward(
        self, run_engine: Callable[..., Any], roots: Sequence[Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self.recorder.closed and threading.get_ident() == self._mode.observed_thread:
            # The mode is still active, but no longer detects ops with mode-dependent formulas.
            with bitwise_parity.run_nodes_outside_mode(roots, lambda *_: None):
                return run_engine(roots, *args, **kwargs)
        if not self._check_thread() or is_tracing():
            return run_engine(roots, *args, **kwargs)
        tracer = self._tracer
        if torch._C._current_autograd_node() is None:
            self._call_guarded(tracer.begin_backward, roots)
        # On autograd's own threads, as for a GPU, a paused backward pass would not receive Ctrl+C.
        with (
            tracer.contexts.enter_backward_pass(capture_stack()),
            torch.autograd.set_multithreading_enabled(False),
            bitwise_parity.run_nodes_outside_mode(
                roots if self._mode.saw_inexact_op else (), self._record_node
            ),
        ):
            gradients = run_engine(roots, *args, **kwargs)
        self._call_guarded(tracer.finish_gradient)
        if gradients and len(args) > 3:
            self._call_guarded(tracer.add_gradients, args[3], gradients)
        return gradients

    def _record_node(
        self, node: Any, input_gradients: bitwise_parity.Gradients, output_gradients: bitwise_parity.Gradients
    ) -> None:
        """Record the autograd `node`, which ran outside the dispatch mode, as one opaque op.

        The op's inputs are `input_gradients`, and its outputs are `output_gradients`.
        """
        schema = OpSchema(node)
        if calls := self._call_guarded(self._tracer.begin_op, schema, input_gradients, {}):
            self._call_guarded(self._tracer.end_op, schema, calls, input_gradients, {}, output_gradients)

    def _begin_capture(self, begin: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        """Start a CUDA graph capture by calling `begin`, and stop observing during it.

        The capture would include the probe's own kernels.
        """
        if not self._is_observed_thread():
            return begin(*args, **kwargs)
        self.recorder.suspend_periodic_flush()  # a flush would synchronize the device, and fail the capture
        self._mode.observed_thread, self._capturing_thread = None, threading.get_ident()
        try:
            begin(*args, **kwargs)
        except BaseException:
            self._resume_after_capture()
            raise

    def _end_capture(self, end: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        try:
            end(*args, **kwargs)
        finally:
            self._resume_after_capture()

    def _resume_after_capture(self) -> None:
        if self._capturing_thread == threading.get_ident():
            self._mode.observed_thread, self._capturing_thread = self._capturing_thread, None
            self.recorder.resume_periodic_flush()

    def _replay_cuda_graph(self, replay: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        self.recorder.add_notice("cuda-graph", _CUDA_GRAPH_NOTICE, echo=True)
        replay(*args, **kwargs)

    def _begin_optimizer_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        # An optimizer may step others inside its own step.
        if self._check_thread() and self._tracer.builder.optimizer_step is None:
            self._tracer.builder.optimizer_step = OptimizerStep(optimizer)

    def _finish_optimizer_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        builder = self._tracer.builder
        if self._is_observed_thread() and (
            builder.optimizer_step is None or builder.optimizer_step.optimizer is optimizer
        ):
            step, builder.optimizer_step = builder.optimizer_step, None
            if self._tracer.is_recording:
                if step:
                    self._call_guarded(builder.add_state_updates, step)
                self._call_guarded(builder.add_updates)
            self.end_optimizer_step()


def _append_rank(label: str) -> str:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return f"{label} (rank {torch.distributed.get_rank()})"
    # A launcher sets the variable before the process group exists.
    rank = os.environ.get("RANK", "")
    return f"{label} (rank {rank})" if rank.isdigit() and "WORLD_SIZE" in os.environ else label
