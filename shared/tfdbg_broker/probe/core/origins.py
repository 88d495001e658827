"""Decides whether an op created a non-finite value, or only propagated one."""

from collections.abc import Iterable

type NonFiniteCounts = tuple[int, int]  # NaNs, infinities


def is_non_finite_origin(inputs: Iterable[NonFiniteCounts], outputs: Iterable[NonFiniteCounts]) -> bool:
    """Return whether an op is an origin, given the NaN and infinity counts of its `inputs` and `outputs`.

    An op that converts an infinity to NaN is an origin too. `inputs` is consumed lazily, and only if an
    output is non-finite, so a generator may compute its counts on demand.
    """
    has_nan = has_infinity = False
    for nan_count, infinity_count in outputs:
        has_nan |= nan_count > 0
        has_infinity |= infinity_count > 0
    return (has_nan or has_infinity) and not any(
        nan_count > 0 or (infinity_count > 0 and not has_nan) for nan_count, infinity_count in inputs
    )
