"""Keras 3 models under DebugCallback."""

import contextlib

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from tests.support.analysis.injected_bugs import train_each_model
from tfdbg_broker.probe.keras import DebugCallback

RANDOM = np.random.default_rng(0)
BATCH_SIZE, STEP_COUNT = 4, 5
X = RANDOM.normal(size=(BATCH_SIZE * STEP_COUNT, 6)).astype(np.float32)
Y = RANDOM.integers(0, 2, (BATCH_SIZE * STEP_COUNT, 1)).astype(np.float32)
STEP_OF_ROW = np.arange(BATCH_SIZE * STEP_COUNT)[:, None] // BATCH_SIZE
ZERO_ROW_AT_STEP_3 = X * (np.arange(BATCH_SIZE * STEP_COUNT)[:, None] != 3 * BATCH_SIZE + 1)


def build_model(model_layers, x=X, loss="mse", optimizer="sgd", metrics=None):
    model = keras.Sequential([keras.Input(x.shape[1:]), *model_layers])
    model.compile(optimizer, loss, metrics=metrics)
    return model, x


def bug_standardizing_a_constant_row():
    class Standardize(layers.Layer):
        def call(self, x):
            centred, deviation = x - ops.mean(x, -1, keepdims=True), ops.std(x, -1, keepdims=True)
            return centred / deviation  # culprit: RealDiv

    return build_model([Standardize(), layers.Dense(1)], ZERO_ROW_AT_STEP_3)


def bug_custom_cross_entropy():
    def compute_loss(labels, predicted):
        negative_logs = ops.log(1 - predicted)  # culprit: Log
        return -ops.mean(labels * ops.log(predicted + 1e-7) + (1 - labels) * negative_logs)

    ones = keras.initializers.Ones()
    return build_model(
        [layers.Dense(1, "sigmoid", kernel_initializer=ones)], abs(X) * 0.2 * 3.0**STEP_OF_ROW, compute_loss
    )


def bug_softmax_overflow_beside_a_mask():
    class UnstableSoftmax(layers.Layer):
        def call(self, x):
            masked = ops.where(ops.arange(6) < 4, x, -np.inf)
            weights = ops.exp(masked)  # culprit: Exp
            return weights / ops.sum(weights, -1, keepdims=True)

    return build_model([UnstableSoftmax(), layers.Dense(1)], abs(X) * 4.0**STEP_OF_ROW)


def bug_half_precision_overflow():
    class HalfPrecision(layers.Layer):
        def call(self, x):
            half = ops.cast(x, "float16")  # culprit: Cast
            return ops.tanh(ops.cast(half - half / 2, "float32"))

    return build_model([HalfPrecision(), layers.Dense(1)], X * 30.0**STEP_OF_ROW)


def bug_distance_of_zero():
    class VectorNorm(layers.Layer):
        def call(self, x):
            squares = ops.sum(x * x, -1, keepdims=True)
            return ops.sqrt(squares)  # culprit: SqrtGrad

    return build_model(
        [layers.Dense(3, use_bias=False), VectorNorm(), layers.Dense(1)], ZERO_ROW_AT_STEP_3, optimizer="adam"
    )


def bug_division_inside_an_rnn():
    class ReciprocalCell(layers.Layer):
        state_size = 3

        def call(self, x, states):
            reciprocals = 1 / ops.abs(x)  # culprit: RealDiv
            return reciprocals, [states[0] + x]

    x = X.copy()
    x[2 * BATCH_SIZE, 1] = 0
    return build_model(
        [layers.RNN(ReciprocalCell(), return_sequences=True), layers.Flatten(), layers.Dense(1)],
        x.reshape(-1, 2, 3),
    )


def bug_metric_of_an_empty_selection():
    def compute_large_error(labels, predicted):
        errors = tf.boolean_mask(ops.abs(labels - predicted), ops.abs(predicted) > 0)
        return tf.reduce_mean(errors)  # culprit: Mean

    return build_model(
        [layers.Dense(1, use_bias=False)], X * (STEP_OF_ROW != 3), metrics=[compute_large_error]
    )


def bug_nan_loss_in_a_skipped_step():
    class Root(layers.Layer):
        def call(self, x):
            return ops.sqrt(x)  # culprit: Sqrt

    scaler = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=4.0)
    return build_model([Root(), layers.Dense(1)], abs(X) - 9 * (STEP_OF_ROW == 3), optimizer=scaler)


def bug_log_before_check_numerics():
    class CheckedLog(layers.Layer):
        def call(self, x):
            logs = ops.log(x)  # culprit: Log
            return tf.debugging.check_numerics(logs, "logs")

    return build_model([CheckedLog(), layers.Dense(1)], abs(X) - 9 * (STEP_OF_ROW == 3))


def bug_division_in_a_custom_gradient():
    @tf.custom_gradient
    def compute_magnitude(x):
        def compute_gradient(upstream):
            return upstream * x / tf.abs(x)  # culprit: RealDiv

        return tf.abs(x), compute_gradient

    class Magnitude(layers.Layer):
        def call(self, x):
            return compute_magnitude(x)

    return build_model([layers.Dense(1, use_bias=False), Magnitude()], ZERO_ROW_AT_STEP_3)


def healthy_masked_attention():
    class Causal(layers.Layer):
        def call(self, x):
            scores = ops.where(ops.tri(6, dtype="bool"), x[:, :, None] * x[:, None, :], -np.inf)
            return ops.clip(ops.sum(ops.softmax(scores) * x[:, None, :], -1), 0, np.inf)

    return build_model([layers.Dense(6), Causal(), layers.Dense(1)], optimizer="adam")


def healthy_mixed_precision_attention_under_a_loss_scaler():
    class CausalSelfAttention(layers.Layer):
        def __init__(self):
            super().__init__()
            self.heads = layers.MultiHeadAttention(2, 2, dtype="mixed_float16")

        def call(self, x):
            return ops.mean(self.heads(x, x, use_causal_mask=True), 1)

    scaler = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=2.0**20)
    return build_model([CausalSelfAttention(), layers.Dense(1)], X.reshape(-1, 3, 2), optimizer=scaler)


def train_model(build, address):
    keras.utils.set_random_seed(0)
    model, x = build()
    callback = DebugCallback(address)
    with contextlib.suppress(tf.errors.InvalidArgumentError):
        model.fit(x, Y, batch_size=BATCH_SIZE, shuffle=False, verbose=0, callbacks=[callback])
    callback.close()


if __name__ == "__main__":
    train_each_model(globals(), train_model)
