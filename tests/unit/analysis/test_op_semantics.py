"""The op table of each framework, and its selection by client."""

import pytest

from tests.support.analysis.recording_builder import write_recording
from tfdbg_broker.analysis.op_semantics import get_op_semantics
from tfdbg_broker.analysis.op_semantics.registry import load_tables


@pytest.mark.parametrize(
    ("client", "framework"),
    [("torch", "PyTorch"), ("keras", "TensorFlow"), ("import", "TensorFlow"), ("unknown", "TensorFlow")],
)
def test_client_selects_table(tmp_path, client, framework):
    assert get_op_semantics(write_recording(tmp_path, [], client=client)).framework == framework


@pytest.mark.parametrize(
    ("client", "op", "op_class", "expected"),
    [
        ("tensorflow", "RefSwitch", "switch", True),
        ("tensorflow", "SelectV2", "fill", True),
        ("tensorflow", "RealDiv", "elementwise", True),
        ("tensorflow", "CollectiveReduceV2", "collective", True),
        ("tensorflow", "BroadcastTo", "collective", False),
        ("torch", "select", "fill", False),
        ("torch", "masked_fill_", "fill", True),
        ("torch", "_foreach_div_", "division", True),
        ("torch", "aten.div.Tensor", "division", True),
        ("torch", "allreduce_", "collective", True),
        ("torch", "_log_softmax", "softmax", True),
        ("torch", "var", "variable", False),
    ],
)
def test_op_class_covers_variants_within_one_framework(client, op, op_class, expected):
    assert load_tables()[client].has_class(op, op_class) == expected
