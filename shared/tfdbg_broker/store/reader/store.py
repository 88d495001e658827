"""Opens a store, and finds its recordings by id, position or label."""

import os
import threading
import unicodedata
from contextlib import suppress
from numbers import Integral
from typing import Any

from tfdbg_broker.errors import UserError
from tfdbg_broker.store.format import schema, zarr_metadata
from tfdbg_broker.store.format.versions import FORMAT_KEY
from tfdbg_broker.store.io import fork_state  # noqa: F401  (registers its fork handler)
from tfdbg_broker.store.io.local_storage import LocalStorage, StorageBackend, read_metadata
from tfdbg_broker.store.reader import reprs
from tfdbg_broker.store.reader.recording import Recording, RecordingLoader

Location = str | os.PathLike[str]

_LISTED_MATCH_COUNT = 5


def open_store(location: Location = "tfdbg-store", storage_options: dict[str, Any] | None = None) -> "Store":
    """Open the store at `location`, a directory or an object-store URL, for reading.

    That is safe while a broker writes it. `storage_options` are passed to obstore, in addition to what it
    reads from the environment.
    """
    text = os.fspath(location)
    scheme, separator, remainder = text.strip().partition("://")
    if separator and scheme.isalnum() and scheme.lower() != "file":
        from tfdbg_broker.store.io.object_storage import ObjectStorage

        return Store(ObjectStorage(f"{scheme.lower()}://{remainder}", storage_options))
    if separator and scheme.lower() == "file":
        from urllib.parse import unquote

        text = unquote(remainder).removeprefix("localhost")
    return Store(LocalStorage(os.path.expanduser(text if os.path.exists(text) else text.strip())))


def check_store_root(backend: StorageBackend) -> None:
    """Raise a UserError unless `backend` is at the root of a store that this release reads."""
    metadata = read_metadata(backend, schema.METADATA)
    if metadata is None or FORMAT_KEY not in (attributes := _parse_root_attributes(metadata, backend)):
        if backend.is_local and not os.path.exists(backend.location):
            raise UserError(f"there is no store at {backend.location}: no such directory")
        raise UserError(
            f"{backend.location} is not a store: its {schema.METADATA} is missing or has no {FORMAT_KEY}. "
            "Pass the directory that was given to `up --store`"
        )
    if "opened" in attributes:
        raise UserError(f"{backend.location} is a recording: pass its store, which is two directories up")


def _parse_root_attributes(metadata: bytes, backend: StorageBackend) -> dict[str, Any]:
    return zarr_metadata.parse_attributes(metadata, f"the store {backend.location}")


def _describe_ambiguous_label(label: str, ids_by_position: dict[int, str]) -> str:
    newest = list(ids_by_position.items())[::-1][:_LISTED_MATCH_COUNT]
    choices = ", ".join(f"{position} ({recording_id})" for position, recording_id in newest)
    return (
        f"{len(ids_by_position):,} recordings have the label {label[:100]!r}: pass a position or an id. "
        f"Newest first: {choices}{', ...' if len(newest) < len(ids_by_position) else ''}"
    )


class Store:
    """Read access to the recordings of one store."""

    def __init__(self, backend: StorageBackend) -> None:
        check_store_root(backend)
        self.backend = backend
        self.location = backend.location
        self._loaders: dict[str, RecordingLoader] = {}
        self._lock = threading.Lock()

    @property
    def recordings(self) -> list[Recording]:
        """The latest snapshot of each recording, oldest first, except those in `unreadable`."""
        return [result for result in self._load_all().values() if isinstance(result, Recording)]

    @property
    def unreadable(self) -> dict[str, str]:
        """The error message of each recording that cannot be read, by id."""
        return {
            recording_id: str(result)
            for recording_id, result in self._load_all().items()
            if isinstance(result, UserError)
        }

    def recording(self, key: str | int | None = None) -> Recording:
        """Return the recording whose id, position, id prefix or label is `key`, tried in that order.

        The default is the newest recording.
        """
        recording = self._load_recording(key) if isinstance(key, str) and key in self._loaders else None
        recording = recording or self._load_recording(self.resolve_id(key))
        if recording is None:
            raise UserError(f"recording {key} has just been deleted from {self.location}")
        return recording

    def resolve_id(self, key: str | int | None) -> str:
        """Return the id that `recording` selects for `key`, even if that recording cannot be read."""
        text = "" if key is None else str(int(key) if isinstance(key, Integral) else key).strip()
        ids = self.list_ids()
        if text in ids:
            return text
        if not text:
            for recording_id in reversed(ids):
                with suppress(UserError):
                    if self._load_recording(recording_id) is None:
                        continue
                return recording_id
        elif text.isascii() and text.removeprefix("-").isdigit() and len(text) < 8:
            recordings = self.recordings
            if -len(recordings) <= int(text) < len(recordings):
                return recordings[int(text)].id
        elif (
            len(matches := [recording_id for recording_id in ids if recording_id.startswith(text.lower())])
            == 1
        ):
            return matches[0]
        elif matches and not self._find_by_label(text):
            raise UserError(
                f"{len(matches)} recordings have an id that starts with {text!r}: pass a longer prefix"
            )
        if text and not isinstance(key, Integral) and (labelled := self._find_by_label(text)):
            if len(labelled) > 1:
                raise UserError(_describe_ambiguous_label(text, labelled))
            return next(iter(labelled.values()))
        if not (count := len(self.recordings)):
            raise UserError(f"{self.location} has no recordings yet")
        raise UserError(
            f"there is no recording {text[:100]!r} in {self.location}: "
            f"pass an id or a label that `tfdbg-broker ls` lists, or a position from 0 to {count - 1}"
        )

    def _find_by_label(self, label: str) -> dict[int, str]:
        """Return the ids of the recordings whose label is `label`, by position."""
        normalized = unicodedata.normalize("NFC", label)
        return {
            position: recording.id
            for position, recording in enumerate(self.recordings)
            if unicodedata.normalize("NFC", recording.opened.label.strip()) == normalized
        }

    def list_ids(self) -> list[str]:
        """Return the ids of all recording directories, oldest first."""
        ids = sorted(filter(schema.RECORDING_ID.fullmatch, self.backend.list_directories(schema.RECORDINGS)))
        with self._lock:
            for deleted in self._loaders.keys() - ids:
                del self._loaders[deleted]
        return ids

    def read_manifests(self) -> dict[str, schema.Manifest]:
        """Return the manifest of each readable recording by id, oldest first, without caching it."""
        manifests = {}
        for recording_id in self.list_ids():
            with suppress(UserError):
                if (
                    metadata := read_metadata(self.backend, schema.get_manifest_key(recording_id))
                ) is not None:
                    manifests[recording_id] = zarr_metadata.parse_manifest(
                        metadata, f"recording {recording_id}"
                    )
        return manifests

    def _load_recording(self, recording_id: str) -> Recording | None:
        with self._lock:
            if recording_id not in self._loaders:
                self._loaders[recording_id] = RecordingLoader(self.backend, recording_id)
            loader = self._loaders[recording_id]
        return loader.load_latest()

    def _load_all(self) -> dict[str, Recording | UserError | None]:
        loaded: dict[str, Recording | UserError | None] = dict.fromkeys(self.list_ids())

        def load_or_capture_error(recording_id: str) -> None:
            try:
                loaded[recording_id] = self._load_recording(recording_id)
            except UserError as error:
                loaded[recording_id] = error

        self.backend.run_for_each(load_or_capture_error, list(loaded))
        return loaded

    def __repr__(self) -> str:
        return reprs.render_text(reprs.describe_store(self.location, self.recordings, self.unreadable))

    def _repr_html_(self) -> str:
        return reprs.render_html(reprs.describe_store(self.location, self.recordings, self.unreadable))
