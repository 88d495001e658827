"""Finds the text of a source file as it ran, which may differ from the file on disk."""

import contextlib
import inspect
import linecache
import os
import sys
import tokenize
from collections import defaultdict
from collections.abc import Iterable, Iterator
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType, ModuleType

import psutil

from tfdbg_broker.graph.frame_filter import is_framework_file
from tfdbg_broker.probe.core.graph import call_stacks
from tfdbg_broker.proto.events import Frame, SourceFile

_TIMESTAMP_TOLERANCE_SECONDS = 2.0


def _get_process_start_time() -> float:
    with contextlib.suppress(psutil.Error, OSError):
        return psutil.Process().create_time()
    return 0.0


# Read at import, so that a forked child, which inherits its modules, inherits this too.
_PROCESS_START_TIME = _get_process_start_time()
# The latest text of each file that matched its code, for a later recording that finds the file edited.
_verified_lines: dict[str, list[str]] = {}


class SourceLog:
    """The source files of one recording. Each is read once, and again when further code of it runs."""

    def __init__(self) -> None:
        call_stacks.clear_executed_code()  # an earlier recording may have run an earlier version of a file
        self.modified_paths: list[str] = []
        self._files: dict[str, SourceFile | None] = {}
        self._verified_counts: dict[str, int] = {}  # how many code objects each file was compared with
        self._sent_paths: set[str] = set()

    def take_unsent(self, frames: Iterable[Frame]) -> list[SourceFile]:
        """Return the files of `frames` that have not been returned yet, or that have changed since."""
        unsent = []
        for path in dict.fromkeys(frame.file for frame in frames):
            if (
                not is_framework_file(path)
                and (file := self._load_file(path))
                and path not in self._sent_paths
            ):
                self._sent_paths.add(path)
                unsent.append(file)
        return unsent

    def mark_unsent(self) -> None:
        """Mark every file as unsent, so that `take_unsent` returns it again."""
        self._sent_paths.clear()

    def _load_file(self, path: str) -> SourceFile | None:
        codes = call_stacks.get_executed_code(path)
        cached_file = self._files.get(path)
        if self._verified_counts.get(path) == len(codes) or (cached_file and cached_file.modified):
            return cached_file
        self._verified_counts[path] = len(codes)
        if cached_file and (
            not _was_written_since_start(path) or _matches_code(path, cached_file.lines, codes)
        ):
            return cached_file
        file = self._files[path] = _read_source_file(path, codes) or cached_file
        self._sent_paths.discard(path)
        if file and file.modified:
            self.modified_paths.append(path)
        return file


def _read_source_file(path: str, codes: list[CodeType]) -> SourceFile | None:
    """Return the text of `path` that compiles to `codes`, if it is known, and flag an edited file."""
    try:
        with tokenize.open(path) as stream:
            lines = _strip_newlines(stream)
    except (OSError, SyntaxError, ValueError):
        # Notebook cells and modules in archives exist only in `linecache`.
        lines = _strip_newlines(linecache.getlines(path))
        return SourceFile(path, lines) if lines else None
    if not _was_written_since_start(path) or _matches_code(path, lines, codes):
        _verified_lines[path] = lines
        return SourceFile(path, lines)
    candidates = (_verified_lines.get(path), _strip_newlines(linecache.getlines(path)))
    lines = next((text for text in candidates if text and _matches_code(path, text, codes)), lines)
    return SourceFile(path, lines, modified=True)


def _strip_newlines(lines: Iterable[str]) -> list[str]:
    return [line.rstrip("\r\n") for line in lines]


def _was_written_since_start(path: str) -> bool:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return False
    return max(status.st_mtime, status.st_ctime) >= _PROCESS_START_TIME - _TIMESTAMP_TOLERANCE_SECONDS


def _matches_code(path: str, lines: list[str], executed_codes: list[CodeType]) -> bool:
    """Return whether `lines` compile to the code of `path` that is running, line numbers included.

    That code is `executed_codes` or, if the list is empty, the code of the loaded modules.
    """
    try:
        module_code = compile("\n".join(lines) + "\n", path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError):
        return False
    compiled: defaultdict[str, list[CodeType]] = defaultdict(list)
    for code in _iterate_nested_code(module_code):
        compiled[code.co_qualname].append(code)
    modules = _find_modules(path)
    # A traced function runs as a graph, so its code is on no stack. A reload leaves deleted functions behind.
    codes = executed_codes or [
        code for code in _iterate_loaded_code(path, modules) if code.co_qualname in compiled
    ]
    if any(type(vars(module).get("__loader__")) is not SourceFileLoader for module in modules):
        # An import hook, such as pytest's, rewrites the bytecode, so only the positions can be compared.
        return all(
            code.co_firstlineno in [candidate.co_firstlineno for candidate in compiled[code.co_qualname]]
            for code in codes
        )
    return all(code in compiled[code.co_qualname] for code in codes)


def _find_modules(path: str) -> list[ModuleType]:
    # A static look-up, since an ordinary attribute access runs a lazy module's import.
    modules = list(sys.modules.values())
    return [module for module in modules if inspect.getattr_static(module, "__file__", None) == path]


def _iterate_nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_nested_code(constant)


def _iterate_loaded_code(path: str, modules: list[ModuleType]) -> Iterator[CodeType]:
    """Yield the code of the functions and methods of `modules` that are defined in the file `path`."""
    for module in modules:
        members = list(vars(module).values())
        for member in list(members):
            if issubclass(type(member), type):
                members += vars(member).values()
        for member in members:
            function = inspect.getattr_static(member, "__wrapped__", member)
            if type(function) is FunctionType and function.__code__.co_filename == path:
                yield function.__code__
