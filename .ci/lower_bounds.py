"""Print the requirements of `make test-minimum`: each declared dependency, pinned to its lower bound.

Exact pins make the installation fail when the declared bounds cannot be installed together.
"""

import re
import tomllib
from pathlib import Path

DEVELOPMENT_EXTRAS = ("bench", "dev")
# Unpinned. The resolver selects the tf_keras release that matches TensorFlow.
TEST_TOOLS = (
    "expecttest",
    "flask",
    "flask-cors",
    "hypothesis",
    "moto[s3]",
    "pytest",
    "pytest-timeout",
    "pytest-xdist",
    "tf_keras",
)


def pin_lower_bound(requirement: str) -> str:
    """Return `requirement` with its `>=` replaced by `==`, keeping its extras and environment marker."""
    pinned, count = re.subn(r"^([\w.\[\],-]+)>=", r"\1==", requirement)
    if not count:
        raise SystemExit(f"pyproject.toml: {requirement!r} declares no lower bound; add one with >=")
    return pinned


def main() -> None:
    """Print one requirement on each line."""
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    requirements = list(project["dependencies"])
    for extra, extra_requirements in project["optional-dependencies"].items():
        if extra not in DEVELOPMENT_EXTRAS:
            requirements += extra_requirements
    print(*map(pin_lower_bound, requirements), *TEST_TOOLS, sep="\n")


if __name__ == "__main__":
    main()
