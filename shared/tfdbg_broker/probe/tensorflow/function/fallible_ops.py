"""Decides which traced ops can raise at run time. An op that is not known to be safe is assumed to."""

import re
from typing import Any

from tfdbg_broker.probe.tensorflow.function.function_def import OpNode

# These accept any shape and any value.
_is_infallible = re.compile(
    r"Const|NoOp|Identity|IdentityN|StopGradient|ReadVariableOp|Shape|ShapeN|Size|Rank|Cast|ZerosLike|OnesLike"
    r"|Neg|Abs|Sign|Square|Sqrt|Rsqrt|Exp|Expm1|Log|Log1p|Sin|Cos|Tanh|Sigmoid|Erf|Erfc|Floor|Ceil|Round"
    r"|Relu|Relu6|LeakyRelu|Elu|Selu|Softplus|Softsign|IsFinite|IsNan|IsInf|LogicalNot|OptionalFromValue"
    r"|OptionalNone|OptionalHasValue"
    # The shapes that a gradient op receives were checked by its forward op.
    r"|(Relu6?|LeakyRelu|Elu|Selu|Softplus|Softsign|Tanh|Sigmoid|Sqrt|Rsqrt|BiasAdd)Grad|BroadcastGradientArgs"
).fullmatch
# These accept any value of any dtype, and raise only if their inputs do not broadcast.
_is_broadcasting = re.compile(
    r"Add|AddV2|Sub|Mul|Maximum|Minimum|SquaredDifference|Equal|NotEqual|Less|LessEqual|Greater|GreaterEqual"
    r"|LogicalAnd|LogicalOr|SelectV2|DivNoNan|MulNoNan"
).fullmatch
_is_float_broadcasting = re.compile(r"RealDiv|Div|Pow|FloorDiv|FloorMod|Atan2").fullmatch
# These accept any floating-point value, and tracing has checked their static shapes and constant arguments.
_is_shape_checked = re.compile(
    r"MatMul|BatchMatMulV[23]|Einsum|BiasAdd|AddN|Select|Sum|Mean|Prod|Max|Min|All|Any|ArgMax|ArgMin"
    r"|Reshape|ExpandDims|Squeeze|Transpose|Tile|Fill|BroadcastTo|ConcatV2|Pack|Unpack|Split|SplitV|Slice"
    r"|StridedSlice|StridedSliceGrad|Pad|Softmax|LogSoftmax|SoftmaxCrossEntropyWithLogits"
).fullmatch
_is_assignment = re.compile(r"Assign(Add|Sub)?VariableOp").fullmatch


def can_raise(op_node: OpNode) -> bool:
    """Return whether the op `op_node` may reject its inputs, or block, when it runs."""
    if _is_infallible(op_node.op):
        return False
    if op_node.source is None:
        return True
    inputs = list(op_node.source.inputs)
    if _is_assignment(op_node.op):
        return not _have_static_shapes(inputs[1:])
    if _is_broadcasting(op_node.op) or (_is_float_broadcasting(op_node.op) and inputs[0].dtype.is_floating):
        arrays = [tensor for tensor in inputs if tensor.shape.rank != 0]
        return len(arrays) > 1 and not _have_static_shapes(arrays)
    if _is_shape_checked(op_node.op):
        has_computed_index = any(tensor.dtype.is_integer and tensor.op.type != "Const" for tensor in inputs)
        return has_computed_index or not _have_static_shapes(inputs)
    return True


def _have_static_shapes(tensors: list[Any]) -> bool:
    return all(tensor.shape.is_fully_defined() for tensor in tensors)
