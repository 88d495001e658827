"""Validates commands, and computes the policy that results from them. It does no I/O."""

from collections import defaultdict

from msgspec.structs import replace

from tfdbg_broker.common import limits
from tfdbg_broker.errors import UserError
from tfdbg_broker.health.conditions import parse_condition
from tfdbg_broker.policy.resolver import compile_selector, is_clearing_rule
from tfdbg_broker.proto import control
from tfdbg_broker.proto.control import Command, Policy, Rule, Selector

_CLEARED_PATTERN_LIMIT = 5 * limits.PATTERNS


def validate_command(command: Command) -> Command:
    """Return `command` with its conditions in canonical form, or raise a UserError if it is invalid."""
    match command:
        case control.AddRulesCommand():
            for rule in command.rules:
                _validate_selector(rule.select)
                if rule.keep is None and rule.pause is None:
                    raise UserError("a rule has to set `keep` or `pause`")
        case control.AddConditionCommand() | control.RemoveConditionCommand():
            return replace(command, condition=parse_condition(command.condition).text)
        case control.ResumeCommand():
            if command.runs is not None and not 1 <= command.runs <= limits.RUNS_AHEAD:
                raise UserError(f"runs has to be between 1 and {limits.RUNS_AHEAD:,}, not {command.runs:,}")
            if len(command.until) > limits.CONDITIONS:
                raise UserError(f"the limit is {limits.CONDITIONS} conditions at once")
            if command.to:
                _validate_selector(command.to)
            return replace(command, until=tuple(parse_condition(text).text for text in command.until))
    return command


def apply_command(policy: Policy, command: Command) -> Policy:
    """Return `policy` as changed by the validated `command`, or raise a UserError if it exceeds a limit."""
    match command:
        case control.AddRulesCommand():
            rules = _remove_overridden_rules((*policy.rules, *command.rules))
            rules = _evict_clearing_rules(rules)
            if (
                len(rules) > limits.RULES
                or _count_patterns(rules, clearing=False) > limits.PATTERNS
                or _count_patterns(rules, clearing=True) > _CLEARED_PATTERN_LIMIT
            ):
                raise UserError(
                    f"the limit is {limits.RULES:,} rules, with {limits.PATTERNS:,} patterns that watch and "
                    f"{_CLEARED_PATTERN_LIMIT:,} that clear: clear everything, and choose by scope or with "
                    "fewer patterns"
                )
            return replace(policy, rules=rules)
        case control.AddConditionCommand() if command.condition not in policy.conditions:
            if len(policy.conditions) >= limits.CONDITIONS:
                raise UserError(f"the limit is {limits.CONDITIONS} conditions at once")
            return replace(policy, conditions=(*policy.conditions, command.condition))
        case control.RemoveConditionCommand():
            return replace(
                policy, conditions=tuple(text for text in policy.conditions if text != command.condition)
            )
        case control.HealthOnlyCommand():
            return replace(policy, health_only=command.on)
    return policy


def _validate_selector(selector: Selector) -> None:
    if not selector.texts:
        raise UserError("name at least one tensor, scope, op or pattern")
    max_texts = limits.PATTERNS if selector.by == "pattern" else limits.GRAPH_NODES
    if len(selector.texts) > max_texts or max(map(len, selector.texts)) > limits.PATTERN_CHARS:
        raise UserError(f"the limit is {max_texts:,} texts of {limits.PATTERN_CHARS:,} characters each")
    compile_selector(selector)


def _count_patterns(rules: tuple[Rule, ...], *, clearing: bool) -> int:
    """Count the patterns of those `rules` that clear (`clearing`), or of those that watch or pause."""
    selected_rules = (
        rule for rule in rules if rule.select.by == "pattern" and is_clearing_rule(rule) == clearing
    )
    return sum(len(rule.select.texts) for rule in selected_rules)


def _evict_clearing_rules(rules: tuple[Rule, ...]) -> tuple[Rule, ...]:
    """Drop the oldest of `rules` while a limit is exceeded and they precede every watch and breakpoint.

    Such a rule overrides no other. It only discards the ungated tensors of a stock client, which is why
    recent ones stay.
    """
    pattern_count, start = _count_patterns(rules, clearing=True), 0
    while (
        (pattern_count > limits.PATTERNS or len(rules) - start > limits.RULES)
        and start < len(rules) - 1
        and is_clearing_rule(rules[start])
    ):
        pattern_count -= _count_patterns(rules[start : start + 1], clearing=True)
        start += 1
    return rules[start:]


def _remove_overridden_rules(rules: tuple[Rule, ...]) -> tuple[Rule, ...]:
    """Remove the texts of `rules` that later rules override, so that toggling never fills the policy."""
    # The texts of the later rules, by recording, field and selector kind.
    overriding_texts: defaultdict[tuple[str | None, str, str], set[str]] = defaultdict(set)
    remaining_rules = []
    for rule in reversed(rules):
        by = rule.select.by
        fields = [field for field in ("keep", "pause") if getattr(rule, field) is not None]
        effective_texts: set[str] = set()
        for field in fields:
            if not any(
                "" in overriding_texts[recording, field, "pattern"] for recording in (None, rule.recording)
            ):
                effective_texts |= (
                    set(rule.select.texts)
                    - overriding_texts[None, field, by]
                    - overriding_texts[rule.recording, field, by]
                )
            overriding_texts[rule.recording, field, by].update(rule.select.texts)
        if effective_texts:
            texts = tuple(text for text in rule.select.texts if text in effective_texts)
            remaining_rules.append(replace(rule, select=Selector(by, texts)))
    return tuple(reversed(remaining_rules))
