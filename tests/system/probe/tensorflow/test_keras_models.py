"""Ordinary models train as they would without the debugger, and all of each step is recorded."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests.support.recordings import find_nodes, get_notices, list_run_tensors
from tests.support.tensorflow_programs import make_data, record_with_callback

STEPS = 2
TOKENS = np.random.default_rng(0).integers(0, 20, (4 * STEPS, 5))


def build_conv_net():
    # A bias before the normalization has only rounding noise for a gradient, which Adam would magnify.
    convolution = layers.Conv2D(3, 3, use_bias=False)
    model_layers = [convolution, layers.BatchNormalization(), layers.ReLU(), layers.Dropout(0.3)]
    return [*model_layers, layers.GlobalAveragePooling2D()], make_data(4 * STEPS, 6, 6, 2), "adam"


def build_lstm():
    return [layers.Embedding(20, 4, mask_zero=True), layers.LSTM(3, dropout=0.2)], TOKENS, "rmsprop"


def build_attention():
    class AttentionBlock(layers.Layer):
        def __init__(self):
            super().__init__()
            self.attend, self.norm = layers.MultiHeadAttention(2, 3), layers.LayerNormalization()

        def call(self, x):
            return self.norm(x + self.attend(x, x, use_causal_mask=True))

    optimizer = keras.optimizers.AdamW(clipnorm=1, epsilon=1e-4)  # the key bias gradient is also noise
    return [layers.Embedding(20, 4), AttentionBlock(), layers.Flatten()], TOKENS, optimizer


def build_mixed_precision():
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=2.0**8)
    model_layers = [layers.Dense(4, "relu", dtype="mixed_float16"), layers.Dense(3, dtype="mixed_bfloat16")]
    return model_layers, make_data(4 * STEPS, 3), optimizer


def build_gradient_accumulation():
    optimizer = keras.optimizers.SGD(gradient_accumulation_steps=2, use_ema=True)
    return [layers.Dense(3, kernel_regularizer="l2")], make_data(4 * STEPS, 3), optimizer


def record_training(broker, build, eager=False):
    models = []

    def run_program(callbacks):
        model_layers, x, optimizer = build()
        model = keras.Sequential(
            [keras.Input(x.shape[1:], dtype=x.dtype.name), *model_layers, layers.Dense(1)]
        )
        model.compile(optimizer, "mse", run_eagerly=eager)
        models.append(model)
        history = model.fit(x, make_data(len(x), 1), batch_size=4, verbose=0, callbacks=callbacks).history
        return history, model.get_weights()

    return record_with_callback(broker, run_program, exact=eager)[0], models[-1]


@pytest.mark.parametrize("eager", [False, True], ids=["traced", "eager"])
@pytest.mark.parametrize(
    "build", [build_conv_net, build_lstm, build_attention, build_mixed_precision, build_gradient_accumulation]
)
def test_every_weight_has_gradient_and_update(broker, build, eager):
    recording, model = record_training(broker, build, eager)
    assert len(recording.runs) == STEPS
    assert get_notices(recording) == {}
    last = list_run_tensors(recording, STEPS - 1)
    for weight in model.trainable_weights:
        assert len(recording[f"{weight.path}:0"]) >= STEPS
        assert list(recording[f"{weight.path}/gradient:0"].runs) == list(range(STEPS))
        updates = [f"{node.name}:0" for node in find_nodes(recording, role="update", weight=weight.path)]
        assert [tensor for tensor in last if tensor in updates]
    linked = [node for node in recording.graph.nodes.values() if node.forward]
    backward = [node for node in recording.graph.nodes.values() if node.name.startswith("gradients/")]
    assert len(linked) > 0.6 * len(backward)


def test_lstm_has_one_entry_per_time_step(broker):
    recording, _ = record_training(broker, build_lstm)
    tanh = find_nodes(recording, op="Tanh")[0]
    assert list(recording[f"{tanh.name}:0"].runs) == [0] * 5 + [1] * 5
    backward = find_nodes(recording, op="TanhGrad", forward=tanh.name)
    assert [len(recording[f"{node.name}:0"]) for node in backward] == [10]


def test_sparse_gradient_stores_rows_with_note(broker):
    recording, model = record_training(broker, build_attention)
    gradient = f"{model.weights[0].path}/gradient"
    assert recording[gradient][0].shape == (20, 4)
    assert "sparse" in recording.graph.nodes[gradient].note


class Gan(keras.Model):
    def __init__(self):
        super().__init__()
        self.generator = keras.Sequential([keras.Input((2,)), layers.Dense(3)], name="generator")
        self.critic = keras.Sequential([keras.Input((3,)), layers.Dense(1)], name="critic")
        self.optimizers = [keras.optimizers.Adam(), keras.optimizers.Adam()]
        self.built = True

    def train_step(self, real):
        losses = {}
        for submodel, sign, optimizer in zip(
            (self.critic, self.generator), (1, -1), self.optimizers, strict=True
        ):
            noise = tf.random.normal([tf.shape(real)[0], 2])
            with tf.GradientTape() as tape:
                loss = sign * tf.reduce_mean(self.critic(self.generator(noise)) - self.critic(real))
            optimizer.apply(tape.gradient(loss, submodel.trainable_weights), submodel.trainable_weights)
            losses[submodel.name] = loss
        return losses


@pytest.mark.parametrize("eager", [False, True], ids=["traced", "eager"])
def test_gan_step_with_two_optimizers_is_one_run(broker, eager):
    def run_program(callbacks):
        gan = Gan()
        gan.compile(run_eagerly=eager)
        history = gan.fit(
            make_data(12, 3), batch_size=4, shuffle=False, verbose=0, callbacks=callbacks
        ).history
        return history, gan.get_weights()

    recording, _ = record_with_callback(broker, run_program, exact=eager)
    assert len(recording.runs) == 3
    assert {"critic", "generator"} <= recording.reports.keys()
    assert len(find_nodes(recording, role="gradient")) == 4
