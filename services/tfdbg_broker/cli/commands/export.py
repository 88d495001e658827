"""`tfdbg-broker export`: a tensor as .npy, .npz or .csv, or the graph as JSON."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from tfdbg_broker.cli.options.selection import TensorSelection, add_selection_options
from tfdbg_broker.cli.output.file_export import WRITERS
from tfdbg_broker.cli.output.terminal import escape_text, format_size, print_json
from tfdbg_broker.common import strict_json
from tfdbg_broker.common.atomic_write import open_atomically
from tfdbg_broker.common.formatting import format_count
from tfdbg_broker.errors import UserError
from tfdbg_broker.store import open_store


def configure_parser(parser: ArgumentParser) -> None:
    """Add the arguments of `export` to `parser`."""
    parser.add_argument("store", metavar="STORE", help="a directory or a URL")
    parser.add_argument("tensor", metavar="TENSOR", nargs="?", help="a tensor name from `ls`")
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="the extension selects the format: .npy, .npz or .csv"
    )
    add_selection_options(parser)
    parser.add_argument(
        "--graph",
        action="store_true",
        help="instead of TENSOR, export the graph, its scopes and statistics as JSON",
    )
    parser.add_argument(
        "--run", dest="graph_run", type=int, metavar="RUN", help="with --graph, the run to export"
    )


def run_command(arguments: Namespace) -> int:
    """Write the tensor or graph that `arguments` selects, and return the exit code."""
    if arguments.graph == (arguments.tensor is not None):
        raise UserError("specify exactly one of TENSOR and --graph")
    if arguments.graph:
        _export_graph(arguments)
    else:
        _export_tensor(arguments)
    return 0


def _export_graph(arguments: Namespace) -> None:
    from tfdbg_broker.analysis.graph_export import export_graph

    if arguments.slice or arguments.time != "-1":
        raise UserError("--time and --slice apply to a tensor; with --graph, choose a run with --run")
    if arguments.output and Path(arguments.output).suffix.lower() in WRITERS:
        raise UserError(f"the graph is written as JSON, so name a .json file, not {arguments.output!r}")
    recording = open_store(arguments.store).recording(arguments.recording)
    graph_data = export_graph(recording, arguments.graph_run)
    if arguments.output is None:
        print_json(graph_data)
        return
    byte_count = _write_output(
        arguments.output, lambda file: file.write(strict_json.encode(graph_data) + b"\n")
    )
    _print_result(arguments, byte_count, "the graph", {"recording": recording.id})


def _export_tensor(arguments: Namespace) -> None:
    writer = WRITERS.get(Path(arguments.output or "").suffix.lower())
    if writer is None:
        actual = f", not {arguments.output!r}" if arguments.output else ""
        raise UserError(f"-o must name a file that ends in .npy, .npz or .csv{actual}")
    if arguments.graph_run is not None:
        raise UserError("--run applies to --graph; choose a tensor's entries with --time")
    selection = TensorSelection(arguments)
    byte_count = _write_output(arguments.output, lambda file: writer(selection, file))
    runs = selection.runs
    run_range = f"{format_count(len(runs), 'entry', 'entries')}, runs {runs[0]} to {runs[-1]}"
    description = f"{selection.timeline.tensor} ({run_range if selection.is_range else f'run {runs[0]}'})"
    _print_result(arguments, byte_count, description, selection.describe_selection())


def _write_output(name: str, write: Callable[[BinaryIO], object]) -> int:
    """Create the file `name` atomically through `write`, and return its size. A failure changes no file."""
    path = Path(name).expanduser()
    try:
        with open_atomically(path, mode=0o666) as file:
            write(file)
        return path.stat().st_size
    except OSError as error:
        raise UserError(f"cannot write {name}: {error.strerror or error}") from None


def _print_result(
    arguments: Namespace, byte_count: int, description: str, details: dict[str, object]
) -> None:
    if arguments.json:
        print_json({"file": arguments.output, "bytes": byte_count} | details)
    else:
        print(escape_text(f"Wrote {description} to {arguments.output}, {format_size(byte_count)}."))
