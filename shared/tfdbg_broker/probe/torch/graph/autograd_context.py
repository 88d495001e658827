"""The context of an op: its call stack, its scope and, in the backward pass, its forward op."""

import os
import re
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from msgspec import Struct
from torch.autograd.function import BackwardCFunction

from tfdbg_broker.probe.core import CallStack, capture_stack, scopes
from tfdbg_broker.probe.torch.tensors.weights import ModuleInfo

BACKWARD_SCOPE = "backward"
_TORCH_DIRECTORY = os.path.dirname(torch.__file__) + os.sep
_EXCLUDED_CALLS = re.compile(
    r"utils/data/dataloader\.py __(iter|next)__|nn/init\.py .*|nn/.* (__init__|_apply|load_state_dict)"
)
_get_next_sequence_number = torch._C._autograd._get_sequence_nr
_CACHE_SIZE = 100_000
_RETAINED_RUN_COUNT = 8  # a backward pass may come some optimizer steps after its forward pass, as in a GAN


class CallerFlags(NamedTuple):
    """The parts of PyTorch that a stack passes through."""

    is_excluded: bool  # it loads data, or initializes a model
    is_compiled: bool
    in_scaler_update: bool
    is_gradient_seed: bool  # it creates the initial gradient of a backward pass
    in_transformer: bool  # the forward method of an `nn.Transformer*` module
    in_checkpoint: bool  # a checkpoint was entered after the innermost backward pass began


class OpContext(Struct, frozen=True, eq=False):
    """The call stack, scope and forward op of an op. `intern_context` makes equal ones identical."""

    call_stack: CallStack
    scope: str
    forward: str | None
    caller_flags: CallerFlags
    is_ordinary: bool  # its caller does not affect whether it is recorded


@lru_cache(maxsize=_CACHE_SIZE)
def intern_context(call_stack: CallStack, scope: str, forward: str | None = None) -> OpContext:
    """Return the unique context for `call_stack`, `scope` and the op named `forward`."""
    caller_flags = _classify_caller(call_stack)
    return OpContext(
        call_stack, scope, forward, caller_flags, not (caller_flags.is_excluded or caller_flags.is_compiled)
    )


@lru_cache(maxsize=_CACHE_SIZE)
def _classify_caller(call_stack: CallStack) -> CallerFlags:
    calls = [
        (frame.file.removeprefix(_TORCH_DIRECTORY).replace(os.sep, "/"), frame.function)
        for frame in call_stack.frames
        if frame.file.startswith(_TORCH_DIRECTORY)
    ]
    files = [file for file, _ in calls]
    pass_files = [file for file in files if file in ("autograd/graph.py", "utils/checkpoint.py")]
    return CallerFlags(
        is_excluded=any(_EXCLUDED_CALLS.fullmatch(f"{file} {function}") for file, function in calls),
        is_compiled=_is_compiled_by_user(calls),
        in_scaler_update=("amp/grad_scaler.py", "update") in calls,
        is_gradient_seed=calls[-1:] == [("autograd/__init__.py", "_make_grads")],
        in_transformer=("nn/modules/transformer.py", "forward") in calls,
        in_checkpoint=pass_files[-1:] == ["utils/checkpoint.py"],
    )


def _is_compiled_by_user(calls: list[tuple[str, str]]) -> bool:
    """Return whether `calls` enter torch.compile, other than from a higher-order op that compiles itself."""
    for file, function in calls:
        if file.startswith(("_higher_order_ops/", "nn/attention/flex_attention.py")):
            return False
        if (file, function) == ("_dynamo/eval_frame.py", "compile_wrapper"):
            return True
    return False


@lru_cache(maxsize=_CACHE_SIZE)
def get_backward_context(forward: str, call_stack: CallStack, scope: str) -> OpContext:
    """Return the context of the backward ops of `forward`, which ran at `call_stack` in `scope`."""
    backward_scope = (
        scope if scope.rpartition("/")[2] == BACKWARD_SCOPE else scopes.join(scope, BACKWARD_SCOPE)
    )
    return intern_context(call_stack, backward_scope, forward)


class AutogradContexts:
    """Links backward ops to forward ops by autograd's sequence numbers.

    Autograd numbers each node when it creates it, immediately before the node's op runs.
    """

    def __init__(self) -> None:
        self.module_stack: list[ModuleInfo] = []  # the running modules, within the innermost backward pass
        self.backward_origin: OpContext | None = None  # where that backward pass was started
        self._sequence_numbers: list[int] = []
        self._forward_ops: list[tuple[str, OpContext] | None] = []  # None: ops that were not observed
        self._run_lengths: deque[int] = deque()
        self._last_op = ""
        self._cached_node: Any = None  # the autograd node of `_cached_context`
        self._cached_context: OpContext | None = None
        self._latest_sequence_number = _get_next_sequence_number() - 1

    def register_op(
        self, name: str, op: str, context: OpContext, written: torch.Tensor | None = None
    ) -> None:
        """Record that the node `name` of type `op` ran at `context`, and wrote the tensor `written`, if any.

        The first op after the creation of an autograd node is that node's forward op.
        """
        sequence_number = _get_next_sequence_number() - 1
        if sequence_number > self._latest_sequence_number:
            self._latest_sequence_number, self._last_op = sequence_number, op
            self._sequence_numbers.append(sequence_number)
            self._forward_ops.append((name, context))
            return
        # Autograd clones the tensor that an in-place op overwrites, after it has created that op's node.
        if written is not None and self._last_op == "clone" and self._forward_ops:
            clone = self._forward_ops[-1]
            if clone and clone[1].call_stack is context.call_stack:
                self._forward_ops[-1] = (name, context)
                self._sequence_numbers[-1] -= written.requires_grad  # the copy then has a node too
        self._last_op = ""

    def register_unobserved_op(self) -> None:
        """Mark any autograd node created since the last op as having no observed forward op."""
        sequence_number = _get_next_sequence_number() - 1
        if sequence_number > self._latest_sequence_number and self._forward_ops and self._forward_ops[-1]:
            self._sequence_numbers.append(sequence_number)
            self._forward_ops.append(None)
        self._latest_sequence_number = sequence_number

    def get_current(self, node: Any, depth: int) -> OpContext:
        """Return the context of the current op, given the running autograd `node` or None.

        The `depth` innermost frames belong to the probe, and are skipped.
        """
        if node is None:
            context = intern_context(capture_stack(depth), scopes.get_current())
            if context.caller_flags.is_gradient_seed:
                return intern_context(context.call_stack, scopes.join(context.scope, BACKWARD_SCOPE))
            return context
        if node is not self._cached_node:
            self._cached_node, self._cached_context = node, self._find_backward_context(node._sequence_nr())
        backward, is_python = self._cached_context, isinstance(node, BackwardCFunction)
        if backward and not (is_python or self.module_stack or torch.is_grad_enabled()):
            return backward
        call_stack = capture_stack(depth)
        if _classify_caller(call_stack).in_checkpoint:
            scope = scopes.get_current() or (backward.scope.rpartition("/")[0] if backward else "")
            return intern_context(call_stack, scopes.join(scope, "recomputed"))
        if backward is None:
            return intern_context(call_stack, BACKWARD_SCOPE)
        return intern_context(call_stack, backward.scope, backward.forward) if is_python else backward

    @contextmanager
    def enter_backward_pass(self, call_stack: CallStack) -> Iterator[None]:
        """Use an empty module stack and scope during a backward pass that starts at `call_stack`."""
        outer = self.module_stack, self.backward_origin
        self.module_stack, self.backward_origin = [], intern_context(call_stack, BACKWARD_SCOPE)
        try:
            with scopes.enter_absolute(""):
                yield
        finally:
            self.module_stack, self.backward_origin = outer
            self._cached_node = None  # it would keep its part of autograd's graph alive

    def end_run(self) -> None:
        """Discard the forward ops of runs that are no longer retained."""
        self._run_lengths.append(len(self._sequence_numbers) - sum(self._run_lengths))
        if len(self._run_lengths) > _RETAINED_RUN_COUNT:
            expired_count = self._run_lengths.popleft()
            del self._sequence_numbers[:expired_count], self._forward_ops[:expired_count]

    def _find_backward_context(self, sequence_number: int) -> OpContext | None:
        index = bisect_right(self._sequence_numbers, sequence_number) - 1
        # A node without an op of its own, as for an in-place op on a view, follows the node of its op.
        forward_op = (
            self._forward_ops[index] if index >= 0 and sequence_number < _get_next_sequence_number() else None
        )
        return forward_op and get_backward_context(
            forward_op[0], forward_op[1].call_stack, forward_op[1].scope
        )
