"""The version of the store format, and the check that a release can read a store."""

from tfdbg_broker.store.errors import DamagedStore, NewerFormat

FORMAT_VERSION = 2  # format 1 has no `exceptions` log and no outcome `failed`
FORMAT_KEY = "tfdbg_broker_format"  # the attribute of a store and of a recording that holds its version


def check_format_version(version: object, subject: str) -> None:
    """Raise an error that names `subject` unless this release reads the format `version`."""
    if type(version) is not int or version < 1:
        raise DamagedStore(
            f"{subject} is damaged: {FORMAT_KEY} is {str(version)[:20]!r}, not a format number"
        )
    if version > FORMAT_VERSION:
        raise NewerFormat(
            f"{subject} is in format {str(version)[:20]}, and this release reads formats 1 to "
            f"{FORMAT_VERSION}: upgrade tfdbg-broker"
        )
