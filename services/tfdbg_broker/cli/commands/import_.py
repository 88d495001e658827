"""`tfdbg-broker import`: converts TensorFlow's debug dumps to recordings."""

import shlex
from argparse import ArgumentParser, Namespace

from tqdm import tqdm

from tfdbg_broker.cli.output.report import wrap_text
from tfdbg_broker.cli.output.terminal import DIM, escape_text, print_json
from tfdbg_broker.common.formatting import format_count
from tfdbg_broker.errors import UserError
from tfdbg_broker.importers import ImportResult, find_dumps, import_dump


def configure_parser(parser: ArgumentParser) -> None:
    """Add the arguments of `import` to `parser`."""
    parser.add_argument(
        "directory", metavar="DIR", help="a file:// dump or a Debugger V2 directory, or a parent of several"
    )
    parser.add_argument(
        "--store", metavar="STORE", default="tfdbg-store", help="the destination (default: tfdbg-store)"
    )
    parser.add_argument("--json", action="store_true", help="print strict JSON")


def run_command(arguments: Namespace) -> int:
    """Import the dumps under `arguments.directory`, and return the exit code."""
    dumps = find_dumps(arguments.directory)
    total_bytes = sum(dump.size for dump in dumps)
    with tqdm(
        total_bytes=total_bytes, desc="Importing", unit="B", unit_scale=True, leave=False, disable=None
    ) as bar:
        results = [import_dump(dump, arguments.store, bar.update) for dump in dumps]
    if not any(result.recording for result in results):
        cause = next(
            (result.notes[-1] for result in results if result.skipped),
            "If the program is still running, or was killed, TensorFlow had not written them yet.",
        )
        raise UserError(
            escape_text(f"the dump in {arguments.directory} holds no tensors that can be read. {cause}")
        )
    if arguments.json:
        print_json({"store": arguments.store, "recordings": results})
        return 0
    for result in results:
        print(wrap_text(_format_result(result)))
        for note in result.notes if result.recording or result.skipped else ():
            print(wrap_text(note, "  ", DIM))
    store = escape_text(shlex.quote(arguments.store))
    print(f"\nNext: tfdbg-broker explain {store}, or tfdbg-broker replay {store}")
    return 0


def _format_result(result: ImportResult) -> str:
    skipped = f", {result.skipped:,} skipped" if result.skipped else ""
    if result.recording is None:
        return f"Left out {result.folder}: it holds no tensors{skipped}."
    size = f"{format_count(result.runs, 'run')}, {format_count(result.entries, 'entry', 'entries')}{skipped}"
    return f"Imported {result.folder} as {result.recording}: {size}."
