"""The public view of one recording: lookup by tensor name, search by condition, and refresh."""

import threading
import unicodedata
from collections.abc import Collection, Iterator

from tfdbg_broker.common.patterns import find_similar_names
from tfdbg_broker.common.tensors import get_node_name
from tfdbg_broker.errors import UserError
from tfdbg_broker.health.conditions import Condition, parse_condition
from tfdbg_broker.store.errors import BadIndex, UnknownTensor
from tfdbg_broker.store.format.schema import Watch
from tfdbg_broker.store.io.local_storage import StorageBackend
from tfdbg_broker.store.reader import queries, reprs
from tfdbg_broker.store.reader.recording_cache import CommitState, RecordingCache
from tfdbg_broker.store.reader.snapshot import RecordingSnapshot
from tfdbg_broker.store.reader.timeline import Timeline


class RecordingLoader:
    """Loads the latest `Recording` of `recording_id`, and reuses it until its commit or status changes."""

    def __init__(self, backend: StorageBackend, recording_id: str) -> None:
        self.cache = RecordingCache(backend, recording_id)
        self._latest: Recording | None = None
        self._lock = threading.Lock()

    def load_latest(self) -> "Recording | None":
        """Return the latest snapshot, or None if the recording was deleted or has no commit yet."""
        with self._lock:
            commit = self.cache.load_latest_commit()
            if commit is None:
                return None
            if self._latest is None or self._latest.commit is not commit:
                self._latest = Recording(self, commit)
            return self._latest


class Recording(RecordingSnapshot):
    """An immutable snapshot of a recording. `refreshed()` returns a later one, which compares equal."""

    def __init__(self, loader: RecordingLoader, commit: CommitState) -> None:
        super().__init__(loader.cache, commit)
        self._loader = loader

    def refreshed(self) -> "Recording":
        """Return the latest snapshot of this recording."""
        latest = self._loader.load_latest()
        if latest is None:
            raise self._build_deletion_error()
        return latest

    def get_watch_timeline(self, watch: int) -> Timeline:
        """Return the timeline of the watch whose id is `watch`."""
        if not 0 <= watch < self.watch_count:
            raise BadIndex(f"there is no watch {watch}: the recording has {self.watch_count:,}")
        return Timeline(self, self.catalog.watches[watch])

    def timeline(self, tensor: str, device: str | None = None, debug_op: str | None = None) -> Timeline:
        """Return the timeline of `tensor`, whose `:0` suffix is optional.

        `device` and `debug_op` select among several watches by any substring of their names. The default
        debug op is the one that has the values.
        """
        watches = self._resolve_watches(tensor)
        if not watches:
            raise self._build_unknown_tensor_error(tensor)
        tensor = watches[0].tensor
        if debug_op is not None:
            watches = _filter_watches(watches, "debug_op", debug_op)
        if device is not None:
            watches = _filter_watches(watches, "device", device)
        if len(devices := dict.fromkeys(watch.device for watch in watches)) > 1:
            raise UserError(f"{tensor} is on several devices, so specify one: {', '.join(devices)}")
        return Timeline(self, min(watches, key=lambda watch: watch.debug_op != "DebugIdentity"))

    def find(
        self,
        condition: str | Condition,
        start: int = 0,
        stop: int | None = None,
        backwards: bool = False,
        watches: Collection[int] | None = None,
    ) -> int | None:
        """Return the first row from `start` to `stop` whose health meets `condition`, or None.

        `backwards` returns the last such row. `watches` restricts the search to those watch ids.
        """
        if isinstance(condition, str):
            condition = parse_condition(condition)
        if condition.is_run_check:
            raise UserError(
                f"{condition.text} is a property of a run, not of an entry: `tfdbg-broker explain` finds it"
            )
        if condition.pattern is not None:
            candidates = range(self.watch_count) if watches is None else watches
            watches = [watch for watch in candidates if condition.covers_tensor(self.watches[watch].tensor)]
        return queries.find_row(
            self, condition=condition, watches=watches, start=start, stop=stop, backwards=backwards
        )

    def _resolve_watches(self, tensor: str) -> list[Watch]:
        """Return the watches of `tensor`, tolerating whitespace, Unicode normalization and a missing slot."""
        spellings = [tensor, *(unicodedata.normalize(form, tensor.strip()) for form in ("NFC", "NFD"))]
        candidates = (self.get_watches(name + slot) for name in spellings for slot in ("", ":0"))
        return next(filter(None, candidates), [])

    def _build_unknown_tensor_error(self, tensor: str) -> UnknownTensor:
        name = tensor.strip()[:200]
        node = get_node_name(name)
        if node in self.graph.nodes and node not in map(get_node_name, self.tensors):
            return UnknownTensor(f"{name} is in the graph of recording {self.id}, but was not watched")
        similar = find_similar_names(name, self.tensors)
        hint = f"Near names: {', '.join(similar)}" if similar else "`tfdbg-broker ls` lists its tensors"
        return UnknownTensor(f"recording {self.id} has no tensor {name!r}. {hint}")

    def __getitem__(self, tensor: str) -> Timeline:
        if not isinstance(tensor, str):
            raise UnknownTensor(
                f"a recording is indexed by tensor name, not by {tensor!r}: see its `tensors`"
            )
        return self.timeline(tensor)

    def __contains__(self, tensor: object) -> bool:
        return isinstance(tensor, str) and bool(self._resolve_watches(tensor))

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recording) and self._get_identity() == other._get_identity()

    def __hash__(self) -> int:
        return hash(self._get_identity())

    def _get_identity(self) -> tuple[str, str]:
        return self.cache.chunks.backend.location, self.id

    def _ipython_key_completions_(self) -> list[str]:
        return self.tensors

    def __repr__(self) -> str:
        return reprs.render_text(reprs.describe_recording(self))

    def _repr_html_(self) -> str:
        return reprs.render_html(reprs.describe_recording(self, with_table=True))


def _filter_watches(watches: list[Watch], field: str, text: str) -> list[Watch]:
    """Return the `watches` whose `field` equals `text`, or failing that, contains it in any case."""
    choices = dict.fromkeys(getattr(watch, field) for watch in watches)
    substring = text.strip().lower()
    matches = [text] if text in choices else [choice for choice in choices if substring in choice.lower()]
    if not matches:
        names = ", ".join(map(repr, choices))
        raise UnknownTensor(f"{watches[0].tensor} has no {field.replace('_', ' ')} {text!r}: it has {names}")
    return [watch for watch in watches if getattr(watch, field) in matches]
