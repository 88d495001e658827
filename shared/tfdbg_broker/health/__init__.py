"""Health: how many elements are NaN, infinite, negative, zero or positive, and statistics of the finite."""

from tfdbg_broker.health.aggregate import (
    FIELDS,
    NOT_OBSERVED,
    UNCOUNTED,
    UNOBSERVED,
    combine_health,
    combine_health_by_group,
    parse_numeric_summary,
    row_to_health,
    table_to_healths,
)
from tfdbg_broker.health.compute import (
    compute_encoded_health,
    compute_health,
    compute_health_table,
    compute_row_health,
    load_kernels,
)

__all__ = [
    "FIELDS",
    "NOT_OBSERVED",
    "UNCOUNTED",
    "UNOBSERVED",
    "combine_health",
    "combine_health_by_group",
    "compute_encoded_health",
    "compute_health",
    "compute_health_table",
    "compute_row_health",
    "load_kernels",
    "parse_numeric_summary",
    "row_to_health",
    "table_to_healths",
]
