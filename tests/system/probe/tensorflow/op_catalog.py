"""Enumerates the ops and layers of the installed Keras and TensorFlow, and finds valid arguments for each.

Neither package ships sample inputs. Each required parameter gets candidates by its name, and the first
combination that the library accepts, without a probe, becomes the op's sample.
"""

import inspect
import itertools
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

MAX_COMBINATIONS = 12  # of named candidates, for each family of tensors
KERAS_MODULES = ("ops", "ops.linalg", "ops.image", "activations", "losses", "random")
TENSORFLOW_MODULES = ("math", "nn", "linalg", "signal", "image", "strings", "bitwise", "random", "sets")
TENSORFLOW_MODULES += ("sparse", "ragged", "debugging", "quantization", "")
EXCLUDED = {
    "tf.print": "it writes to stderr",
    "tf.timestamp": "it reads the clock",
    "tf.image.combined_non_max_suppression": "TensorFlow aborts the process on inputs of the wrong rank",
    "keras.layers.TFSMLayer": "it reads a file",
    "keras.layers.AugMix": "TensorFlow takes minutes to compile its trace",
    "keras.layers.RandAugment": "TensorFlow takes minutes to compile its trace",
}


def create_floats(*shape, seed=0):
    return np.random.default_rng(seed).uniform(0.1, 0.9, shape).astype(np.float32)


def create_matrix(seed):
    """Return a symmetric positive definite matrix with elements in (0, 1)."""
    values = create_floats(4, 4, seed=seed)
    return (values + values.T) / 16 + np.eye(4, dtype=np.float32) * np.float32(0.7)


# Each takes a seed, so that the tensors of one call differ.
TENSOR_FAMILIES = (
    create_matrix,
    lambda seed: create_floats(2, 4, 4, 3, seed=seed),
    lambda seed: create_floats(2, 4, 3, seed=seed),
    lambda seed: create_floats(4, seed=seed),
    lambda seed: create_floats(2, 4, 4, 4, 3, seed=seed),
    lambda seed: [create_matrix(seed), create_matrix(seed + 10)],
    lambda seed: np.array([0, 1, 1, 3], np.int32) + seed % 2,
    lambda seed: np.array([[0, 1], [2, 3]], np.int32),
    lambda seed: create_matrix(seed) > 0.06,
    lambda seed: (create_floats(4, 4, 4, seed=seed) * (1 + 2j)).astype(np.complex64),
    lambda seed: np.array([b"1", b"23", b"4", b"56"], object),
    lambda seed: tf.sparse.from_dense(np.triu(create_matrix(seed))),
    lambda seed: (create_matrix(seed), create_matrix(seed + 10)),
    lambda seed: create_floats(2, 4, 4, 4, 4, 3, seed=seed),
    lambda seed: 3,
)

_CANDIDATES = {
    "axis axis1 source start begin_axis seq_axis concat_dim lower minval min_val": [0],
    "axis2 destination shift repeats num_lower num_upper pos len sequence_stride dilation_rate": [1],
    "k n N num num_or_size_splits indices_or_sections block_size kernel_size pool_size units filters rank "
    "num_heads key_dim head_dim num_query_heads num_key_value_heads output_dim height width size_ "
    "target_height target_width num_samples frame_length frame_step sequence_length num_split": [2],
    "num_segments num_classes depth num_buckets num_bins num_tokens input_dim num_partitions num_rows M "
    "fft_length window_length stop limit maxval decimals": [5],
    "rate factor delta alpha beta stddev central_fraction max_delta x_min clip_value_min clip_norm q "
    "threshold contrast_factor saturation_factor height_factor width_factor scale probabilities": [0.5],
    "x_max clip_value_max upper max_val fill_value": [0.7],
    "shape newshape new_shape target_shape size multiples crop_size output_size": [(2, 8), (2, 2), 2, (4, 4)],
    "indices segment_ids partitions ids sparse_indices": [
        np.array([0, 1, 1, 3], np.int32),
        np.array([[0, 1], [2, 3], [1, 1], [3, 0]], np.int32),
    ],
    "condition mask": [np.eye(4, dtype=bool)],
    "dtype out_type": ["float32"],
    "seed": [np.array([1, 2], np.int32)],
    "strides ksize": [1],
    "padding": ["SAME", "same", 1],
    "paddings pad_width": [((1, 1), (0, 2))],
    "begin start_indices": [(0, 0)],
    "end": [(2, 2)],
    "perm axes dims": [(1, 0), (2, 1), 1],
    "kernel filter": [create_floats(2, 2, 3, 3), create_floats(2, 3, 3), create_floats(2, 2, 2, 3, 3)],
    "bias": [create_floats(4)],
    "equation subscripts": ["ij,jk->ik"],
    "activation": ["tanh"],
    "function fn f": [keras.ops.tanh],
    "value_range": [(0.0, 1.0)],
    "pattern": ["2"],
    "rewrite message": ["text"],
    "layer": [lambda: keras.layers.LSTM(2, return_sequences=True)],
    "cell": [lambda: keras.layers.GRUCell(2)],
}
CANDIDATES = {name: values for names, values in _CANDIDATES.items() for name in names.split()}
# TensorFlow's convolutions call their kernel `filters`, which is a count in a Keras layer.
FUNCTION_CANDIDATES = CANDIDATES | {"filters": CANDIDATES["kernel"]}


class OpSample(NamedTuple):
    """`build()` returns the callable to test, which takes `arguments`."""

    build: Callable
    arguments: list


def list_ops():
    """Return each public function and layer class by its name, without aliases."""
    names_by_op = {}
    for root, paths in ((keras, KERAS_MODULES), (tf, TENSORFLOW_MODULES)):
        for path in paths:
            module, prefix = root, "keras" if root is keras else "tf"
            for part in filter(None, path.split(".")):
                module, prefix = getattr(module, part), f"{prefix}.{part}"
            for name, value in sorted(vars(module).items()):
                if (
                    inspect.isfunction(value)
                    and not name.startswith("_")
                    and is_tensor_op(prefix, name, value)
                ):
                    names_by_op.setdefault(value, f"{prefix}.{name}")
    for name, value in sorted(vars(keras.layers).items()):
        if inspect.isclass(value) and issubclass(value, keras.Layer):
            names_by_op.setdefault(value, f"keras.layers.{name}")
    return {name: value for value, name in names_by_op.items() if name not in EXCLUDED}


def is_tensor_op(prefix, name, function):
    """Return whether `function` computes on tensors. In `tf` itself, those are the ones with dispatch."""
    if prefix == "tf":
        return hasattr(function, "_tf_fallback_dispatchers")
    return not name.startswith(("get", "set_", "enable_", "disable_", "serialize", "deserialize", "experi"))


def convert_arguments(arguments):
    return tf.nest.map_structure(
        lambda value: tf.constant(value) if isinstance(value, np.ndarray) else value, arguments
    )


def call_op(function, arguments):
    if isinstance(function, keras.Layer):
        return function(*arguments, training=True)
    return function(*arguments)


def find_sample(op):
    """Return the first sample that the function or layer class `op` accepts, or None."""
    for sample in generate_layer_samples(op) if inspect.isclass(op) else generate_function_samples(op):
        try:
            call_op(sample.build(), convert_arguments(sample.arguments))
        except Exception:
            continue
        return sample
    return None


def list_required_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [
        parameter.name
        for parameter in parameters
        if parameter.default is parameter.empty and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
    ]


def generate_function_samples(function):
    names = list_required_parameters(function)
    if any(
        parameter.kind is parameter.VAR_POSITIONAL
        for parameter in inspect.signature(function).parameters.values()
    ):
        names += ["first", "second"]
    for family in TENSOR_FAMILIES:
        choices = [FUNCTION_CANDIDATES.get(name) or [family(seed)] for seed, name in enumerate(names)]
        for arguments in itertools.islice(itertools.product(*choices), MAX_COMBINATIONS):
            yield OpSample(lambda: function, list(arguments))


def generate_layer_samples(layer_class):
    names = list_required_parameters(layer_class)
    input_count = len(list_required_parameters(layer_class.call)) - 1
    choices = [CANDIDATES.get(name, [2]) for name in names]
    for values in itertools.islice(itertools.product(*choices), MAX_COMBINATIONS):

        def build(values=values):
            pairs = zip(names, values, strict=True)
            return layer_class(*[value() if name in ("layer", "cell") else value for name, value in pairs])

        for family in TENSOR_FAMILIES[:-1]:
            yield OpSample(build, [family(seed) for seed in range(input_count)])
