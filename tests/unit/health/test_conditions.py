import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tfdbg_broker import health
from tfdbg_broker.analysis.checks import CHECKS
from tfdbg_broker.errors import UserError
from tfdbg_broker.health.conditions import RUN_CHECK_NAMES, parse_condition

SAMPLES = {
    "plain": health.compute_health(np.array([-1.0, 3.0])),
    "nan": health.compute_health(np.array([np.nan])),
    "inf": health.compute_health(np.array([-np.inf, 10.0])),
    "unobserved": health.UNOBSERVED,
    "uncounted": health.UNOBSERVED._replace(nan=-2, neg_inf=-2, pos_inf=-2),
}


@pytest.mark.parametrize(
    ("text", "expected"),
    {
        "bad": "nan inf uncounted",
        "nan": "nan",
        "inf": "inf",
        "harm": "",
        "max>3": "inf",
        "max<10": "plain",
        "min>1e30": "",
        "min<0": "plain",
        "range>3.5": "plain",
        "range<4": "inf",
        "mean>0.5": "plain inf",
        "mean<1": "",
        "std>1.9": "plain",
        "std<2": "inf",
    }.items(),
)
def test_condition_agrees_on_single_health_and_columns(text, expected):
    condition = parse_condition(text)
    columns = dict(zip(health.FIELDS, np.array(list(SAMPLES.values())).T, strict=True))
    assert [name for name, sample in SAMPLES.items() if condition.is_met(sample)] == expected.split()
    assert condition.compute_mask(columns).tolist() == [name in expected.split() for name in SAMPLES]


def test_case_and_whitespace_are_significant_only_in_the_pattern():
    condition = parse_condition("  MAX > 1E3\tIN  ^Dense in \n")
    assert condition.text == "max>1000 in ^Dense in"
    assert condition.covers_tensor("Dense in:0")
    assert not condition.covers_tensor("dense in:0")
    assert parse_condition(" Harm ").is_run_check


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "unknown condition"),
        ("median>1", "unknown condition"),
        ("max", "needs > or <"),
        ("max>=1", "not >="),
        ("max>1,5", "finite number"),
        ("max>nan", "finite number"),
        ("nan in", "needs a pattern"),
        ("nan in (", "not a regular expression"),
        ("harm in x", "no pattern"),
        ("nan in " + "x" * 5000, "at most"),
    ],
    ids=lambda text: text[:20],
)
def test_syntax_error_names_its_cause(text, cause):
    with pytest.raises(UserError, match=cause):
        parse_condition(text)


TOKENS = st.sampled_from(["max", "std", "nan", ">", "<", " ", " in ", "1", "e9", "-", ".", "("])


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(TOKENS | st.text(max_size=2), max_size=6).map("".join))
def test_any_text_is_rejected_or_has_a_stable_canonical_form(text):
    condition = None
    with contextlib.suppress(UserError):
        condition = parse_condition(text)
    assert condition is None or parse_condition(condition.text) == condition


def test_run_check_names_equal_the_registry_keys():
    assert set(RUN_CHECK_NAMES) == set(CHECKS)
