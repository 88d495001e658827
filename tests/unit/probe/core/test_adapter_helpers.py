import numpy as np
import pytest

from tfdbg_broker.errors import UserError
from tfdbg_broker.probe.core import PatchSet, is_non_finite_origin, require_scalar, to_scalar, wrap_function

FINITE, NAN, INFINITE = (0, 0), (1, 0), (0, 1)


@pytest.mark.parametrize(
    ("inputs", "outputs", "expected"),
    [
        ([FINITE], [FINITE], False),
        ([], [INFINITE], True),
        ([FINITE], [FINITE, NAN], True),
        ([INFINITE], [NAN], True),
        ([FINITE, INFINITE], [INFINITE], False),
        ([NAN], [NAN], False),
        ([NAN], [INFINITE], False),
    ],
)
def test_origin_creates_non_finite_value_or_converts_infinity(inputs, outputs, expected):
    assert is_non_finite_origin(iter(inputs), outputs) == expected


def test_patches_restore_original_descriptors():
    class PatchedOwner:
        get_value = staticmethod(lambda: 1)

    patches = PatchSet()
    for value in (2, 3):
        patches.replace_attribute(PatchedOwner, "get_value", staticmethod(lambda value=value: value))
    with pytest.raises(KeyError), wrap_function(PatchedOwner, "get_value", lambda original: original() + 1):
        assert patches and PatchedOwner.get_value() == 4
        raise KeyError
    assert PatchedOwner().get_value() == 3
    patches.restore_all()
    assert not patches and PatchedOwner().get_value() == 1


@pytest.mark.parametrize(("value", "actual"), [(np.ones(2), r"shape \[2\]"), ("1", "str"), (1j, "complex")])
def test_non_scalar_report_value_is_rejected(value, actual):
    assert to_scalar(value) is None
    with pytest.raises(UserError, match=f"loss= has {actual}"):
        require_scalar("loss", value)
