"""Models with an injected bug, or with deliberate infinities.

A function named `bug_*` or `healthy_*` is a test case, and its name is the case's id. Each `bug_*` function
has one line that ends in `# culprit: OP`: the line and the op that `explain` must report.
"""

import re
import sys
from pathlib import Path
from typing import NamedTuple

FRAMEWORKS = ("graph_mode", "keras_fit", "pytorch")


class ModelCase(NamedTuple):
    framework: str
    name: str
    line: int | None = None
    op: str | None = None

    def __str__(self):
        return f"{self.framework}.{self.name}"


def get_module_path(framework):
    return Path(__file__).with_name(f"{framework}.py")


def list_models(framework):
    """List the models of `framework` in execution order, by parsing its source to avoid importing it."""
    models = []
    for number, text in enumerate(get_module_path(framework).read_text().splitlines(), 1):
        if definition := re.match(r"def ((?:bug|healthy)_\w+)", text):
            models.append(ModelCase(framework, definition[1]))
        elif culprit := re.search(r"# culprit: (\w+)$", text):
            models[-1] = models[-1]._replace(line=number, op=culprit[1])
    return models


def train_each_model(definitions, train):
    """Call `train` for every model in `definitions`, with each broker address in the command line."""
    for address in sys.argv[1:]:
        for name, model in list(definitions.items()):
            if name.startswith(("bug_", "healthy_")):
                train(model, address)
