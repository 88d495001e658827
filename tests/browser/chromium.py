"""Launches the installed Chromium, and serves a replay for it to open."""

import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import sync_playwright

VIEWPORT = {"width": 1280, "height": 800}
_OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@contextmanager
def launch_chromium():
    """Yield a headless Chromium browser with background networking disabled."""
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    assert executable, "chromium is not on PATH: `make setup` installs it"
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable, args=_OFFLINE_FLAGS) as browser,
    ):
        yield browser


@contextmanager
def serve_replay(store, *options):
    """Run `tfdbg-broker replay` on `store` with `options`, and yield the page's URL with its token."""
    command = [Path(sys.executable).with_name("tfdbg-broker"), "replay", store, "--port", "0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield next(match[0] for line in process.stdout if (match := re.search(r"http://\S+", line)))
        finally:
            process.terminate()
