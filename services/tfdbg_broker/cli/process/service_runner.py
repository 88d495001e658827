"""Runs one service in the current process."""

import contextlib
import importlib
import logging
import os
import resource
import sys

from tfdbg_broker.cli.output.terminal import escape_text
from tfdbg_broker.common.settings import ReadyCallback, Settings

SERVICES = ("history", "control", "ingest", "gateway")

# BLAS threads would compete with the model for cores, and glibc would return each freed tensor to the
# kernel and then page-fault on the next allocation. These variables are read at process start.
ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "GRPC_VERBOSITY": "NONE",
    "MALLOC_MMAP_THRESHOLD_": str(16 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(48 << 20),
    "MALLOC_ARENA_MAX": "2",
}


class _EscapingFormatter(logging.Formatter):
    """Escapes log messages, since they contain names that clients choose."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        """Escape the message of `record`, and prefix the program name to warnings and errors."""
        text = escape_text(record.message)
        return text if record.levelno <= logging.INFO else f"tfdbg-broker: {text}"


def run_service(name: str, settings: Settings, ready: ReadyCallback) -> None:
    """Configure logging and limits, then run the service `name` with `settings` and `ready`."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_EscapingFormatter())
    logger = logging.getLogger("tfdbg_broker")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    os.umask(0o077)
    with contextlib.suppress(ValueError, OSError):  # macOS reports a hard limit that it does not allow
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    importlib.import_module(f"tfdbg_broker.{name}.service").serve(settings, ready)
