"""The states of an entry's value, and the wording for a value that is missing."""

from typing import Literal, NamedTuple

ValueState = Literal["kept", "not_kept", "evicted", "uninitialized"]


class ValueStateText(NamedTuple):
    """The wording for one `ValueState`. Every text is empty for `kept`."""

    label: str  # for a table cell
    explanation: str  # full sentences, about a tensor that was just named
    predicate: str  # follows "the value of x:0" in an error message


VALUE_STATE_TEXTS: dict[str, ValueStateText] = {
    "kept": ValueStateText("", "", ""),
    "not_kept": ValueStateText(
        "not kept", "Only its health was kept, not its value.", "was not kept, only its health"
    ),
    "evicted": ValueStateText(
        "evicted",
        "Its value was evicted because the recording reached its disk budget. Its health is still stored.",
        "was evicted because the recording reached --disk-budget",
    ),
    "uninitialized": ValueStateText(
        "uninitialized",
        "It was uninitialized, so it had no value.",
        "does not exist: the tensor was uninitialized",
    ),
}
