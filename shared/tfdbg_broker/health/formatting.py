"""Formats health as text."""

from tfdbg_broker.common.formatting import format_count
from tfdbg_broker.health.aggregate import STATISTIC_FIELDS, get_counts
from tfdbg_broker.health.conditions import NONFINITE
from tfdbg_broker.proto.events import Health

COUNT_NAMES = ("NaN", "-inf", "negative", "zero", "positive", "+inf")
STATISTICS = STATISTIC_FIELDS


def format_nonfinite_counts(health: Health | None) -> str:
    """Format the non-finite counts of `health`, such as `3 NaN, 1 -inf`. The text is empty without any."""
    if health is None or not NONFINITE.is_met(health):
        return ""
    counts = {"NaN": health.nan, "-inf": health.neg_inf, "+inf": health.pos_inf}
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count > 0) or "NaN or infinity"


def format_nonfinite_fraction(health: Health | None) -> str:
    """Format the non-finite elements of `health` for a sentence: `NaN and -inf in 4 of 24 elements`."""
    if health is None or not NONFINITE.is_met(health):
        return ""
    counts = {"NaN": health.nan, "-inf": health.neg_inf, "+inf": health.pos_inf}
    observed = {name: count for name, count in counts.items() if count > 0}
    kinds, total = " and ".join(observed).replace(" and", ",", len(observed) - 2), sum(observed.values())
    if min(get_counts(health)) < 0:
        return f"{kinds} in {format_count(total, 'element')}" if observed else "NaN or infinity"
    size = sum(get_counts(health))
    return (
        kinds if size == 1 else f"{kinds} in {'all' if total == size else f'{total:,} of'} {size:,} elements"
    )


def format_counts(health: Health) -> str:
    """Format the element counts of `health`, and name those that were not observed."""
    counts = dict(zip(COUNT_NAMES, get_counts(health), strict=True))
    observed = [f"{count:,} {name}" for name, count in counts.items() if count > 0]
    unobserved = [name for name, count in counts.items() if count < 0]
    if NONFINITE.is_met(health) and max(health.nan, health.neg_inf, health.pos_inf) <= 0:
        observed.insert(0, format_nonfinite_counts(health))
    if unobserved:
        observed += [f"0 {name}" for name, count in counts.items() if count == 0]
        return f"{', '.join(observed)}; not observed: {', '.join(unobserved)}".removeprefix("; ")
    return ", ".join(observed) or "no elements"


def format_statistic(value: float) -> str:
    """Format `value` with six significant digits, or as a dash if it is NaN."""
    return "-" if value != value else f"{value:.6g}"
