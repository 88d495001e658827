"""A small conv net that learns to classify rings and crosses, until its loss becomes NaN."""

import sys

import keras
import tensorflow as tf
from keras import layers

from tfdbg_broker.cli.demo.dataset import IMAGE_SIZE, generate_dataset
from tfdbg_broker.probe.keras import DebugCallback


def cross_entropy(is_ring: tf.Tensor, probability: tf.Tensor) -> tf.Tensor:
    """Compute the binary cross-entropy of `probability` against the labels `is_ring`."""
    ring_term = is_ring * tf.math.log(probability)
    cross_term = (1 - is_ring) * tf.math.log(1 - probability)
    return -(ring_term + cross_term)


def train_model(address: str) -> None:
    """Train the model under the debugger at `address`."""
    keras.utils.set_random_seed(0)
    images, labels = generate_dataset(1024)
    model = keras.Sequential(
        [
            keras.Input((IMAGE_SIZE, IMAGE_SIZE, 1)),
            layers.Conv2D(8, 3, activation="relu", name="conv1"),
            layers.MaxPooling2D(name="pool"),
            layers.Conv2D(16, 3, activation="relu", name="conv2"),
            layers.Flatten(name="flatten"),
            layers.Dense(16, activation="relu", name="hidden"),
            layers.Dense(1, activation="sigmoid", name="output"),
        ],
        name="net",
    )
    model.compile(keras.optimizers.SGD(0.03, momentum=0.9), cross_entropy, metrics=["binary_accuracy"])
    model.fit(images, labels, batch_size=32, epochs=3, verbose=2, callbacks=[DebugCallback(address)])


if __name__ == "__main__":
    train_model(sys.argv[1])
