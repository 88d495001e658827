"""Resolves a policy's rules for one tensor."""

from collections import defaultdict
from collections.abc import Callable

from tfdbg_broker.common.patterns import compile_pattern
from tfdbg_broker.common.tensors import get_node_name
from tfdbg_broker.proto.control import Keep, Policy, Rule, Selector

TensorPredicate = Callable[[str, str], bool]


def compile_selector(selector: Selector) -> TensorPredicate:
    """Compile `selector` to a predicate on a tensor's name and op type.

    Raise a UserError if a pattern is invalid.
    """
    texts = [text.strip() for text in selector.texts]
    match selector.by:
        case "pattern":
            patterns = [compile_pattern(text) for text in texts]
            return lambda tensor, op: any(pattern.search(tensor) for pattern in patterns)
        case "tensor":
            names = frozenset(texts)
            return lambda tensor, op: tensor in names or get_node_name(tensor) in names
        case "scope":
            # PyTorch's parameters are named with dots, as in "fc1.weight".
            scopes = [text.strip("/") for text in texts]
            prefixes = tuple(scope + separator if scope else "" for scope in scopes for separator in "/.:")
            return lambda tensor, op: tensor.startswith(prefixes)
        case "op":
            ops = frozenset(text.casefold() for text in texts)
            # oneDNN changes op types at run time: MatMul runs as _MklMatMul.
            return lambda tensor, op: (
                op.casefold() in ops or op.removeprefix("_Mkl").removeprefix("Native").casefold() in ops
            )


def is_clearing_rule(rule: Rule) -> bool:
    """Return whether `rule` only removes watches and breakpoints."""
    return rule.keep in (None, "nothing") and not rule.pause


class RuleResolver:
    """The rules of `policy` that apply to `recording`, with a cache of their results."""

    def __init__(self, policy: Policy, recording: str | None) -> None:
        self.rules: list[Rule] = [rule for rule in policy.rules if rule.recording in (None, recording)]
        # Each click in the page adds a rule by name, so those are indexed instead of scanned.
        self._indices_by_name: defaultdict[str, list[int]] = defaultdict(list)
        self._predicates: list[tuple[int, TensorPredicate]] = []
        # A rule that only clears is tested only where it changes the result, so many of them cost little.
        self._clearing_predicates: list[tuple[int, TensorPredicate]] = []
        self._cache: dict[tuple[str, str, Keep], tuple[Keep, bool]] = {}
        for index, rule in enumerate(self.rules):
            if rule.select.by == "tensor":
                for name in rule.select.texts:
                    self._indices_by_name[name.strip()].append(index)
            elif is_clearing_rule(rule):
                self._clearing_predicates.append((index, compile_selector(rule.select)))
            else:
                self._predicates.append((index, compile_selector(rule.select)))

    def resolve(self, tensor: str, op: str, default: Keep = "nothing") -> tuple[Keep, bool]:
        """Return what to keep of `tensor`, whose op type is `op`, and whether it has a breakpoint.

        `default` applies if no rule sets `keep`.
        """
        return self._cache.get((tensor, op, default)) or self._apply_rules(tensor, op, default)

    def _apply_rules(self, tensor: str, op: str, default: Keep) -> tuple[Keep, bool]:
        indices = [index for index, is_selected in self._predicates if is_selected(tensor, op)]
        indices += [
            *self._indices_by_name.get(tensor, ()),
            *self._indices_by_name.get(get_node_name(tensor), ()),
        ]
        if indices or default != "nothing":
            indices += [index for index, is_selected in self._clearing_predicates if is_selected(tensor, op)]
        keep, pause = default, False
        for index in sorted(indices):
            rule = self.rules[index]
            keep = rule.keep or keep
            pause = pause if rule.pause is None else rule.pause
        self._cache[tensor, op, default] = keep, pause
        return keep, pause
