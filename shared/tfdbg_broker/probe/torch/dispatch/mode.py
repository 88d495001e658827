"""The dispatch mode, which intercepts every op before its kernel runs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from sys import _getframe
from threading import get_ident
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from tfdbg_broker.probe.core import Recorder
from tfdbg_broker.probe.torch.dispatch.bitwise_parity import INEXACT_OPS
from tfdbg_broker.probe.torch.dispatch.call_sites import create_trampoline, remove_trampoline_frame
from tfdbg_broker.probe.torch.dispatch.op_schema import OpSchema
from tfdbg_broker.probe.torch.dispatch.tracer import OpTracer

_NO_KEYWORDS: Mapping[str, Any] = {}
_disable_torch_function = torch._C.DisableTorchFunction  # hides the probe from the program's overrides
_count_other_modes = torch._C._len_torch_dispatch_stack
_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE


def is_tracing() -> bool:
    """Return whether PyTorch is tracing a function with fake tensors, in which case it computes nothing."""
    return torch._C._get_dispatch_mode(_FAKE_MODE) is not None


class ProbeDispatchMode(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Calls the tracer before and after each op on the observed thread."""

    supports_higher_order_operators = True

    def __init__(self, tracer: OpTracer, recorder: Recorder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.saw_inexact_op = False  # if set, autograd graphs are searched for mode-dependent nodes
        self.observed_thread: int | None = get_ident()  # None during a CUDA graph capture
        self._tracer, self._recorder = tracer, recorder
        self._schemas: dict[int, OpSchema] = {}  # by id, as an op's hash is slow; a schema keeps its op alive
        self._allows_compilation = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Return False, which saves a wrapper call per op. Dynamo is disabled wherever an op runs."""
        return False

    def ignore_compile_internals(self) -> bool:  # type: ignore[override]
        """Return whether Dynamo may compile under this mode, which then sees the compiled graph's ops."""
        return self._allows_compilation

    @contextmanager
    def allow_compilation(self) -> Iterator[None]:
        """Enable Dynamo during the block. It skips every frame under an ordinary dispatch mode."""
        previous = self._allows_compilation
        self._set_allows_compilation(True)
        try:
            yield
        finally:
            self._set_allows_compilation(previous)

    @contextmanager
    def suspend(self) -> Iterator[None]:
        """Leave the mode for the duration of the block, if it is this thread's innermost one."""
        if _get_current_dispatch_mode() is not self:
            yield
            return
        self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        try:
            yield
        finally:
            self.__enter__()  # type: ignore[no-untyped-call]

    def _set_allows_compilation(self, allowed: bool) -> None:
        if get_ident() == self.observed_thread:
            with self.suspend():  # PyTorch caches the answer when the mode is entered
                self._allows_compilation = allowed

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] = _NO_KEYWORDS
    ) -> Any:
        if get_ident() != self.observed_thread:
            return op(*args, **kwargs)
        kernel, schema, pending = op, None, None
        if not (self._recorder.closed or FakeTensor in types or (_count_other_modes() and is_tracing())):
            try:
                schema = self._schemas.get(id(op)) or self._register_schema(op)
                kernel = schema.kernel
                with _disable_torch_function():
                    pending = self._tracer.begin_op(schema, args, kwargs)
            except Exception as error:
                self._recorder.abort(error)
        try:
            result = create_trampoline(_getframe(1))(kernel, args, kwargs)
        except Exception as error:
            remove_trampoline_frame(error)
            if schema and not self._recorder.closed:
                with self._recorder.contain_errors(), _disable_torch_function():
                    self._tracer.add_failed_op(schema, args, kwargs, error)
            raise
        if schema and pending is not None:
            try:
                with _disable_torch_function():
                    self._tracer.end_op(schema, pending, args, kwargs, result)
            except Exception as error:
                self._recorder.abort(error)
        return result

    def _register_schema(self, op: Any) -> OpSchema:
        schema = self._schemas[id(op)] = OpSchema(op)
        self.saw_inexact_op |= schema.name in INEXACT_OPS
        return schema
