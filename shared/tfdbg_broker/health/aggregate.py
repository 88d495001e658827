"""Health as rows of ten numbers: conversions, aggregation, and sentinels for what was not observed."""

import math
from collections.abc import Sequence

import numpy as np

from tfdbg_broker.common import limits
from tfdbg_broker.common.tensors import Array, InvalidTensor, Shape, count_elements
from tfdbg_broker.proto.events import Health

FIELDS = Health._fields
# Each of these indexes a `Health`, a row or the last axis of a table.
NAN_COLUMN, NEG_INF_COLUMN, POS_INF_COLUMN = map(FIELDS.index, ("nan", "neg_inf", "pos_inf"))
COUNT_COLUMNS = slice(0, FIELDS.index("min"))
STATISTIC_COLUMNS = slice(FIELDS.index("min"), len(FIELDS))
NON_FINITE_COLUMNS = (NAN_COLUMN, NEG_INF_COLUMN, POS_INF_COLUMN)  # as in `table[:, NON_FINITE_COLUMNS]`
COUNT_FIELDS, STATISTIC_FIELDS = FIELDS[COUNT_COLUMNS], FIELDS[STATISTIC_COLUMNS]
NOT_OBSERVED = -1
# In `nan`, `neg_inf` and `pos_inf` together: a non-finite value exists, of unknown kind and count.
UNCOUNTED = -2
UNOBSERVED = Health(-1, -1, -1, -1, -1, -1, math.nan, math.nan, math.nan, math.nan)

_SUMMARY_HEADER_SIZE = 14


def get_counts(health: Health) -> tuple[int, ...]:
    """Return the COUNT_COLUMNS of `health`. A type checker cannot follow a named slice of a named tuple."""
    return health[:6]


def get_statistics(health: Health) -> tuple[float, ...]:
    """Return the STATISTIC_COLUMNS of `health`."""
    return health[6:]


def row_to_health(row: Array | Sequence[float]) -> Health:
    """Convert `row`, ten numbers in the order of FIELDS, to a `Health`."""
    nan, neg_inf, negative, zero, positive, pos_inf, *statistics = np.asarray(row).tolist()
    return Health(int(nan), int(neg_inf), int(negative), int(zero), int(positive), int(pos_inf), *statistics)


def table_to_healths(table: Array) -> list[Health]:
    """Convert each row of `table` to a `Health`."""
    counts, statistics = (
        table[:, COUNT_COLUMNS].astype(np.int64).T.tolist(),
        table[:, STATISTIC_COLUMNS].T.tolist(),
    )
    return list(map(Health._make, zip(*counts, *statistics, strict=True)))


def combine_health(parts: Array | Sequence[Health] | Sequence[Array]) -> Health:
    """Return the health of the union of `parts`. Each field covers the parts that observed it."""
    table = np.asarray(parts, np.float64).reshape(-1, len(FIELDS))
    return row_to_health(combine_health_by_group(table, np.zeros(len(table), np.intp), 1)[0])


def combine_health_by_group(table: Array, groups: Array, group_count: int) -> Array:
    """Combine the rows of `table` into `group_count` rows. Row i belongs to the group `groups[i]`."""
    result = np.tile(np.array(UNOBSERVED), (group_count, 1))
    for field in range(len(COUNT_FIELDS)):
        column = table[:, field]
        observed = np.bincount(groups[column >= 0], minlength=group_count) > 0
        result[observed, field] = np.bincount(groups, np.maximum(column, 0), group_count)[observed]
    uncounted = np.bincount(groups[table[:, NAN_COLUMN] == UNCOUNTED], minlength=group_count) > 0
    uncounted &= (result[:, NON_FINITE_COLUMNS] <= 0).all(axis=1)
    result[np.flatnonzero(uncounted)[:, None], NON_FINITE_COLUMNS] = UNCOUNTED

    measured = ~np.isnan(table[:, FIELDS.index("mean")])
    groups = groups[measured]
    _, _, negative, zero, positive, _, minimum, maximum, mean, std = table[measured].T
    group_minimum, group_maximum = np.full(group_count, np.nan), np.full(group_count, np.nan)
    np.fmin.at(group_minimum, groups, minimum)
    np.fmax.at(group_maximum, groups, maximum)
    # Working in units of a power of two near the largest value keeps squares from overflowing.
    exponent = np.frexp(np.fmax(-group_minimum, group_maximum))[1]
    mean, std = np.ldexp(mean, -exponent[groups]), np.ldexp(std, -exponent[groups])
    finite = negative + zero + positive
    with np.errstate(all="ignore"):
        fraction = finite / np.bincount(groups, finite, group_count)[groups]
        group_mean = np.bincount(groups, fraction * mean, group_count)
        group_mean = np.clip(
            group_mean, np.ldexp(group_minimum, -exponent), np.ldexp(group_maximum, -exponent)
        )
        variance = np.bincount(groups, fraction * (std**2 + (mean - group_mean[groups]) ** 2), group_count)
        group_std = np.where(np.isnan(group_mean), np.nan, np.ldexp(np.sqrt(variance), exponent))
    result[:, STATISTIC_COLUMNS] = np.column_stack(
        [group_minimum, group_maximum, np.ldexp(group_mean, exponent), group_std]
    )
    return result


def parse_numeric_summary(vector: Array) -> tuple[Health, int, Shape, bool]:
    """Return the health, dtype number, shape and initialized flag in a DebugNumericSummary `vector`."""
    if (
        vector.ndim != 1
        or not _SUMMARY_HEADER_SIZE <= vector.size <= _SUMMARY_HEADER_SIZE + limits.TENSOR_RANK
    ):
        raise InvalidTensor(f"a numeric summary cannot have shape {list(vector.shape)}")
    if vector.dtype != np.float64:
        raise InvalidTensor(f"a numeric summary cannot be {vector.dtype}")
    numbers = vector.tolist()
    integers = numbers[:8] + numbers[12:]
    if (
        not all(0 <= number < 2**59 for number in integers)
        or numbers[13] != vector.size - _SUMMARY_HEADER_SIZE
    ):
        raise InvalidTensor("a numeric summary has impossible counts")
    initialized, _, nan, neg_inf, negative, zero, positive, pos_inf, dtype, _, *shape = map(int, integers)
    count_elements(tuple(shape))
    minimum, maximum, mean, variance = numbers[8:12] if negative + zero + positive else [math.nan] * 4
    std = math.sqrt(variance) if variance >= 0 else math.nan
    health = Health(nan, neg_inf, negative, zero, positive, pos_inf, minimum, maximum, mean, std)
    return health if initialized else UNOBSERVED, dtype, tuple(shape), bool(initialized)
