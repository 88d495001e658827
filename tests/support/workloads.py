"""Graph-mode models to record. Each builds into the default graph and returns (fetches, feeds of a run).

`small` and `large` are the two reference workloads of docs/performance.md.
"""

import numpy as np
import tensorflow.compat.v1 as tf

_random = np.random.RandomState(0)


def _generate_data(*shape):
    return _random.standard_normal(shape).astype("float32")


def _create_weight(name, *shape):
    return tf.Variable(_generate_data(*shape) / np.float32(np.prod(shape[:-1]) ** 0.5), name=name)


def _add_training_ops(output, feeds):
    loss = tf.reduce_mean(tf.square(output), name="loss")
    return [loss, tf.train.GradientDescentOptimizer(0.01).minimize(loss)], feeds


def _create_feed_function(placeholder, *shapes):
    """Return a function from run index to feeds.

    It cycles through one batch for each of `shapes`, so that only true constants repeat between runs.
    """
    batches = [_generate_data(*shape) for shape in shapes]
    return lambda run: {placeholder: batches[run % len(batches)]}


def _add_dense_layer(name, x, width):
    with tf.name_scope(name):
        product = tf.matmul(x, _create_weight("kernel", x.shape.as_list()[-1], width))
        return tf.nn.relu(tf.nn.bias_add(product, tf.Variable(tf.zeros(width), name="bias")))


def _build_dense_stack(batch_sizes):
    hidden = x = tf.placeholder(tf.float32, [None if len(set(batch_sizes)) > 1 else batch_sizes[0], 32], "x")
    for layer in range(16):
        hidden = _add_dense_layer(f"dense_{layer}", hidden, 32)
    return _add_training_ops(hidden, _create_feed_function(x, *[(size, 32) for size in batch_sizes]))


def build_small():
    return _build_dense_stack([16] * 7)


def build_changing_shapes():
    return _build_dense_stack(list(range(8, 71)))


def build_large():
    hidden = x = tf.placeholder(tf.float32, [32, 64, 64, 3], "x")
    for layer in range(3):
        with tf.name_scope(f"conv_{layer}"):
            kernel = _create_weight("kernel", 3, 3, hidden.shape.as_list()[-1], 16)
            hidden = tf.nn.conv2d(hidden, kernel, 1, "SAME")
            hidden = tf.nn.relu(tf.nn.bias_add(hidden, tf.Variable(tf.zeros(16), name="bias")))
    return _add_training_ops(hidden, _create_feed_function(x, *[(32, 64, 64, 3)] * 3))


def build_rnn():
    tf.disable_control_flow_v2()
    x = tf.placeholder(tf.float32, [20, 16, 64], "x")
    input_kernel, recurrent_kernel = _create_weight("inward", 64, 64), _create_weight("onward", 64, 64)
    _, state = tf.while_loop(
        lambda step, state: step < 20,
        lambda step, state: (
            step + 1,
            tf.tanh(tf.matmul(x[step], input_kernel) + tf.matmul(state, recurrent_kernel)),
        ),
        (0, tf.zeros([16, 64])),
    )
    return _add_training_ops(state, _create_feed_function(x, *[(20, 16, 64)] * 5))


def build_transformer():
    x = tf.placeholder(tf.float32, [8, 128, 128], "x")

    def project_heads(name):
        return tf.transpose(tf.reshape(x @ _create_weight(name, 128, 128), [8, 128, 4, 32]), [0, 2, 1, 3])

    def normalize_layer(value):
        mean, variance = tf.nn.moments(value, [-1], keepdims=True)
        return (value - mean) * tf.rsqrt(variance + 1e-5)

    attention = tf.nn.softmax(
        tf.matmul(project_heads("query"), project_heads("key"), transpose_b=True) / 32**0.5
    )
    context = tf.reshape(tf.transpose(attention @ project_heads("value"), [0, 2, 1, 3]), [8, 128, 128])
    hidden = normalize_layer(x + context @ _create_weight("out", 128, 128))
    expanded = tf.nn.relu(hidden @ _create_weight("up", 128, 512))
    return _add_training_ops(
        hidden + expanded @ _create_weight("down", 512, 128), _create_feed_function(x, *[(8, 128, 128)] * 3)
    )


def build_tiny_tensors():
    """Build 20,000 tensors of four elements, in 200 chains."""
    x = tf.placeholder(tf.float32, [200, 4], "x")
    chain_outputs = []
    for value in tf.unstack(x):
        for _ in range(99):
            value = tf.sin(value)
        chain_outputs.append(value)
    return [tf.add_n(chain_outputs, name="total")], _create_feed_function(x, *[(200, 4)] * 3)


def build_huge_tensor():
    """Build one tensor of 256 MB."""
    x = tf.placeholder(tf.float32, [8192, 1], "x")
    return [tf.reduce_sum(tf.multiply(x, tf.transpose(x), name="outer"))], _create_feed_function(
        x, *[(8192, 1)] * 3
    )


WORKLOADS = {
    "small": build_small,
    "changing_shapes": build_changing_shapes,
    "large": build_large,
    "rnn": build_rnn,
    "transformer": build_transformer,
    "tiny_tensors": build_tiny_tensors,
    "huge_tensor": build_huge_tensor,
}
