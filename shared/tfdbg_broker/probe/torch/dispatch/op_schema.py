"""The arguments that an op reads and writes, derived once from its schema."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from torch.utils._pytree import tree_leaves

# reads, modifies: the op uses the values. overwrites, scatters: it writes all or some without reading.
# metadata: it uses only the shape, dtype or device.
ArgumentUse = Literal["reads", "modifies", "overwrites", "scatters", "metadata"]

_ALLOCATING_OPS = re.compile(r"(new_)?empty(_like|_strided|_permuted|_quantized)?|_empty_\w+|resize_(as_)?")
_METADATA_OPS = re.compile(r"\w+_like|new_\w+|resize_as_")
_OVERWRITING_OPS = re.compile(
    r"(_foreach_)?(copy|zero)_|(fill|normal|uniform|bernoulli|random|exponential|cauchy|geometric|log_normal)_"
)
_SCATTERING_OPS = re.compile(
    r"(index_put|_index_put_impl|index_copy|index_fill|masked_fill|masked_scatter|scatter|put)_"
)
_SELECTING_OPS = re.compile(r"select|slice|narrow|(unsafe_)?split(_with_sizes)?|unbind|as_strided")
_LIKELY_ORIGINS = re.compile(r"log|exp|div|sqrt|pow|reciprocal|acos|asin|atanh")
_LISTWISE_PREFIXES = ("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad", "_amp_foreach_")
_COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "c10d_functional")
_BATCH_NORMS = ("batch_norm", "native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm")
# Workspace outputs for the backward pass, parts of which are never written.
_SCRATCH_SLOTS = {
    "_ctc_loss": (1,),
    "_scaled_dot_product_efficient_attention": (1,),
    "_efficient_attention_forward": (1,),
}


_LIST_TYPES = (list, tuple)

TensorArgument = tuple[torch.Tensor, ArgumentUse, str]  # with its name in the schema
WRITING_USES = ("modifies", "overwrites", "scatters")


class OpSchema:
    """The properties of an op, or of an autograd node, that decide how it is traced."""

    def __init__(self, op: Any) -> None:
        self.op = op
        self.kernel = op._op if type(op) is torch._ops.OpOverload else op  # skips a Python frame
        schema = getattr(op, "_schema", None)
        self.opaque = schema is None  # a higher-order op, such as `torch.cond`
        namespace, _, name = (op.name() if schema is None else schema.name).rpartition("::")
        self.name: str = name
        self.collective = namespace in _COLLECTIVE_NAMESPACES and name != "wait_tensor"
        if namespace not in ("aten", ""):
            name = f"{namespace}::{name}"
        self.aliases_input = name in ("detach", "detach_", "alias")  # returns the same tensor
        self.imports_storage = name in ("lift_fresh", "set_")  # its result has a storage that no op produced
        self.allocates = bool(_ALLOCATING_OPS.fullmatch(name))
        self.selects = bool(_SELECTING_OPS.fullmatch(name))
        self.copies = name in ("clone", "_to_copy", "copy_")
        self.listwise = name.startswith(_LISTWISE_PREFIXES)
        self.likely_origin = bool(_LIKELY_ORIGINS.search(name))
        self.scratch_slots = _SCRATCH_SLOTS.get(name, ())
        self.views = name == "_unsafe_view"
        self.returns_tensors = True
        self._uses: list[tuple[int, str, ArgumentUse]] = []
        if schema is not None:
            reshapes = torch.Tag.inplace_view in op.tags and not self.allocates
            aliases = [result.alias_info for result in schema.returns if result.alias_info]
            self.views |= reshapes or any(not alias.is_write for alias in aliases)
            self.returns_tensors = any("Tensor" in str(result.type) for result in schema.returns)
            self._uses = [
                (
                    index,
                    argument.name,
                    "reads" if reshapes else self._classify_argument(name, index, argument),
                )
                for index, argument in enumerate(schema.arguments)
                if "Tensor" in str(argument.type)
            ]
        self.writes = any(use in WRITING_USES for _, _, use in self._uses)
        self._is_batch_norm = name in _BATCH_NORMS
        self.operands = [(index, name) for index, name, _ in self._uses]
        # A pure op only reads single tensors, and returns one tensor or view that is complete on return.
        self.pure = (
            schema is not None
            and [str(result.type) for result in schema.returns] == ["Tensor"]
            and all(
                use == "reads" and "List" not in str(schema.arguments[index].type)
                for index, _, use in self._uses
            )
            and not (self.collective or self.aliases_input or self.imports_storage)
            and not (self.allocates or self.selects or self.copies)
        )

    def get_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[TensorArgument]:
        """Return the tensors in `args` and `kwargs`, in the schema's order."""
        if self.opaque:
            return [(tensor, "reads", "") for tensor in flatten_tensors((args, kwargs))]
        arguments = []
        for index, name, use in self._uses:
            value = args[index] if index < len(args) else kwargs.get(name)
            if isinstance(value, torch.Tensor):
                if self._is_batch_norm and not args[5]:  # only training updates the running statistics
                    use = "reads"
                arguments.append((value, use, name))
            elif isinstance(value, _LIST_TYPES):
                arguments += [(tensor, use, name) for tensor in flatten_tensors(value)]
        return arguments

    def iter_list_items(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Iterator[list[TensorArgument]]:
        """Yield the tensors in `args` and `kwargs` for each list index of a listwise op, such as
        `_foreach_add`.
        """
        item_count = len(args[0])
        for item_index in range(item_count):
            item = [
                value[item_index : item_index + 1] if isinstance(value, _LIST_TYPES) else value
                for value in args
            ]
            # A tensor that all items write, such as a loss scaler's flag, is an output of the last item.
            shared = set(map(id, args)) if item_index < item_count - 1 else ()
            yield [
                (tensor, "metadata" if use in WRITING_USES and id(tensor) in shared else use, name)
                for tensor, use, name in self.get_arguments(item, kwargs)
            ]

    def _classify_argument(self, name: str, index: int, argument: Any) -> ArgumentUse:
        if name in _BATCH_NORMS and argument.name.startswith("running_"):
            return "modifies"
        if self.collective and index == 0 and name.endswith("_"):
            return "modifies" if "reduce_" in name and "scatter" not in name else "overwrites"
        if not (argument.alias_info and argument.alias_info.is_write):
            return "metadata" if _METADATA_OPS.fullmatch(name) else "reads"
        if argument.is_out or self.allocates or _OVERWRITING_OPS.fullmatch(name):
            return "overwrites"
        return "scatters" if _SCATTERING_OPS.fullmatch(name) else "modifies"


def flatten_tensors(tree: Any) -> list[torch.Tensor]:
    """Return the tensors in the nested containers of `tree`."""
    if isinstance(tree, torch.Tensor):
        return [tree]
    if type(tree) in _LIST_TYPES and all(isinstance(item, torch.Tensor) for item in tree):
        return list(tree)
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
