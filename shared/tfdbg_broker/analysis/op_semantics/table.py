"""The op classes that the analyses distinguish, and the table that assigns a framework's ops to them."""

import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Literal

OpClass = Literal[
    # Data movement.
    "pass_through",  # the output holds exactly the elements of the first input
    "copy",  # a pass-through op that also keeps the shape
    "alias",  # a probe's marker node, whose output is its first input
    "broadcast",  # a view that repeats elements
    "cast",
    "constant",
    "fill",  # computes nothing, so a non-finite value that it did not receive is a literal
    "mask",  # selects elements, so its output can be finite while its gradient multiplies infinity by 0
    "partial_write",  # the output keeps some elements of the first input
    "untracked_write",  # a probe's marker for a write that it did not observe
    "collective",  # the output holds values from other ranks
    # Arithmetic. The classes in _ELEMENTWISE_CLASSES imply "elementwise".
    "elementwise",
    "log",
    "division",  # the divisor is the last input
    "fused_division",  # the same, as part of a larger formula
    "modulo",
    "reciprocal",
    "exponential",
    "root",
    "root_gradient",
    "power",
    "multiplication",
    "bounded_domain",
    "singular_boundary",  # the derivative is infinite at the edge of the domain
    "mean",
    "variance",
    "sum",
    "softmax",
    "decomposition",  # eigendecomposition or SVD
    # Losses and checks.
    "weighted_loss",  # output 1 is the total weight of the labels
    "finiteness_check",
    "equality",  # comparing a tensor with itself is a check for NaN
    "assertion",
    "overflow_flag",  # positive when a loss scaler skips the step
    # Variables.
    "variable",  # an input of an "optimizer_update" that the update writes
    "variable_handle",  # its output is a handle, not the value
    "parameter",
    "optimizer_state",
    "optimizer_update",
    "assignment",
    "sparse_read",  # reads only part of a variable
    # Control flow.
    "switch",
    "merge",
    "loop_exit",
    "reported_late",  # its consumers can run before its own entry is sent
    # Containers. A list is a value, so each write returns a new one. A handle is shared and mutable.
    "list_read",
    "empty_list",
    "list_join",
    "list_resize",
    "list_from_inputs",
    "handle_read",
    "handle_gradient",
]

SLOT_LIMIT = 64
_ELEMENTWISE_CLASSES: frozenset[OpClass] = frozenset(
    {
        "cast",
        "log",
        "division",
        "fused_division",
        "modulo",
        "reciprocal",
        "exponential",
        "root",
        "root_gradient",
        "power",
        "multiplication",
        "bounded_domain",
        "singular_boundary",
    }
)
_CACHE_SIZE = 4096


@dataclass(frozen=True, eq=False, kw_only=True)
class OpSemantics:
    """The op table of one framework.

    Op names are in the framework's spelling and separated by spaces. In `classes`, `*` matches any text.
    """

    framework: str  # as shown to the user
    clients: tuple[str, ...]  # the values of `RecordingOpened.client` that record these ops
    variant_pattern: re.Pattern[str]  # what differs between the variants of one op, such as a version suffix
    classes: Mapping[OpClass, str]
    scratch_slots: Mapping[str, Container[int]]  # outputs that can differ between identical runs; exact names
    optimizer_files: re.Pattern[str]
    composite_files: re.Pattern[str]  # layers, losses and metrics, as opposed to the wrapper of a single op
    list_writes: Mapping[str, int] = field(default_factory=dict)  # the index of the input that is stored
    handle_writes: Mapping[str, int] = field(default_factory=dict)
    branch_scope: re.Pattern[str] | None = None  # matches the names of nodes in a branch or a loop

    def get_family(self, op: str) -> str:
        """Return the name that `op` shares with its variants: `add` for `AddV2`, or for `_foreach_add_`."""
        return self._look_up(op)[0]

    def has_class(self, op: str, *op_classes: OpClass) -> bool:
        """Return whether `op` belongs to any of `op_classes`."""
        return not self._look_up(op)[1].isdisjoint(op_classes)

    def get_scratch_slots(self, op: str) -> Container[int]:
        """Return the output slots of `op` that are not a function of its inputs."""
        return self._scratch_slots.get(op, ())

    def get_list_write_input(self, op: str) -> int | None:
        """Return the index of the input that `op` stores in a list, or None if `op` writes no list."""
        return self._list_writes.get(self.get_family(op))

    def get_handle_write_input(self, op: str) -> int | None:
        """Return the index of the input that `op` stores through a handle, or None if it stores none."""
        return self._handle_writes.get(self.get_family(op))

    def _normalize_name(self, op: str) -> str:
        return self.variant_pattern.sub("", op).lower()

    def _look_up(self, op: str) -> tuple[str, frozenset[OpClass]]:
        """Return the family and the classes of `op`."""
        if (description := self._cache.get(op)) is None:
            family = self._normalize_name(op)
            op_classes = set(self._classes_by_family.get(family, ()))
            op_classes.update(op_class for glob, op_class in self._globs if fnmatchcase(family, glob))
            if not op_classes.isdisjoint(_ELEMENTWISE_CLASSES):
                op_classes.add("elementwise")
            if len(self._cache) >= _CACHE_SIZE:
                self._cache.clear()
            description = self._cache[op] = family, frozenset(op_classes)
        return description

    @cached_property
    def _cache(self) -> dict[str, tuple[str, frozenset[OpClass]]]:
        return {}

    @cached_property
    def _classes_by_family(self) -> dict[str, list[OpClass]]:
        op_classes: dict[str, list[OpClass]] = {}
        for op_class, ops in self.classes.items():
            for op in ops.split():
                op_classes.setdefault(self._normalize_name(op), []).append(op_class)
        return op_classes

    @cached_property
    def _globs(self) -> list[tuple[str, OpClass]]:
        return [
            (family, op_class)
            for family, op_classes in self._classes_by_family.items()
            if "*" in family
            for op_class in op_classes
        ]

    @cached_property
    def _scratch_slots(self) -> dict[str, Container[int]]:
        return {op: slots for ops, slots in self.scratch_slots.items() for op in ops.split()}

    @cached_property
    def _list_writes(self) -> dict[str, int]:
        return self._index_by_family(self.list_writes)

    @cached_property
    def _handle_writes(self) -> dict[str, int]:
        return self._index_by_family(self.handle_writes)

    def _index_by_family(self, table: Mapping[str, int]) -> dict[str, int]:
        return {self._normalize_name(op): index for ops, index in table.items() for op in ops.split()}


def select_slots_from(first_slot: int) -> range:
    """Return `first_slot` and all later output slots."""
    return range(first_slot, SLOT_LIMIT)


def is_float_dtype(dtype: str | None) -> bool:
    """Return whether `dtype` is a floating-point or complex type, and so can hold non-finite values."""
    return dtype is not None and ("float" in dtype or "complex" in dtype)
