"""The store's errors. Each is a `UserError`, and some also subclass what NumPy or a dict would raise."""

from tfdbg_broker.errors import UserError


class DamagedStore(UserError):
    """A file of the store is missing, truncated or invalid."""


class StoreAccessError(UserError):
    """The operating system refused a read, which may succeed later."""


class NewerFormat(UserError):
    """The store or recording has a format version that only a later release reads."""


class UnknownTensor(UserError, KeyError):
    """The recording has no watch with the requested name, device or debug op."""

    __str__ = UserError.__str__  # KeyError would put the message in quotes


class ValueNotKept(UserError, LookupError):
    """The entry exists, but its value was not stored, was evicted, or was uninitialized."""


class ShapesDiffer(UserError, ValueError):
    """The selected entries differ in shape or dtype, so they cannot be stacked."""


class BadIndex(UserError, IndexError):
    """An index is invalid or out of range for the recording, the timeline or the value."""


class InvalidEvent(UserError):
    """The writer skipped an event, or some of its entries, and remains usable."""
