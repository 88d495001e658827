"""Graph-mode models under TensorFlow's own wrapper, with its optimizer on. Each is a forked process."""

import multiprocessing

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python import debug as tf_debug

from tests.support.analysis.injected_bugs import train_each_model

tf.disable_eager_execution()
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(8, 4)).astype(np.float32)
STEP_COUNT = 6


def apply_dense(x, width, name="dense"):
    kernel = tf.get_variable(
        f"{name}/kernel", initializer=RANDOM.normal(size=(x.shape[-1], width)).astype("f")
    )
    return tf.nn.bias_add(tf.matmul(x, kernel), tf.get_variable(f"{name}/bias", initializer=tf.zeros(width)))


def get_constant_batch(step):
    return X


def get_batch_with_zero_row(step):
    return X * (np.arange(8)[:, None] != (5 if step >= 3 else -1))


def bug_saturated_softmax(x):
    probabilities = tf.nn.softmax(apply_dense(x, 3))
    logs = tf.log(probabilities)  # culprit: Log
    return -tf.reduce_mean(tf.one_hot(np.arange(8) % 3, 3) * logs), lambda step: X * 3**step


def bug_norm_of_zero(x):
    kernel = tf.get_variable("kernel", initializer=tf.ones((4, 2)))
    lengths = tf.sqrt(tf.reduce_sum(tf.square(x @ kernel), 1))  # culprit: SqrtGrad
    return tf.reduce_mean(lengths), get_batch_with_zero_row


def bug_log_behind_where(x):
    hidden = tf.square(x) * tf.get_variable("scale", initializer=tf.ones(4))
    logs = tf.log(hidden)  # culprit: Reciprocal
    return tf.reduce_mean(tf.where(hidden > 0, logs, tf.zeros_like(hidden))), get_batch_with_zero_row


def bug_missing_value_in_data(_):
    x = tf.placeholder(tf.float32, [8, 4], name="readings")  # culprit: Placeholder
    return tf.reduce_mean(tf.square(apply_dense(x, 2))), lambda step: {x: np.where(X * step > 3.5, np.nan, X)}


def bug_overflow_in_a_loop(x):
    tf.disable_control_flow_v2()

    def run_iteration(count, state):
        grown = tf.exp(state)  # culprit: Exp
        return count + 1, grown * 0.5

    _, state = tf.while_loop(
        lambda count, _: count < 4, run_iteration, [0, apply_dense(x, 2) * 0.01 + x[:, :2]]
    )
    return tf.reduce_mean(tf.tanh(state - state * 0.5)), lambda step: X * 0.3 * step


def bug_adam_without_epsilon(x):
    loss = tf.reduce_mean(tf.square(apply_dense(x * [1, 1, 1, 0], 2)))
    tf.train.AdamOptimizer(epsilon=0).minimize(loss, name="train")  # culprit: ResourceApplyAdam
    return loss, get_constant_batch


def bug_division_inside_a_scan(x):
    tf.disable_control_flow_v2()
    scale = tf.get_variable("scale", initializer=tf.ones(4))

    def scale_row(_, row):
        return scale / tf.reduce_sum(tf.abs(row))  # culprit: RealDiv

    return tf.reduce_mean(tf.scan(scale_row, x, tf.zeros(4))), get_batch_with_zero_row


def bug_fused_log_before_a_map(x):
    logs = tf.log(tf.abs(x))  # culprit: Log
    scale = tf.get_variable("scale", initializer=tf.ones(4))
    return tf.reduce_mean(tf.map_fn(lambda row: row * scale, logs[3:6])), get_batch_with_zero_row


def bug_initializer(x):
    start = tf.sqrt(tf.random.uniform([4], -2, -1, seed=1))  # culprit: Sqrt
    return tf.reduce_mean(x * tf.get_variable("scale", initializer=start)), get_constant_batch


def bug_learning_rate_schedule(x):
    tf.disable_resource_variables()
    loss, step = tf.reduce_mean(tf.square(apply_dense(x, 2))), tf.train.get_or_create_global_step()
    rate = 0.01 * tf.rsqrt(tf.cast(3 - step, tf.float32))  # culprit: Rsqrt
    tf.train.MomentumOptimizer(rate, 0.9).minimize(loss, step)
    return loss, get_constant_batch


def bug_temperature_beside_a_fed_mask(x):
    mask = tf.placeholder(tf.float32, [8, 8], name="mask")
    scores = apply_dense(x, 8) / tf.reduce_min(tf.abs(x))  # culprit: RealDiv
    loss = tf.reduce_mean(tf.nn.softmax(scores + mask) @ x)
    return loss, lambda step: {x: get_batch_with_zero_row(3), mask: np.where(np.tri(8), 0, -np.inf)}


def healthy_loss_scaler(x):
    kernel = tf.cast(tf.get_variable("kernel", initializer=tf.ones((4, 2))), tf.float16)
    loss = tf.reduce_mean(tf.square(tf.cast(tf.cast(x, tf.float16) @ kernel, tf.float32)))
    scale = tf.train.experimental.DynamicLossScale(2.0**16)
    scaler = tf.train.experimental.MixedPrecisionLossScaleOptimizer(tf.train.AdamOptimizer(), scale)
    step = scaler.minimize(loss)
    tf.get_collection_ref(tf.GraphKeys.TRAIN_OP)[:] = [step]
    return loss, get_constant_batch


def healthy_attention_mask(x):
    query, key = apply_dense(x, 4, "query"), apply_dense(x, 4, "key")
    scores = tf.where(
        np.tri(8, dtype=bool), tf.matmul(query, key, transpose_b=True), tf.fill([8, 8], -np.inf)
    )
    return tf.reduce_mean(tf.square(tf.nn.softmax(scores) @ x)), get_constant_batch


def healthy_open_clip_and_running_best(x):
    loss = tf.reduce_mean(tf.clip_by_value(apply_dense(x, 2), 0, np.inf))
    best = tf.get_variable("best", initializer=np.inf, trainable=False)
    with tf.control_dependencies([tf.assign(best, tf.minimum(best, loss))]):
        return tf.identity(loss), get_constant_batch


def train_model(model, address):
    x = tf.placeholder(tf.float32, [8, 4], name="x")
    loss, get_batch = model(x)
    if not (step_op := tf.get_collection(tf.GraphKeys.TRAIN_OP)):
        step_op = tf.train.GradientDescentOptimizer(0.01).minimize(loss)
    with tf_debug.TensorBoardDebugWrapperSession(tf.Session(), address) as session:
        session.run(tf.global_variables_initializer())
        for step in range(STEP_COUNT):
            data = get_batch(step)
            session.run([loss, step_op], data if isinstance(data, dict) else {x: data})


def train_in_subprocess(model, address):
    process = multiprocessing.get_context("fork").Process(target=train_model, args=(model, address))
    process.start()
    process.join()
    assert process.exitcode == 0, model


if __name__ == "__main__":
    train_each_model(globals(), train_in_subprocess)
