"""Settings from environment variables, or from the files that they name."""

import os
from pathlib import Path

from tfdbg_broker.errors import UserError


def read_variable(name: str) -> str | None:
    """Return the variable `name`, or the content of the file that `name`_FILE names, stripped.

    An empty variable counts as unset, because Compose passes unset variables that way. An empty file raises
    UserError, so that a secret that failed to be written never disables authentication.
    """
    value = os.environ.get(name, "").strip()
    path = os.environ.get(f"{name}_FILE", "")
    if not path:
        return value or None
    if value:
        raise UserError(f"both {name} and {name}_FILE are set: unset one of them")
    try:
        value = Path(path).read_text(encoding="utf-8-sig").strip()
    except OSError as error:
        raise UserError(f"{name}_FILE: cannot read {path!r}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UserError(f"{name}_FILE: {path!r} is not UTF-8 text") from None
    if not value:
        raise UserError(f"{name}_FILE: {path!r} is empty: write the value to it, or unset the variable")
    return value
