"""PyTorch's ATen ops, and the nodes that the PyTorch probe adds."""

import re

from tfdbg_broker.analysis.op_semantics.table import OpSemantics, select_slots_from

SEMANTICS = OpSemantics(
    framework="PyTorch",
    clients=("torch",),
    variant_pattern=re.compile(r"^(aten(::|\.))?(_foreach_)?|\..*|_"),
    classes={
        "pass_through": """
            reshape squeeze unsqueeze transpose permute t view _unsafe_view _reshape_alias alias detach clone
            contiguous
        """,
        "copy": "clone",
        "alias": "gradient update",
        "broadcast": "expand",
        "cast": "_to_copy to",
        "fill": """
            fill full full_like new_full scalar_tensor lift_fresh lift_fresh_copy masked_fill where index_fill
            index_put scatter fill_diagonal constant_pad_nd pad
        """,
        "mask": """
            where select masked_fill masked_select index index_put index_select gather slice nansum nanmean
            nan_to_num clamp clamp_min clamp_max maximum minimum relu
        """,
        "untracked_write": "modified",
        "collective": """
            *collective* *nccl* *all_reduce* *all_gather* *all_to_all* *reduce_scatter* broadcast recv
            wait_tensor
        """,
        "elementwise": """
            add sub rsub square xlogy xlog1py sinh cosh tan neg abs lgamma digamma maximum minimum addcmul
        """,
        "log": "log log2 log10",
        "division": "div divide true_divide floor_divide fmod remainder",
        "fused_division": "addcdiv",
        "modulo": "fmod remainder",
        "reciprocal": "reciprocal rsqrt",
        "exponential": "exp exp2 expm1",
        "root": "sqrt rsqrt",
        "power": "pow",
        "multiplication": "mul",
        "bounded_domain": "acos asin atanh acosh erfinv logit log1p",
        "singular_boundary": "acos asin atanh acosh",
        "mean": "mean",
        "variance": "var std var_mean std_mean",
        "sum": "sum count_nonzero",
        "softmax": "*softmax",
        "decomposition": "eig eigh svd linalg_eig linalg_eigh linalg_svd",
        "weighted_loss": "nll_loss*",
        "finiteness_check": "*finite* isnan isinf",
        "equality": "eq ne",
        "assertion": "*assert*",
        "overflow_flag": "found_inf",
        "parameter": "parameter",
        "optimizer_state": "state",
    },
    # From the schemas in ATen's native_functions.yaml. A slot counts tensors only: the op's defined results,
    # followed by the arguments that it writes without returning them.
    scratch_slots={
        # Uninitialized memory.
        "empty empty_like empty_strided empty_permuted new_empty new_empty_strided": (0,),
        "empty_quantized _empty_affine_quantized _empty_per_channel_affine_quantized": (0,),
        "resize_ resize_as_ _resize_output_ _cudnn_init_dropout_state": (0,),
        # After output, hy and cy: a workspace or reserve space, and the packed weights.
        "mkldnn_rnn_layer _cudnn_rnn miopen_rnn _lstm_mps": select_slots_from(3),
        "_thnn_fused_lstm_cell": (2,),
        "_thnn_fused_gru_cell": (1,),
        # noise, which evaluation mode does not write; buffer, which CUDA does not write.
        "rrelu_with_noise rrelu_with_noise_ rrelu_with_noise_functional log_sigmoid_forward": (1,),
        # log_alpha, which is not written beyond each sequence's length.
        "_ctc_loss": (1,),
        # offset2bag, bag_size and max_indices, which are written only in some modes.
        "_embedding_bag _embedding_bag_forward_only": select_slots_from(1),
        # reserve. The running statistics follow it, and are compared.
        "cudnn_batch_norm _batch_norm_with_update _batch_norm_with_update_functional": (3,),
        "_batch_norm_no_update": select_slots_from(1),
        # After output and logsumexp: sequence offsets, the Philox seed and offset, and a debug mask.
        "_scaled_dot_product_flash_attention _flash_attention_forward": select_slots_from(2),
        # The same, and a logsumexp that is padded, or written only when a gradient is required.
        "_scaled_dot_product_efficient_attention _efficient_attention_forward": select_slots_from(1),
        "_scaled_dot_product_cudnn_attention _cudnn_attention_forward": select_slots_from(1),
        "_scaled_dot_product_fused_attention_overrideable": select_slots_from(1),
    },
    # Keras's directories are included, since Keras can run on PyTorch.
    optimizer_files=re.compile(r"/torch/optim/|/optimizers/"),
    composite_files=re.compile(r"/torch/(nn|distributions)/|/(losses|layers|metrics)/|/nn\.py"),
)
