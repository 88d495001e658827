"""Distinguishes the user's code from libraries by path, since the client may be on another machine."""

import re
from collections.abc import Sequence
from functools import lru_cache

from tfdbg_broker.proto.events import Frame

_INSTALLED_FILE = re.compile(r"/(site|dist)-packages/|/lib(64)?/python\d[\d.]*t?/")
# Python's own pseudo-files, AutoGraph's rewrites, and code that runs a model without being one.
_FRAMEWORK_FILE = re.compile(
    r"^<(frozen|embedded|eval_with_key)|__autograph_generated_file|/tfdbg_broker/probe/"
    r"|/tensorflow(_core)?/python/|/(tf_)?keras/src/|/lib(64)?/python\d[\d.]*t?/(?!(site|dist)-packages/)"
    r"|-packages/(tensorflow(_core|_estimator)?|torch|keras|absl|optree|wrapt)\b"
    r"|-packages/(IPython|ipykernel\w*|tornado|traitlets)\b"
)
_DEMO_DIRECTORY = "/tfdbg_broker/cli/demo/"


@lru_cache(maxsize=4096)
def is_framework_file(path: str) -> bool:
    """Return whether `path` belongs to Python, a framework or a probe, rather than to a model."""
    return not path or bool(_FRAMEWORK_FILE.search(path.replace("\\", "/")))


@lru_cache(maxsize=4096)
def is_user_file(path: str) -> bool:
    """Return whether `path` is the user's own code, rather than a framework or an installed package."""
    path = path.replace("\\", "/")
    return _DEMO_DIRECTORY in path or not (is_framework_file(path) or _INSTALLED_FILE.search(path))


def get_library_frame(frames: Sequence[Frame]) -> Frame | None:
    """Return the innermost of `frames` outside the framework, unless it is in the user's own code.

    `frames` run from the outermost. The result is model code in an installed package, such as transformers.
    """
    model_frames = (frame for frame in reversed(frames) if frame.user or not is_framework_file(frame.file))
    frame = next(model_frames, None)
    return None if frame is None or frame.user else frame
