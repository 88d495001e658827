import pytest

from tfdbg_broker.proto.events import Node
from tfdbg_broker.stock.graph.rewrites import build_fusion_note, get_optimizer_rewrite

# As existing recordings store it.
STORED_FUSION_NOTE = (
    "TensorFlow's optimizer fused MatMul, Relu into this node, so the values between them were not observed."
)


@pytest.mark.parametrize(
    ("name", "note", "expected"),
    [
        ("dense/Relu", STORED_FUSION_NOTE, "fused"),
        ("dense/Relu", build_fusion_note([]), "fused"),
        ("ConstantFolding/truediv_recip", None, "generated"),
        ("dense/Relu", None, None),
        ("call", "The ops inside it were not observed: fused_step must stay compiled.", None),
    ],
)
def test_optimizer_rewrite_is_classified(name, note, expected):
    assert get_optimizer_rewrite(Node(name, "Relu", note=note)) == expected
