"""Reads `file://` dumps of `Session.run`: a directory per run, and a file per graph and per tensor."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from google.protobuf.message import DecodeError

from tfdbg_broker.common import limits
from tfdbg_broker.errors import UserError
from tfdbg_broker.importers.base import ImportProgress, get_file_size, make_printable, sanitize_timestamp
from tfdbg_broker.proto import events as ev
from tfdbg_broker.proto import tfdbg_pb2
from tfdbg_broker.stock.events import RunMetadata, TensorChunk, parse_event
from tfdbg_broker.stock.graph.merge import PartitionMerger, build_optimizer_notices
from tfdbg_broker.stock.tensors import build_entry, build_payload, get_dtype_name

_METADATA_PREFIX, _DEVICE_PREFIX, _GRAPH_PREFIX = "_tfdbg_core_metadata_", "_tfdbg_device_", "_tfdbg_graph_"
_TIMESTAMP_SUFFIX = re.compile(r"_([0-9]{1,18})(?:-[0-9]+)?$")


class _DumpFile(NamedTuple):
    microseconds: int
    path: Path
    size: int


def is_run_directory(names: list[str]) -> bool:
    """Return whether a directory with the entries `names` is the dump of a run."""
    return any(name.startswith((_METADATA_PREFIX, _DEVICE_PREFIX)) for name in names)


def _list_files(directory: Path) -> list[_DumpFile]:
    """List the files under `directory` in write order, except those with no timestamp in their name."""
    paths = (Path(parent, name) for parent, _, names in os.walk(directory) for name in names)
    return sorted(
        _DumpFile(int(time[1]), path, get_file_size(path))
        for path in paths
        if (time := _TIMESTAMP_SUFFIX.search(path.name))
    )


def _split_runs(files: list[_DumpFile]) -> list[list[_DumpFile]]:
    """Split `files` by run, since runs that were given the same URL share a directory.

    The graph files of a run precede its metadata file.
    """
    runs: list[list[_DumpFile]] = [[]]
    has_metadata = False
    for file in files:
        if file.path.name.startswith(_METADATA_PREFIX):
            if has_metadata:
                graphs = []
                while runs[-1][-1].path.name.startswith(_GRAPH_PREFIX):
                    graphs.append(runs[-1].pop())
                runs.append(graphs[::-1])
            has_metadata = True
        runs[-1].append(file)
    return runs


def _read_file(file: _DumpFile) -> bytes:
    if not file.size:
        raise UserError("the file is empty")
    if file.size > limits.TENSOR_BYTES:
        raise UserError(f"the file has {file.size:,} bytes (limit {limits.TENSOR_BYTES:,})")
    return file.path.read_bytes()


class SessionDump:
    """The run directories of one program, read as one recording."""

    def __init__(self, directory: Path, run_directories: list[Path]) -> None:
        self.directory = directory
        self._runs = sorted(
            run for run_directory in run_directories for run in _split_runs(_list_files(run_directory)) if run
        )
        self.size = sum(file.size for run in self._runs for file in run)
        self._partitions = PartitionMerger()
        self._emitted_graphs: set[str] = set()
        self._graphs: dict[tuple[tuple[str, ...], ...], tuple[str, ...]] = {}  # by feeds, fetches and targets
        self._user_names: dict[str, str | None] = {}  # by the runtime's tensor name

    def read_events(self, progress: ImportProgress) -> Iterator[ev.Event]:
        """Yield the events of all runs in time order, and report reads and skips to `progress`."""
        started = self._runs[0][0].microseconds / 1e6 if self._runs else 0.0
        yield ev.RecordingOpened(
            make_printable(self.directory.resolve().name), "import", sanitize_timestamp(started)
        )
        yield ev.Notice("no-stacks", "A file:// dump contains no stacks, so its ops have no source lines.")
        for run, files in enumerate(self._runs):
            yield from self._read_run(run, files, progress)

    def _read_run(self, run: int, files: list[_DumpFile], progress: ImportProgress) -> Iterator[ev.Event]:
        metadata, graphs = RunMetadata(), []
        tensors = [file for file in files if not file.path.name.startswith((_METADATA_PREFIX, _GRAPH_PREFIX))]
        for file in (file for file in files if file.path.name.startswith((_METADATA_PREFIX, _GRAPH_PREFIX))):
            progress.advance(file.size)
            try:
                if file.path.name.startswith(_METADATA_PREFIX):
                    metadata = self._read_metadata(file)
                else:
                    parts = self._read_graph(file)
                    graphs.append(parts[0].graph)
                    yield from self._emit_graph(parts)
            except (UserError, OSError) as error:
                progress.record_skip(file.path, error)
        signature = metadata.input_names, metadata.output_names, metadata.target_nodes
        graph_ids = self._graphs[signature] = tuple(graphs) or self._graphs.get(signature, ())
        yield ev.RunStarted(
            run, sanitize_timestamp(files[0].microseconds / 1e6), ev.RunKind(graph_ids, *signature)
        )
        devices = set()
        for file in tensors:
            progress.advance(file.size)
            try:
                if entry := self._read_entry(run, file):
                    devices.add(entry.device)
                    yield ev.EntryBatch([entry])
            except (UserError, OSError) as error:
                progress.record_skip(file.path, error)
        kind = ev.RunKind(graph_ids, *signature, devices=tuple(sorted(devices)))
        yield ev.RunEnded(run, sanitize_timestamp(files[-1].microseconds / 1e6), kind)

    @staticmethod
    def _read_metadata(file: _DumpFile) -> RunMetadata:
        message = parse_event(_read_file(file))
        if not isinstance(message, RunMetadata):
            raise UserError("the file is not run metadata")
        return message

    def _read_graph(self, file: _DumpFile) -> list[ev.GraphPart]:
        try:
            return self._partitions.add_partition(tfdbg_pb2.Event.FromString(_read_file(file)).graph_def)
        except DecodeError:
            raise UserError("the file is truncated, or is not a graph") from None

    def _emit_graph(self, parts: list[ev.GraphPart]) -> Iterator[ev.Event]:
        """Yield `parts` and their notices, unless an earlier run directory had the same graph."""
        part = parts[0]
        self._user_names.update({f"{gate.node}:{gate.slot}": gate.tensor for gate in part.gates})
        if part.graph not in self._emitted_graphs:
            self._emitted_graphs.add(part.graph)
            yield from parts
            yield from build_optimizer_notices(part)

    def _read_entry(self, run: int, file: _DumpFile) -> ev.Entry | None:
        """Return the entry in `file` for `run`, or None if the tensor is internal to the runtime."""
        message = parse_event(_read_file(file))
        if not isinstance(message, TensorChunk):
            raise UserError("the file is truncated, or is not a tensor")
        runtime_name, _, debug_op = message.key.rpartition(":")
        if not runtime_name:
            raise UserError("the file has no tensor name")
        payload = build_payload(
            get_dtype_name(message.dtype), message.shape, message.content, message.strings
        )
        tensor = self._user_names.get(runtime_name, runtime_name)
        return None if tensor is None else build_entry(tensor, message.device, run, debug_op, payload)
