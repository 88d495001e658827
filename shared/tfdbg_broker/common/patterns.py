"""Users' patterns for names. RE2 runs in linear time, so no pattern can stall a service."""

import difflib
import heapq
import re
from collections.abc import Iterable
from functools import lru_cache

import re2

from tfdbg_broker.common import limits
from tfdbg_broker.errors import UserError

_DIGITS = re.compile(r"([0-9]{1,18})")
_WORD = re.compile(r"[^\W_]+")


class Pattern:
    """A compiled regular expression. Raises `UserError` if `text` is invalid or too long."""

    def __init__(self, text: str) -> None:
        if len(text) > limits.PATTERN_CHARS:
            raise UserError(f"the pattern has {len(text)} characters; the limit is {limits.PATTERN_CHARS}")
        options = re2.Options()
        options.log_errors = False
        options.never_capture = True
        self.text = text.strip()
        try:
            self._compiled = re2.compile(self.text.encode(errors="replace"), options)
        except re2.error as error:
            cause = error.args[0].decode(errors="replace")
            hint = "; write .* for any text" if self.text.startswith("*") else ""
            raise UserError(f"{self.text!r} is not a regular expression ({cause}){hint}") from None

    def search(self, name: str) -> bool:
        """Return whether the pattern occurs in `name`. An empty pattern matches every name."""
        return not self.text or self._compiled.search(name.encode(errors="replace")) is not None


@lru_cache(maxsize=256)
def compile_pattern(text: str) -> Pattern:
    """Return the `Pattern` for `text`, from a cache."""
    return Pattern(text)


def get_natural_sort_key(name: str) -> list[str | int]:
    """Return a key for `name` that sorts `block2` before `block10`."""
    return [int(part) if index % 2 else part.casefold() for index, part in enumerate(_DIGITS.split(name))]


def find_similar_names(text: str, names: Iterable[str], count: int = 3) -> list[str]:
    """Return up to `count` of `names` that resemble `text`, a name or pattern that matched nothing."""
    query = "/".join(_WORD.findall(text.casefold()))[:200]
    bigrams = {query[index : index + 2] for index in range(len(query) - 1)}

    def count_shared_bigrams(name: str) -> tuple[int, int]:
        folded = name.casefold()
        return sum(bigram in folded for bigram in bigrams), -len(name)

    def compute_similarity(name: str) -> float:
        folded = name.casefold()
        parts = [folded, *folded.replace(":", "/").split("/")]
        return max(difflib.SequenceMatcher(None, query, part).ratio() for part in parts)

    # difflib is too slow for every name of a large graph, so a cheap measure selects candidates first.
    scored = [
        (compute_similarity(name), name) for name in heapq.nlargest(50, names, key=count_shared_bigrams)
    ]
    return [name for score, name in sorted(scored, key=lambda pair: -pair[0])[:count] if score >= 0.5]
