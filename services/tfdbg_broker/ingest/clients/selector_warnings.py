"""Warnings about patterns and names that select nothing in any graph received so far."""

from collections.abc import Iterator

from tfdbg_broker.common.patterns import find_similar_names
from tfdbg_broker.health.conditions import parse_condition
from tfdbg_broker.ingest.clients.session import ClientSession
from tfdbg_broker.policy.unmatched import find_unmatched_selectors
from tfdbg_broker.proto.control import Policy, Selector

_MAX_CHECKED = 20  # the number of most recent rules that are checked, and of the texts of each


class SelectorWarnings:
    """Builds the warnings, and caches each result until the clients' graphs change."""

    def __init__(self) -> None:
        self._tensor_counts: list[tuple[str, int]] = []  # with the recording id; the key of the cache
        self._matched: set[Selector] = set()
        self._warnings: dict[Selector, str] = {}

    def get_warnings(self, policy: Policy, clients: list[ClientSession]) -> tuple[str, ...]:
        """Return a warning for each selector of `policy` that matches no tensor of the live `clients`.

        If none is live, the last of `clients` is used.
        """
        clients = [client for client in clients if client.outcome is None] or clients[-1:]
        tensor_counts = [(client.recording, len(client.tensors)) for client in clients if client.tensors]
        if tensor_counts != self._tensor_counts:
            if dict(tensor_counts).keys() != dict(self._tensor_counts).keys():
                self._matched.clear()
            self._tensor_counts, self._warnings = tensor_counts, {}
        selectors = list(dict.fromkeys(_iter_selectors(policy, clients))) if tensor_counts else []
        unchecked = [key for key in selectors if key not in self._matched and key not in self._warnings]
        if unchecked:
            tensors = [(name, op) for client in clients for name, (op, _) in client.tensors.items()]
            for selector in find_unmatched_selectors(unchecked, tensors):
                self._warnings[selector] = _format_warning(selector, tensors)
            self._matched.update(selector for selector in unchecked if selector not in self._warnings)
        return tuple(self._warnings[selector] for selector in selectors if selector in self._warnings)


def _format_warning(selector: Selector, tensors: list[tuple[str, str]]) -> str:
    text = selector.texts[0]
    similar = find_similar_names(text, {op if selector.by == "op" else name for name, op in tensors})
    hint = f" Did you mean {', '.join(similar)}?" if similar else ""
    return f"The {selector.by} '{text[:200]}' matches no tensor so far.{hint}"


def _iter_selectors(policy: Policy, clients: list[ClientSession]) -> Iterator[Selector]:
    """Yield a selector for each text that `policy` or a resume target of `clients` selects by."""
    targets = [client.stop_controller.target for client in clients]
    rules = [rule for rule in policy.rules[-_MAX_CHECKED:] if rule.pause or rule.keep in ("health", "values")]
    for selector in [rule.select for rule in rules] + [target.to for target in targets if target.to]:
        yield from (Selector(selector.by, (text,)) for text in selector.texts[:_MAX_CHECKED] if text)
    for text in (*policy.conditions, *(text for target in targets for text in target.until)):
        if pattern := parse_condition(text).pattern:
            yield Selector("pattern", (pattern,))
