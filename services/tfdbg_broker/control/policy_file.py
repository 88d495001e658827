"""Persists the policy across restarts of control."""

import logging
from pathlib import Path

import msgspec

from tfdbg_broker.common.atomic_write import write_atomically
from tfdbg_broker.errors import UserError
from tfdbg_broker.proto.control import Policy

log = logging.getLogger(__name__)


class _SavedPolicy(msgspec.Struct):
    initial: Policy
    current: Policy


class PolicyFile:
    """The policy file at `path`, or no file if that is None. `initial` is the policy from the flags."""

    def __init__(self, path: str | None, initial: Policy) -> None:
        self._path = Path(path) if path else None
        self._initial = initial

    def load(self) -> Policy:
        """Return the saved policy, or the initial one if there is none or it was saved under other flags."""
        if self._path is None or not self._path.exists():
            return self._initial
        try:
            saved = msgspec.json.decode(self._path.read_bytes(), type=_SavedPolicy)
        except (OSError, msgspec.DecodeError) as error:
            raise UserError(
                f"cannot read the policy in {self._path} ({error}): delete it to reset the policy"
            ) from None
        return saved.current if saved.initial == self._initial else self._initial

    def save(self, policy: Policy) -> None:
        """Save `policy`. A write error is logged, not raised."""
        if self._path:
            try:
                write_atomically(
                    self._path,
                    msgspec.json.encode(_SavedPolicy(self._initial, policy)),
                    mode=0o666,
                    single_writer=True,
                )
            except OSError as error:
                # Commands have to work on a full disk, because health_only is how the user recovers from it.
                log.warning(
                    "cannot save the policy to %s (%s), so a restart will lose breakpoints",
                    self._path,
                    error.strerror,
                )
