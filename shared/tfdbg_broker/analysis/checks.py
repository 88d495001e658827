"""The registry of run-level checks. Importing it loads no analysis, since most sessions run no check."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from tfdbg_broker.errors import UserError
from tfdbg_broker.store import Recording


class CheckResult(NamedTuple):
    """The result of one check on one run."""

    check: str
    run: int
    triggered: bool  # the run was shown to meet the check's condition


def _check_harm(recording: Recording, run: int) -> bool:
    from tfdbg_broker.analysis.explain.harm import is_run_harmful

    return is_run_harmful(recording, run)


# Each function returns whether a committed run of a recording meets its condition.
CHECKS: Mapping[str, Callable[[Recording, int], bool]] = {"harm": _check_harm}


def run_check(name: str, recording: Recording, run: int) -> CheckResult:
    """Run the check `name` on the committed `run` of `recording`. Errors of the analysis propagate."""
    if name not in CHECKS:
        raise UserError(f"name={name!r} is not a run-level check; expected one of: {', '.join(CHECKS)}")
    return CheckResult(name, run, CHECKS[name](recording, run))
