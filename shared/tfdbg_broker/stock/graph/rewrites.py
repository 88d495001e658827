"""Identifies the nodes that TensorFlow's graph optimizer fused or generated. Imports no protobuf code."""

import re
from collections.abc import Sequence
from typing import Literal

from tfdbg_broker.proto.events import Node

OptimizerRewrite = Literal["fused", "generated"]

# A stored tag, not free text: it is what marks a fused node in every recording, so it must not be reworded.
_FUSED_TAG = "TensorFlow's optimizer fused"
_GENERATED_NAME = re.compile(
    r"(^|/)(ConstantFolding(Ctrl)?|ArithmeticOptimizer)/|__cf__\d+$|-LayoutOptimizer$"
)


def build_fusion_note(op_types: Sequence[str]) -> str:
    """Return the note that marks a node as the fusion of `op_types`, which is empty if they are unknown."""
    fused_ops = ", ".join(op_types) or "several ops"
    return f"{_FUSED_TAG} {fused_ops} into this node, so the values between them were not observed."


def get_optimizer_rewrite(node: Node) -> OptimizerRewrite | None:
    """Return how TensorFlow's optimizer produced `node`, or None if the node is as the program wrote it.

    "fused" means that the node replaces several ops. "generated" means that the optimizer created it, for
    example by constant folding.
    """
    if node.note and node.note.startswith(_FUSED_TAG):
        return "fused"
    return "generated" if _GENERATED_NAME.search(node.name) else None
