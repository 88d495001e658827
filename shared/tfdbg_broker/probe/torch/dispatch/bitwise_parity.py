"""Keeps results bitwise identical where PyTorch selects a different formula under any dispatch mode."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.autograd import forward_ad

# Ops whose gradient would use a different formula, and their autograd nodes.
INEXACT_OPS = frozenset(
    {"prod", "cumprod", "cumprod_", "masked_fill", "masked_fill_", "ormqr", "linalg_householder_product"}
    | {"linalg_eig", "_linalg_eigh", "_linalg_svd"}
)
_INEXACT_NODES = frozenset(
    {
        "ProdBackward0",
        "ProdBackward1",
        "CumprodBackward0",  # in PyTorch 2.11
        "MaskedFillBackward1",
        "OrmqrBackward0",
        "LinalgHouseholderProductBackward0",
    }
)
# For complex vectors, these would skip the error that the loss depends on the vectors' phase.
_PHASE_CHECKING_NODES = frozenset({"LinalgEigBackward0", "LinalgEighBackward0", "LinalgSvdBackward0"})
# These would compute vectors as well as values, which changes the last bits of the values.
_VALUES_ONLY_OPS = ("linalg_svdvals", "linalg_eigvalsh")

Gradients = Sequence[torch.Tensor | None]


@contextmanager
def prevent_op_decomposition() -> Iterator[None]:
    """Dispatch the values-only ops undecomposed, so that the mode runs them while it is itself inactive."""
    library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    try:
        for name in _VALUES_ONLY_OPS:
            for key in ("AutogradCPU", "AutogradCUDA"):
                library.impl(name, _build_undecomposed_kernel(getattr(torch.ops.aten, name).default), key)
        yield
    finally:
        library._destroy()


def _build_undecomposed_kernel(op: Any) -> Callable[..., Any]:
    def run_kernel(matrix: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if (matrix.requires_grad and torch.is_grad_enabled()) or forward_ad._current_level >= 0:
            return op.decompose(matrix, *args, **kwargs)
        with torch._C._AutoDispatchBelowAutograd():
            return op(matrix, *args, **kwargs)

    return run_kernel


@contextmanager
def run_nodes_outside_mode(
    roots: Sequence[Any], record_node: Callable[[Any, Gradients, Gradients], None]
) -> Iterator[None]:
    """Run the mode-dependent autograd nodes under `roots` outside all modes, for the duration of the block.

    `record_node` is called after each one, with the node and its input and output gradients.
    """
    with ExitStack() as stack:
        for node in _collect_nodes(roots):
            if _is_mode_dependent(node):
                _bypass_modes(node, record_node, stack)
        yield


def _is_mode_dependent(node: Any) -> bool:
    if (name := node.name()) in _PHASE_CHECKING_NODES:
        return any(gradient.dtype.is_complex for gradient in node._input_metadata)
    return name in _INEXACT_NODES


def _bypass_modes(
    node: Any, record_node: Callable[[Any, Gradients, Gradients], None], stack: ExitStack
) -> None:
    suspended_modes: list[Any] = []

    # If the node raises, autograd restores the modes.
    def pop_modes(_: Gradients) -> None:
        while torch._C._len_torch_dispatch_stack():
            suspended_modes.append(torch._C._pop_torch_dispatch_stack(None))

    def restore_modes(output_gradients: Gradients, input_gradients: Gradients) -> None:
        while suspended_modes:
            torch._C._push_on_torch_dispatch_stack(suspended_modes.pop())
        record_node(node, input_gradients, output_gradients)

    stack.callback(node.register_prehook(pop_modes).remove)
    stack.callback(node.register_hook(restore_modes).remove)


def _collect_nodes(roots: Sequence[Any]) -> set[Any]:
    pending = [root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots]
    nodes: set[Any] = set()
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [next_node for next_node, _ in node.next_functions]
    return nodes
