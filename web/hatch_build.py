"""Builds the page whenever the package is built, so that an installed package needs no Node."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PAGE_PATH = "tfdbg_broker/ui/static"


class PageBuildHook(BuildHookInterface):
    """A Hatch build hook that adds the built page to the package."""

    def initialize(self, version: str, build_data: dict) -> None:
        """Build the page and add it to `build_data`. An editable `version` builds it in the checkout."""
        web_directory = Path(self.root, "web")
        self._temporary_directory = tempfile.TemporaryDirectory()
        page_directory = web_directory / PAGE_PATH
        if version == "editable":
            if not page_directory.is_dir():
                build_page(web_directory, page_directory)
            return
        is_source_distribution = Path(self.root, "PKG-INFO").exists() and page_directory.is_dir()
        if not is_source_distribution:
            # Build in a temporary directory, because a broker may be serving the checkout's copy.
            page_directory = Path(self._temporary_directory.name, "static")
            build_page(web_directory, page_directory)
        build_data["force_include"][str(page_directory)] = (
            PAGE_PATH if self.target_name == "wheel" else f"web/{PAGE_PATH}"
        )

    def finalize(self, version: str, build_data: dict, artifact_path: str) -> None:
        """Delete the temporary build directory."""
        self._temporary_directory.cleanup()


def build_page(web_directory: Path, output_directory: Path) -> None:
    """Build the page in `web_directory` into `output_directory`, installing dependencies if needed."""
    npm = shutil.which("npm")
    if npm is None:
        raise SystemExit(
            "tfdbg-broker builds its page with Node 26 or later, and `npm` is not on PATH. "
            "Install Node, or install a wheel, which contains the page."
        )
    installed_lockfile = web_directory / "node_modules/.package-lock.json"
    npm_commands = [["run", "build", "--", "--outDir", str(output_directory)]]
    if (
        not installed_lockfile.exists()
        or installed_lockfile.stat().st_mtime < (web_directory / "package-lock.json").stat().st_mtime
    ):
        npm_commands.insert(0, ["ci", "--include=dev", "--no-audit", "--no-fund"])
    for arguments in npm_commands:
        if subprocess.run([npm, *arguments], cwd=web_directory).returncode:
            raise SystemExit(f"Building the page failed in `npm {arguments[0]}`. It needs Node 26 or later.")
