"""Generates node names that are the same in every run.

An op is identified by its call stack, its scope, its type and the number of earlier ops in the run with the
same three. A branch that is taken only in some runs therefore shifts no other name.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import takewhile

from tfdbg_broker.probe.core.graph.call_stacks import CallStack
from tfdbg_broker.probe.core.graph.scopes import join
from tfdbg_broker.proto.events import Frame

type _ExactKey = tuple[CallStack, str, str]
type _SimilarityKey = tuple[Frame | None, str, str]


class NodeNamer:
    """Allocates the node names of one recording."""

    def __init__(self) -> None:
        # Where the run began. Code that is called from a new origin reuses the names that it had before.
        self.origin: CallStack | None = None
        self.is_origin_marked = False  # `origin` is the call of `probe.run`, not the run's first op
        self._reserved_names: set[str] = set()
        self._suffixes: defaultdict[str, int] = defaultdict(int)
        self._names_by_key: defaultdict[_ExactKey, list[str]] = defaultdict(list)
        # Each name with the origin of the run that created it.
        self._similar_names: defaultdict[_SimilarityKey, list[tuple[str, CallStack]]] = defaultdict(list)
        self._used_names: set[str] = set()  # this and the next two are per run
        self._counts: dict[_ExactKey, int] = {}
        self._candidates: dict[_SimilarityKey, Iterator[tuple[str, CallStack]]] = {}

    def assign_name(self, call_stack: CallStack, scope: str, base_name: str) -> str:
        """Return `scope`/`base_name` for an op at `call_stack`, with a suffix that is unique in the run."""
        if self.origin is None:
            self.origin = call_stack
        key = (call_stack, scope, base_name)
        names, count = self._names_by_key[key], self._counts.get(key, 0)
        while count < len(names) and names[count] in self._used_names:
            count += 1
        if count == len(names):
            names.append(self._adopt_or_create_name(key, self.origin))
        self._counts[key] = count + 1
        self._used_names.add(names[count])
        return names[count]

    def reserve_name(self, requested_name: str) -> str:
        """Return `requested_name`, with a suffix if it is taken, and reserve it permanently."""
        name = requested_name
        while name in self._reserved_names:
            self._suffixes[requested_name] += 1
            name = f"{requested_name}_{self._suffixes[requested_name]}"
        self._reserved_names.add(name)
        return name

    def reuse_name(self, call_stack: CallStack, name: str) -> bool:
        """Claim `name` from an earlier run at `call_stack`. Return False if this run has used it."""
        if name in self._used_names:
            return False
        self.origin = self.origin or call_stack
        self._used_names.add(name)
        return True

    def reuse_names(self, call_stack: CallStack, names: Collection[str]) -> bool:
        """Claim `names` from an earlier run at `call_stack`. Return False if this run has used any."""
        if not self._used_names.isdisjoint(names):
            return False
        self.origin = self.origin or call_stack
        self._used_names.update(names)
        return True

    def end_run(self) -> None:
        """Make all names available to the next run."""
        self.origin, self.is_origin_marked = None, False
        self._used_names.clear()
        self._counts.clear()
        self._candidates.clear()

    def _adopt_or_create_name(self, key: _ExactKey, origin: CallStack) -> str:
        """Return an unused name that a similar op had under another origin than `origin`, or a new name.

        `key` has the call stack, scope and base name of the op to name.
        """
        call_stack, scope, base_name = key
        # A line that starts the run by calling `fit` or a model does not identify the op.
        is_entry_line = call_stack.user_frame in origin.frames and (
            self.is_origin_marked or _is_in_layer(call_stack)
        )
        similarity_key = (None if is_entry_line else call_stack.user_frame, scope, base_name)
        similar_names = self._similar_names[similarity_key]
        for name, name_origin in self._candidates.setdefault(similarity_key, iter(similar_names)):
            if name_origin is not origin and name not in self._used_names:
                return name
        name = self.reserve_name(join(scope, base_name))
        similar_names.append((name, origin))
        return name


def _is_in_layer(call_stack: CallStack) -> bool:
    library_frames = takewhile(lambda frame: not frame.user, reversed(call_stack.frames))
    return any(frame.function in ("__call__", "_call_impl") for frame in library_frames)
