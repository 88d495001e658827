import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfdbg_broker.common import limits
from tfdbg_broker.control.commands import apply_command, validate_command
from tfdbg_broker.control.policy_file import PolicyFile
from tfdbg_broker.errors import UserError
from tfdbg_broker.policy.resolver import RuleResolver, compile_selector
from tfdbg_broker.policy.unmatched import find_unmatched_breakpoints
from tfdbg_broker.proto import control
from tfdbg_broker.proto.control import Policy, Rule, Selector

TENSORS = {"a/x:0": "Add", "a/y:0": "Mul", "ab/x:0": "Add", "b:1": "Mul"}
TEXTS = {"pattern": ["", "x", "^a"], "tensor": ["a/x:0", "b"], "scope": ["a", "ab/"], "op": ["add", "Mul"]}
selectors = st.one_of(
    st.builds(Selector, st.just(by), st.lists(st.sampled_from(texts), min_size=1, max_size=2).map(tuple))
    for by, texts in TEXTS.items()
)
keeps = st.sampled_from([None, "nothing", "health", "values"])
rules = st.builds(Rule, selectors, keeps, st.sampled_from([None, True, False]), st.sampled_from([None, "r1"]))


@given(st.lists(rules, max_size=8), st.sampled_from(["r1", "r2"]))
def test_last_rule_applies_after_overridden_rules_are_removed(added_rules, recording):
    policy = Policy()
    for rule in added_rules:
        policy = apply_command(policy, control.AddRulesCommand((rule,)))
    for tensor, op in TENSORS.items():
        keep, pause = "nothing", False
        for rule in added_rules:
            if rule.recording in (None, recording) and compile_selector(rule.select)(tensor, op):
                keep, pause = rule.keep or keep, pause if rule.pause is None else rule.pause
        assert RuleResolver(policy, recording).resolve(tensor, op) == (keep, pause)


def test_toggling_a_breakpoint_keeps_one_rule():
    policy = Policy()
    for toggle_index in range(100):
        policy = apply_command(
            policy, control.AddRulesCommand((Rule(Selector("tensor", ("x",)), None, toggle_index % 2 == 0),))
        )
    assert len(policy.rules) == 1


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        (Selector("scope", (" a/ ",)), ["a/x:0", "a/y:0"]),
        (Selector("tensor", ("b", "a/y:0")), ["a/y:0", "b:1"]),
        (Selector("op", (" MUL",)), ["a/y:0", "b:1"]),
        (Selector("pattern", (" ^ab? ",)), ["a/x:0", "a/y:0", "ab/x:0"]),
    ],
)
def test_selector_normalizes_its_texts(selector, expected):
    assert [tensor for tensor, op in TENSORS.items() if compile_selector(selector)(tensor, op)] == expected


def build_watch_command(*patterns):
    return control.AddRulesCommand((Rule(Selector("pattern", patterns), "values"),))


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (build_watch_command("*.kernel"), r"write \.\* for any text"),
        (build_watch_command("(dense"), "not a regular expression"),
        (build_watch_command("x" * (limits.PATTERN_CHARS + 1)), "limit"),
        (build_watch_command(*map(str, range(limits.PATTERNS + 1))), "limit"),
        (build_watch_command(), "at least one"),
        (control.AddConditionCommand("maximum>1"), "unknown condition"),
        (control.ResumeCommand("stop", runs=0), "between 1 and"),
        (control.ResumeCommand("stop", until=("max",)), "needs > or <"),
    ],
)
def test_invalid_command_raises_with_its_cause(command, cause):
    with pytest.raises(UserError, match=cause):
        validate_command(command)


def test_catastrophic_backtracking_pattern_terminates():
    assert not compile_selector(Selector("pattern", ("(a+)+$",)))("a" * 4000 + "!", "")


def test_policy_file_is_restored_only_under_the_same_flags(tmp_path):
    path, changed_policy = str(tmp_path / "policy.json"), Policy(conditions=("nan",))
    PolicyFile(path, Policy()).save(changed_policy)
    assert PolicyFile(path, Policy()).load() == changed_policy
    assert PolicyFile(path, Policy(conditions=("inf",))).load() == Policy(conditions=("inf",))


def run_watch_clear_cycles(policy, cycle_count):
    for index in range(cycle_count):
        selector = Selector("pattern", (f"^layer{index}/",))
        for rule in (Rule(selector, "values"), Rule(selector, "nothing", False)):
            policy = apply_command(policy, control.AddRulesCommand((rule,)))
    return policy


def test_watch_clear_cycles_stay_below_the_pattern_limit():
    policy = run_watch_clear_cycles(Policy(), 6 * limits.PATTERNS)
    assert len(policy.rules) <= limits.PATTERNS
    assert RuleResolver(policy, "r1").resolve("layer7/x:0", "Add") == ("nothing", False)


def test_clearing_rules_override_earlier_watches_and_permit_new_ones():
    policy = run_watch_clear_cycles(apply_command(Policy(), build_watch_command("")), limits.PATTERNS + 1)
    resolver = RuleResolver(apply_command(policy, build_watch_command("^layer1/")), "r1")
    keeps = [resolver.resolve(tensor, "Add")[0] for tensor in ("layer0/x:0", "layer1/x:0", "other:0")]
    assert keeps == ["nothing", "values", "values"]


def test_unmatched_breakpoints_exclude_matching_and_cleared_texts():
    added_rules = [
        Rule(Selector("pattern", ("^a/", "^typo", "^cleared")), pause=True),
        Rule(Selector("op", ("mul", "Conv")), pause=True),
        Rule(Selector("scope", ("watch_only",)), "values"),
        Rule(Selector("pattern", ("^cleared",)), pause=False),
    ]
    assert find_unmatched_breakpoints(added_rules, TENSORS.items()) == ["^typo", "Conv"]
    clear_all = Rule(Selector("pattern", ("",)), pause=False)
    assert find_unmatched_breakpoints([*added_rules, clear_all], TENSORS.items()) == []
