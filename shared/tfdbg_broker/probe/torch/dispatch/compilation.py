"""Runs compiled code eagerly, except where PyTorch needs Dynamo for the right result.

`torch.cond` and the other higher-order ops compile themselves to find the tensors that their functions close
over, and `torch.export` traces the model with Dynamo.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch._higher_order_ops import utils as higher_order_utils
from torch.export import _trace as export_trace

from tfdbg_broker.probe.core import wrap_function
from tfdbg_broker.probe.torch.dispatch.mode import ProbeDispatchMode


class CompilerHooks:
    """Owns the two process-wide hooks that Dynamo cannot work with: the stance and `Module.__call__`."""

    def __init__(
        self, mode: ProbeDispatchMode, patch_module_calls: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._mode, self._patch_module_calls = mode, patch_module_calls
        self._lock = threading.Lock()
        self._hooks = ExitStack()
        self._suspension_count = 1  # the hooks are installed while it is 0

    @contextmanager
    def install_hooks(self) -> Iterator[None]:
        """Install the hooks for the duration of the block."""
        with (
            wrap_function(higher_order_utils, "_set_compilation_env", self._compile_higher_order_op),
            wrap_function(export_trace, "_export", self._export_model),
        ):
            self._resume_hooks()
            try:
                yield
            finally:
                self._suspend_hooks()

    def _suspend_hooks(self) -> None:
        with self._lock:
            self._suspension_count += 1
            self._hooks.close()

    def _resume_hooks(self) -> None:
        with self._lock:
            self._suspension_count -= 1
            if not self._suspension_count:
                self._hooks.enter_context(self._patch_module_calls())
                self._hooks.enter_context(torch.compiler.set_stance("force_eager"))

    @contextmanager
    def _allow_dynamo(self) -> Iterator[None]:
        self._suspend_hooks()
        try:
            with self._mode.allow_compilation():
                yield
        finally:
            self._resume_hooks()

    @contextmanager
    def _compile_higher_order_op(
        self, set_environment: Callable[[], AbstractContextManager[None]]
    ) -> Iterator[None]:
        with self._allow_dynamo(), set_environment():
            yield

    def _export_model(self, export: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._allow_dynamo(), self._mode.suspend():
            return export(*args, **kwargs)
