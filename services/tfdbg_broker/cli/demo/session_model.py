"""The same net and the same bug in a v1 session, debugged through TensorFlow's own wrapper."""

import sys

import tensorflow.compat.v1 as tf
from tensorflow.python.debug.wrappers.grpc_wrapper import TensorBoardDebugWrapperSession

from tfdbg_broker.cli.demo.dataset import IMAGE_SIZE, generate_dataset

BATCH_SIZE = 32


def add_convolution(inputs: tf.Tensor, channels: int, name: str) -> tf.Tensor:
    """Apply a 3x3 convolution with `channels` outputs and a ReLU to `inputs`, in the scope `name`."""
    with tf.variable_scope(name):
        kernel = tf.get_variable("kernel", [3, 3, inputs.shape[-1], channels])
        bias = tf.get_variable("bias", [channels], initializer=tf.zeros_initializer())
        return tf.nn.relu(tf.nn.conv2d(inputs, kernel, 1, "VALID") + bias)


def add_dense(inputs: tf.Tensor, units: int, name: str) -> tf.Tensor:
    """Apply a linear layer with `units` outputs to `inputs`, in the scope `name`."""
    with tf.variable_scope(name):
        kernel = tf.get_variable("kernel", [inputs.shape[-1], units])
        bias = tf.get_variable("bias", [units], initializer=tf.zeros_initializer())
        return tf.matmul(inputs, kernel) + bias


def cross_entropy(is_ring: tf.Tensor, probability: tf.Tensor) -> tf.Tensor:
    """Compute the binary cross-entropy of `probability` against the labels `is_ring`."""
    with tf.name_scope("cross_entropy"):
        ring_term = is_ring * tf.log(probability)
        cross_term = (1 - is_ring) * tf.log(1 - probability)
        return -(ring_term + cross_term)


def train_model(address: str) -> None:
    """Train the model under the debugger at `address`."""
    tf.disable_eager_execution()
    tf.set_random_seed(0)
    images, labels = generate_dataset(1024)
    image = tf.placeholder(tf.float32, [BATCH_SIZE, IMAGE_SIZE, IMAGE_SIZE, 1], name="image")
    is_ring = tf.placeholder(tf.float32, [BATCH_SIZE, 1], name="is_ring")
    features = tf.nn.max_pool2d(add_convolution(image, 8, "conv1"), 2, 2, "VALID", name="pool")
    features = tf.reshape(add_convolution(features, 16, "conv2"), [BATCH_SIZE, -1], name="flatten")
    hidden = tf.nn.relu(add_dense(features, 16, "hidden"), name="hidden/Relu")
    probability = tf.sigmoid(add_dense(hidden, 1, "output"), name="output/Sigmoid")
    loss = tf.reduce_mean(cross_entropy(is_ring, probability), name="loss")
    step = tf.train.MomentumOptimizer(0.03, 0.9).minimize(loss)

    # Without these, TensorFlow's optimizer fuses or removes some of the nodes above.
    config = tf.ConfigProto()
    config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    session = tf.Session(config=config)
    session.run(tf.global_variables_initializer())

    session = TensorBoardDebugWrapperSession(session, address)
    for epoch in range(1, 4):
        for start in range(0, len(images), BATCH_SIZE):
            batch = slice(start, start + BATCH_SIZE)
            value, _ = session.run([loss, step], {image: images[batch], is_ring: labels[batch]})
        print(f"Epoch {epoch}/3 - loss: {value:.4f}", flush=True)


if __name__ == "__main__":
    train_model(sys.argv[1])
