"""Conditions on health, such as `nan` or `max>1e3 in ^dense`, for one entry or for columns of entries."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from tfdbg_broker.common import limits
from tfdbg_broker.common.patterns import compile_pattern
from tfdbg_broker.common.tensors import Array
from tfdbg_broker.errors import UserError
from tfdbg_broker.health import UNCOUNTED
from tfdbg_broker.proto.events import Health

# Conditions that history evaluates on a whole run. Each name has an entry in `analysis.checks`.
RUN_CHECK_NAMES: tuple[str, ...] = ("harm",)

# Each function accepts one Health or columns of them. A statistic that is NaN fails every comparison.
_HealthFunction = Callable[[Any], Any]
_COUNT_PREDICATES: dict[str, _HealthFunction] = {
    "bad": lambda h: (h.nan > 0) | (h.neg_inf > 0) | (h.pos_inf > 0) | (h.nan == UNCOUNTED),
    "nan": lambda h: h.nan > 0,
    "inf": lambda h: (h.neg_inf > 0) | (h.pos_inf > 0),
}
_STATISTICS: dict[str, _HealthFunction] = {
    "max": lambda h: h.max,
    "min": lambda h: h.min,
    "range": lambda h: h.max - h.min,
    "mean": lambda h: h.mean,
    "std": lambda h: h.std,
}
_PATTERN_SEPARATOR = re.compile(r"\sin(?:\s|$)", re.IGNORECASE)
_COMPARISON = re.compile(r"([a-z]+) ?([<>=!]+) ?(.*)")


class _LazyHealthColumns(SimpleNamespace):
    """Loads only the columns that a predicate reads."""

    def __getattr__(self, name: str) -> Array:
        return np.asarray(self.columns[name])


@dataclass(frozen=True)
class Condition:
    """A parsed condition: a predicate on health, and an optional pattern of the tensors that it covers."""

    text: str  # the canonical form
    pattern: str | None
    is_met: Callable[[Health], bool] = field(compare=False, repr=False)

    @property
    def is_run_check(self) -> bool:
        """Whether `text` names a run-level check, which no single entry meets."""
        return self.text in RUN_CHECK_NAMES

    def covers_tensor(self, tensor: str) -> bool:
        """Return whether the condition applies to the tensor named `tensor`."""
        return self.pattern is None or bool(compile_pattern(self.pattern).search(tensor))

    def compute_mask(self, columns: Mapping[str, Array]) -> Array:
        """Evaluate `is_met` on each row of `columns`, which maps Health's fields to arrays.

        The pattern is ignored.
        """
        predicate: _HealthFunction = self.is_met
        with np.errstate(all="ignore"):
            return np.asarray(predicate(_LazyHealthColumns(columns=columns)))


def _parse_predicate(text: str) -> tuple[str, _HealthFunction]:
    """Return the canonical form and the predicate of `text`, a lower-case condition without a pattern."""
    if text in _COUNT_PREDICATES:
        return text, _COUNT_PREDICATES[text]
    if text in RUN_CHECK_NAMES:
        return text, lambda h: (h.nan > 0) & False  # false, in the shape of the input
    if text in _STATISTICS:
        raise UserError(f"the condition {text!r} needs > or < and a number, as in '{text}>1e3'")
    comparison = _COMPARISON.fullmatch(text)
    if not comparison or comparison[1] not in _STATISTICS:
        raise UserError(
            f"unknown condition {text[:60]!r}: use {', '.join([*_COUNT_PREDICATES, *RUN_CHECK_NAMES])}, "
            "or one of max, min, range, mean and std with > or < and a number"
        )
    name, operator, number = comparison.groups()
    if operator not in ("<", ">"):
        raise UserError(f"a condition compares with > or <, not {operator[:10]}")
    try:
        bound = float(number.replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        bound = math.nan
    if not math.isfinite(bound):
        raise UserError(f"'{name}{operator}' needs a finite number, such as 0.5 or 1e3, not {number[:60]!r}")
    statistic = _STATISTICS[name]
    canonical = f"{name}{operator}{repr(bound + 0.0).removesuffix('.0')}"
    if operator == ">":
        return canonical, lambda h: statistic(h) > bound
    return canonical, lambda h: statistic(h) < bound


@lru_cache(maxsize=1024)
def parse_condition(text: str) -> Condition:
    """Parse `text` as a condition, or raise a UserError that names the syntax error."""
    if len(text) > limits.PATTERN_CHARS:
        raise UserError(f"a condition may have at most {limits.PATTERN_CHARS} characters, not {len(text)}")
    predicate_text, *patterns = _PATTERN_SEPARATOR.split(text, maxsplit=1)
    canonical, predicate = _parse_predicate(" ".join(predicate_text.lower().split()))
    if not patterns:
        return Condition(canonical, None, predicate)
    pattern = patterns[0].strip()
    if not pattern:
        raise UserError(f"'{canonical} in' needs a pattern, as in '{canonical} in ^dense'")
    if canonical in RUN_CHECK_NAMES:
        raise UserError(f"{canonical!r} takes no pattern, because it is evaluated on the whole run")
    compile_pattern(pattern)
    return Condition(f"{canonical} in {pattern}", pattern, predicate)


NONFINITE = parse_condition("bad")
