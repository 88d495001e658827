"""Reads Debugger V2 directories, in which `enable_dump_debug_info` writes six files per process."""

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from tfdbg_broker.errors import UserError
from tfdbg_broker.importers.base import ImportProgress, get_file_size, make_printable, sanitize_timestamp
from tfdbg_broker.importers.debugger_v2.graphs import DumpGraphs, DumpSources
from tfdbg_broker.importers.debugger_v2.runs import RunSplitter
from tfdbg_broker.importers.debugger_v2.tensors import MODES, build_mode_notices
from tfdbg_broker.importers.debugger_v2.tfrecord import read_events
from tfdbg_broker.proto import events as ev
from tfdbg_broker.proto.debugger_v2_pb2 import DebugEvent

_EXECUTION_SUFFIXES = ("execution", "graph_execution_traces")
_SUFFIXES = ("metadata", "source_files", "stack_frames", "graphs", *_EXECUTION_SUFFIXES)
_FILE_NAME = re.compile(rf"(tfdbg_events\..+)\.(?:{'|'.join(_SUFFIXES)})")
_DEFAULT_BUFFER_SIZE = 1000
_RUNS_INFERRED_NOTICE = (
    "Debugger V2 does not mark runs, so they were inferred from updates to weights and from repeated ops."
)
_CIRCULAR_BUFFER_NOTICE = (
    "The dump appears to contain only the last events of its circular buffer, so a non-finite value may "
    "originate earlier. Pass circular_buffer_size=-1 to enable_dump_debug_info to keep all events."
)


def _get_file_path(stem: Path, suffix: str) -> Path:
    return stem.with_name(f"{stem.name}.{suffix}")


def _read_metadata(stem: Path, progress: ImportProgress) -> DebugEvent:
    return next(read_events(_get_file_path(stem, "metadata"), progress), DebugEvent())


def find_v2_dumps(directory: Path, names: list[str]) -> list["V2Dump"]:
    """Return one dump per program among the files `names` in `directory`.

    The workers of one program share its run id.
    """
    stems = sorted({directory / match[1] for match in map(_FILE_NAME.fullmatch, names) if match})
    programs = defaultdict(list)
    for stem in stems:
        programs[_read_metadata(stem, ImportProgress(int)).metadata.run_id or stem].append(stem)
    return [V2Dump(directory, workers) for workers in programs.values()]


class V2Dump:
    """The files of all processes of one program, read as one recording."""

    def __init__(self, directory: Path, stems: list[Path]) -> None:
        self.directory = directory
        # The process that built the graphs and ran the eager ops comes first.
        self._stems = sorted(stems, key=lambda stem: -get_file_size(_get_file_path(stem, "stack_frames")))
        self.size = sum(get_file_size(_get_file_path(stem, suffix)) for stem in stems for suffix in _SUFFIXES)

    def read_events(self, progress: ImportProgress) -> Iterator[ev.Event]:
        """Yield the events of all inferred runs, and report reads and skips to `progress`."""
        started = min(sanitize_timestamp(_read_metadata(stem, progress).wall_time) for stem in self._stems)
        host = make_printable(self._stems[0].name.split(".", 2)[-1])
        yield ev.RecordingOpened(make_printable(self.directory.resolve().name), "import", started, host)
        yield ev.Notice("runs-inferred", _RUNS_INFERRED_NOTICE)
        graphs, dump_sources = DumpGraphs(), []
        for stem in self._stems:
            sources, frames = (
                read_events(_get_file_path(stem, suffix), progress) for suffix in _SUFFIXES[1:3]
            )
            dump_sources.append(DumpSources(sources, frames))
            yield from dump_sources[-1].files
            graphs.read_graphs(read_events(_get_file_path(stem, "graphs"), progress), dump_sources[-1])
        yield from self._read_executions(RunSplitter(graphs, dump_sources[0]), progress)

    def _read_executions(self, splitter: RunSplitter, progress: ImportProgress) -> Iterator[ev.Event]:
        """Feed all traces and executions to `splitter` in time order, and yield its events.

        `progress` tracks the reading, and records the events that are skipped.
        """

        def read_timed_events(path: Path) -> Iterator[tuple[float, Path, DebugEvent]]:
            return (
                (sanitize_timestamp(event.wall_time), path, event) for event in read_events(path, progress)
            )

        # At equal timestamps, the traces of a function's ops precede the record of its call.
        files = [
            read_timed_events(_get_file_path(stem, suffix))
            for suffix in reversed(_EXECUTION_SUFFIXES)
            for stem in self._stems
        ]
        event_counts: Counter[Path] = Counter()
        modes = set()
        for time, path, event in heapq.merge(*files, key=lambda item: item[0]):
            event_counts[path] += 1
            try:
                if event.HasField("trace"):
                    modes.add(event.trace.mode)
                    yield from splitter.add_trace(time, event.trace)
                elif event.HasField("execution"):
                    modes.add(event.execution.mode)
                    yield from splitter.add_execution(time, event.execution)
            except UserError as error:
                progress.record_skip(path, error)
        yield from splitter.finish()
        for mode in sorted(modes & MODES.keys()):
            yield from build_mode_notices(MODES[mode])
        if _DEFAULT_BUFFER_SIZE in event_counts.values() or splitter.untraced_call_count:
            yield ev.Notice("circular-buffer", _CIRCULAR_BUFFER_NOTICE)
