"""Infers why an op produced a non-finite value from the health of its inputs, and gives the usual fix."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from tfdbg_broker.analysis.op_semantics import OpSemantics
from tfdbg_broker.health import get_counts
from tfdbg_broker.proto.events import Health

# The property of the input elements that caused the value. outside: not within the op's domain.
Fault = Literal["zero", "negative", "large", "outside", "unknown"]

_SAFE_MAGNITUDE = 16  # too small to overflow with any usual exponent or divisor
_SAFE_VARIANCE_MAGNITUDE = 1e15  # the sum of squares stays finite in float32
_POSITIVE_INPUT_ADVICE = "Keep the input above 0, with an epsilon or a clip."
_LOG_ADVICE = f"{_POSITIVE_INPUT_ADVICE} For probabilities, compute from the logits, as log_softmax does."
_DIVISOR_ADVICE = "Add an epsilon to the divisor, or handle the case in which it is 0."
ROOT_DERIVATIVE_ADVICE = (
    "The derivative of a square root is infinite at 0: keep its input above 0, as in sqrt(x + 1e-12)."
)
_EXPONENTIAL_ADVICE = "Subtract the maximum first, or use an op that does: softmax, logsumexp, softplus."


class NumericalCause(NamedTuple):
    """Why an op produced a non-finite value."""

    text: str  # follows "produced NaN"
    fault: Fault
    input_index: int = 0  # the input that has the fault
    advice: str = ""


def build_overflow_cause(input_index: int, advice: str = "") -> NumericalCause:
    """Build the cause for an overflow from the input at `input_index`, with optional `advice`."""
    return NumericalCause("by overflow", "large", input_index, advice)


def has_restricted_domain(semantics: OpSemantics, op: str) -> bool:
    """Return whether `find_cause` can identify `op` as an origin even when it has a non-finite input.

    `semantics` classifies `op`.
    """
    return semantics.has_class(op, "log", "division", "reciprocal", "exponential", "root")


def get_magnitude(health: Health | None) -> float:
    """Return the largest finite magnitude in `health`, or 0 if it is unknown."""
    return max(-health.min, health.max) if health and health.max == health.max else 0.0


def find_cause(
    semantics: OpSemantics, op: str, inputs: Sequence[Health | None], output: Health, is_nan: bool
) -> NumericalCause | None:
    """Return why `op` computed a non-finite `output` from finite `inputs`, or None if that is unknown.

    `semantics` classifies `op`. `is_nan` selects the NaN of `output`, as opposed to its infinity.
    """
    operand = inputs[0] if inputs else None
    if semantics.has_class(op, "division", "fused_division"):
        return _find_division_cause(inputs, output, is_nan and not semantics.has_class(op, "modulo"))
    if semantics.has_class(op, "log") and not is_nan and output.neg_inf > 0:
        return NumericalCause("by taking the log of 0", "zero", advice=_LOG_ADVICE)
    if operand is None:
        return None
    if semantics.has_class(op, "exponential") and not is_nan and output.pos_inf > 0 and operand.pos_inf == 0:
        return build_overflow_cause(0, _EXPONENTIAL_ADVICE)
    if semantics.has_class(op, "bounded_domain"):
        text = f"from an input {'outside' if is_nan else 'at the edge of'} its domain"
        return NumericalCause(text, "outside", advice="Clip the input to just inside the domain.")
    if semantics.has_class(op, "root_gradient") and operand.zero > 0:
        text = "because the derivative of a square root is infinite at 0"
        return NumericalCause(text, "zero", advice=ROOT_DERIVATIVE_ADVICE)
    return (_find_nan_cause if is_nan else _find_infinity_cause)(semantics, op, operand)


def _find_division_cause(
    inputs: Sequence[Health | None], output: Health, needs_zero_dividend: bool
) -> NumericalCause | None:
    """Return why a division of `inputs` produced the non-finite `output`, or None if that is unknown.

    `needs_zero_dividend` is for a NaN that only 0 / 0 explains.
    """
    if len(inputs) == 1:  # the divisor is a Python number, which is not recorded
        dividend, has_finite_output = inputs[0], max(output.negative, output.zero, output.positive)
        if (
            dividend
            and not (dividend.nan or dividend.neg_inf or dividend.pos_inf or has_finite_output)
            and get_magnitude(dividend) < _SAFE_MAGNITUDE
        ):
            return NumericalCause("by dividing by 0, or nearly 0", "unknown", advice=_DIVISOR_ADVICE)
        return None
    if len(inputs) < 2 or not inputs[-1] or inputs[-1].zero <= 0:
        return None
    if not needs_zero_dividend:
        return NumericalCause("by dividing by 0", "zero", len(inputs) - 1, _DIVISOR_ADVICE)
    if inputs[-2] is None or inputs[-2].zero:
        return NumericalCause("by dividing 0 by 0", "zero", len(inputs) - 1, _DIVISOR_ADVICE)
    return None


def _find_nan_cause(semantics: OpSemantics, op: str, operand: Health) -> NumericalCause | None:
    if operand.negative > 0:
        text = None
        if semantics.has_class(op, "log"):
            text = "by taking the log of a negative number"
        elif semantics.has_class(op, "root"):
            text = "by taking the square root of a negative number"
        elif semantics.has_class(op, "power"):
            text = "by raising a negative number to a fractional power"
        if text:
            return NumericalCause(text, "negative", advice=_POSITIVE_INPUT_ADVICE)
    if semantics.has_class(op, "variance", "mean") and not any(get_counts(operand)):
        advice = "Handle the case of an empty selection."
        return NumericalCause("by averaging no elements", "unknown", advice=advice)
    if semantics.has_class(op, "variance") and 0 <= get_magnitude(operand) < _SAFE_VARIANCE_MAGNITUDE:
        advice = "Check the size of that axis."
        return NumericalCause("by computing the variance of too few elements", "unknown", advice=advice)
    return None


def _find_infinity_cause(semantics: OpSemantics, op: str, operand: Health) -> NumericalCause | None:
    if operand.zero > 0:
        if semantics.has_class(op, "reciprocal"):
            return NumericalCause("by dividing by 0", "zero", advice=_POSITIVE_INPUT_ADVICE)
        if semantics.has_class(op, "power") and get_magnitude(operand) < _SAFE_MAGNITUDE:
            return NumericalCause("by raising 0 to a negative power", "zero", advice=_POSITIVE_INPUT_ADVICE)
    return build_overflow_cause(0) if semantics.has_class(op, "cast") else None
