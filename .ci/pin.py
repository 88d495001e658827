"""Rewrites deploy/constraints.txt with the newest versions that fit together, as names and versions only."""

import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
HEADER = "# The versions that the Makefile and the Dockerfile install. `make constraints` rewrites this file."


def main() -> None:
    """Resolve every dependency and extra, and write the pins."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = project["dependencies"] + [
        requirement for extra in project["optional-dependencies"].values() for requirement in extra
    ]
    resolve = ["install", "--quiet", "--dry-run", "--ignore-installed", "--report", "-", *requirements]
    report = subprocess.run([sys.executable, "-m", "pip", *resolve], check=True, stdout=subprocess.PIPE)
    packages = [package["metadata"] for package in json.loads(report.stdout)["install"]]
    # A local version such as +cpu exists on one index only.
    pins = [
        f"{re.sub(r'[_.]', '-', package['name'].lower())}=={package['version'].partition('+')[0]}"
        for package in packages
    ]
    (ROOT / "deploy/constraints.txt").write_text("\n".join([HEADER, *sorted(pins)]) + "\n")


if __name__ == "__main__":
    main()
