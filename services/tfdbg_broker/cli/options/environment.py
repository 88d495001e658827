"""Options that environment variables can also set. A flag overrides a variable, which overrides a default."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tfdbg_broker.common.environment import read_variable
from tfdbg_broker.errors import UserError

VARIABLE_PREFIX = "TFDBG_BROKER_"
_EPILOG = (
    f"Every option can also be set in the environment: --port as {VARIABLE_PREFIX}PORT, and so on, with "
    "semicolons between the values of a repeatable one. A flag overrides its variable. Set secrets that way, "
    f"or name a file that holds one, as in {VARIABLE_PREFIX}TOKEN_FILE, to keep them out of the process list."
)


@dataclass(frozen=True)
class _OptionDefinition:
    attribute: str
    variable: str
    parse: Callable[[str], object]
    default: object
    repeatable: bool

    def read_value(self) -> object:
        """Return the parsed value of this option's variable, or its default if the variable is unset."""
        text = read_variable(self.variable)
        try:
            if self.repeatable:
                return [self.parse(item.strip()) for item in (text or "").split(";") if item.strip()]
            return self.default if text is None else self.parse(text)
        except (ValueError, ArgumentTypeError) as error:
            raise UserError(f"{self.variable}: {error}") from None


class EnvironmentOptions:
    """Adds options to `parser`. The command calls `apply_environment` on the parsed arguments."""

    def __init__(self, parser: ArgumentParser) -> None:
        self._parser = parser
        self._definitions: list[_OptionDefinition] = []
        parser.epilog = _EPILOG
        parser.set_defaults(option_definitions=self._definitions)

    def add_option(
        self,
        *names: str,
        parse: Callable[[str], object] = str,
        default: object = None,
        repeatable: bool = False,
        **keywords: Any,
    ) -> None:
        """Add the option `names`, whose environment variable is named after the first.

        `parse` converts its text, and `default` applies if it is not set. A `repeatable` option collects its
        values in a list. `keywords` go to argparse.
        """
        # argparse's default stays None, which distinguishes an absent flag from one that equals `default`.
        action = self._parser.add_argument(
            *names, type=parse, action="append" if repeatable else "store", **keywords
        )
        variable = VARIABLE_PREFIX + names[0].removeprefix("--").replace("-", "_").upper()
        self._definitions.append(_OptionDefinition(action.dest, variable, parse, default, repeatable))


def apply_environment(arguments: Namespace) -> None:
    """Set each option that `arguments` lacks to the value of its variable, or else to its default."""
    for definition in arguments.option_definitions:
        if getattr(arguments, definition.attribute) is None:
            setattr(arguments, definition.attribute, definition.read_value())


def parse_nonempty(text: str) -> str:
    """Return `text` stripped. An empty secret disables its check; an empty host binds all addresses."""
    if not text.strip():
        raise ArgumentTypeError("the value is empty")
    return text.strip()
