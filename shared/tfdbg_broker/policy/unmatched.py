"""Finds the selectors that match no tensor, which are usually typing errors."""

from collections.abc import Collection, Iterable

from tfdbg_broker.policy.resolver import compile_selector
from tfdbg_broker.proto.control import Rule, Selector

_MATCH_ALL = Selector("pattern", ("",))


def split_selector(selector: Selector) -> list[Selector]:
    """Return one selector for each text of `selector`."""
    return [Selector(selector.by, (text,)) for text in selector.texts]


def find_unmatched_selectors(
    selectors: Iterable[Selector], tensors: Collection[tuple[str, str]]
) -> list[Selector]:
    """Return the `selectors` that match none of `tensors`, which are pairs of tensor name and op type."""
    names = {name for name, _ in tensors}
    unmatched = []
    for selector in selectors:
        if names.isdisjoint(selector.texts):  # avoids a scan for each node that is selected by name
            is_selected = compile_selector(selector)
            if not any(is_selected(name, op) for name, op in tensors):
                unmatched.append(selector)
    return unmatched


def find_unmatched_breakpoints(rules: Iterable[Rule], tensors: Collection[tuple[str, str]]) -> list[str]:
    """Return the texts of the breakpoints in `rules` that are not cleared and match none of `tensors`."""
    breakpoints: dict[tuple[Selector, str | None], None] = {}  # an ordered set of selector and recording
    for rule in rules:
        if rule.pause is False and rule.select == _MATCH_ALL:
            breakpoints = {key: None for key in breakpoints if rule.recording not in (None, key[1])}
        for selector in split_selector(rule.select):
            if rule.pause:
                breakpoints[selector, rule.recording] = None
            elif rule.pause is False:
                breakpoints.pop((selector, rule.recording), None)
    unmatched = find_unmatched_selectors((selector for selector, _ in breakpoints), tensors)
    return list(dict.fromkeys(selector.texts[0] for selector in unmatched))
