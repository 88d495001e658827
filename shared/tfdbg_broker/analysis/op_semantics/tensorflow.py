"""TensorFlow's op types, including those that Grappler substitutes."""

import re

from tfdbg_broker.analysis.op_semantics.table import OpSemantics, select_slots_from

SEMANTICS = OpSemantics(
    framework="TensorFlow",
    clients=("tensorflow", "keras", "stock", "import"),
    variant_pattern=re.compile(r"^Ref(?=[A-Z])|V\d$|_"),
    classes={
        "pass_through": """
            Identity Snapshot StopGradient PreventGradient EnsureShape CheckNumerics Enter Exit NextIteration
            Switch Reshape Squeeze ExpandDims Transpose
        """,
        "copy": "Identity Snapshot",
        "alias": "gradient update",
        "cast": "Cast",
        "constant": "Const HostConst",
        "fill": "Const HostConst Fill Where Select Pad",
        "mask": "Where Select Gather Slice StridedSlice ClipByValue Maximum Minimum Relu",
        "partial_write": "InplaceUpdate InplaceAdd InplaceSub",
        "collective": "*Collective* *Nccl* *AllReduce* *AllGather* *AllToAll* *ReduceScatter* Recv",
        "elementwise": """
            Add Sub Square SquaredDifference Xlogy Xlog1py Xdivy Sinh Cosh Tan Neg Abs Lgamma Digamma Maximum
            Minimum ReciprocalGrad
        """,
        "log": "Log",
        # `truediv` and `divide` are the default node names of RealDiv.
        "division": "Div RealDiv FloorDiv Mod FloorMod truediv divide",
        "modulo": "Mod FloorMod",
        "reciprocal": "Reciprocal Inv Rsqrt",
        "exponential": "Exp Expm1",
        "root": "Sqrt Rsqrt",
        "root_gradient": "SqrtGrad RsqrtGrad",
        "power": "Pow",
        "multiplication": "Mul",
        "bounded_domain": "Acos Asin Atanh Acosh Erfinv Ndtri Log1p",
        "singular_boundary": "Acos Asin Atanh Acosh",
        "mean": "Mean",
        "sum": "Sum",
        "softmax": "*Softmax",
        "decomposition": "Eig SelfAdjointEig Svd",
        "finiteness_check": "*Finite* IsNan IsInf",
        "equality": "Equal NotEqual",
        "assertion": "*Assert*",
        "variable": "Var*",
        "variable_handle": "VarHandleOp",
        "optimizer_update": "*Apply*",
        "assignment": "Assign AssignVariableOp",
        "sparse_read": "*Gather*",
        "switch": "Switch",
        "merge": "Merge",
        "loop_exit": "Exit",
        "reported_late": "Enter NextIteration",
        "list_read": """
            OptionalGetValue TensorListGetItem TensorListPopBack TensorListStack TensorListGather
            TensorListConcat
        """,
        "empty_list": "EmptyTensorList TensorListReserve OptionalNone ZerosLike FakeParam",
        "list_join": "Merge AddN TensorListConcatLists",
        "list_resize": "TensorListPopBack TensorListResize",
        "list_from_inputs": "OptionalFromValue",
        "handle_read": "StackPop TensorArrayRead TensorArrayGather TensorArrayConcat",
        "handle_gradient": "TensorArrayGrad*",
    },
    list_writes={
        "TensorListFromTensor TensorListScatter TensorListSplit": 0,
        "TensorListPushBack TensorListPushBackBatch TensorListScatterIntoExistingList": 1,
        "TensorListSetItem": 2,
    },
    handle_writes={"StackPush TensorArraySplit": 1, "TensorArrayScatter TensorArrayWrite": 2},
    # From the op definitions in tensorflow.raw_ops.
    scratch_slots={
        # Uninitialized or partly initialized memory.
        "Empty TemporaryVariable _ParallelConcatStart _ParallelConcatUpdate": (0,),
        # reserve_space_*.
        "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3 _FusedBatchNormEx": select_slots_from(3),
        "_MklNativeFusedBatchNorm _MklNativeFusedBatchNormV2": select_slots_from(3),
        "_MklNativeFusedBatchNormV3 _MklNativeFusedBatchNormEx": select_slots_from(3),
        "FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3 _FusedBatchNormGradEx": (3, 4),
        "_MklNativeFusedBatchNormGrad _MklNativeFusedBatchNormGradV2 _MklNativeFusedBatchNormGradV3": (3, 4),
        # output_c and its gradient, which only an LSTM writes; reserve_space and host_reserved.
        "CudnnRNN CudnnRNNV2 CudnnRNNV3": select_slots_from(2),
        "CudnnRNNBackprop CudnnRNNBackpropV2 CudnnRNNBackpropV3": (2,),
        # oneDNN's workspace.
        "_MklNativeMaxPool _MklNativeMaxPool3D _MklMaxPool _MklMaxPool3D _MklLRN": select_slots_from(1),
        # `flow`, a scalar that only orders ops.
        "TensorArrayV3 TensorArrayGradV3 TensorArrayGradWithShape": (1,),
        "TensorArrayWriteV3 TensorArrayScatterV3 TensorArraySplitV3": (0,),
    },
    optimizer_files=re.compile(r"/optimizers/|/optimizer_v2/|/training/optimizer\.py"),
    composite_files=re.compile(r"/(losses|layers|metrics)/|/nn(_impl)?\.py"),
    branch_scope=re.compile(r"(^|/)(then|else|body|branch\d*|cond(_\d+)?|while(_\d+)?|case(_\d+)?)/"),
)
