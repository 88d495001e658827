"""Writes Debugger V2 directories of small programs that take the log of zero in their fourth step."""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.debug.lib import debug_events_writer

ROOT = Path(sys.argv[1])
MODES = ["NO_TENSOR", "SHAPE", "CURT_HEALTH", "CONCISE_HEALTH", "FULL_HEALTH", "FULL_TENSOR"]
STEP_COUNT = 5


def create_batch(step):
    return np.array([[4, 3 - min(step, 3)]], np.float32)


@tf.function
def compute_log(x):
    return tf.math.log(x)  # culprit: nested


def train_model(wrap, nested=False):
    weight = tf.Variable([[1.0], [2.0]], name="weight")

    def run_step(x):
        with tf.GradientTape() as tape:
            if nested:
                features = tf.cond(tf.reduce_sum(x) > 0, lambda: compute_log(x * 2), lambda: x)
            else:
                features = tf.math.log(x)  # culprit: plain
            loss = tf.reduce_mean(features @ weight)
        weight.assign_sub(0.01 * tape.gradient(loss, weight))
        return loss

    run_step = wrap(run_step)
    for step in range(STEP_COUNT):
        run_step(tf.constant(create_batch(step)))


class Logarithm(keras.layers.Layer):
    def call(self, x):
        return keras.ops.log(x)  # culprit: keras


def fit_model():
    model = keras.Sequential([keras.Input((2,)), Logarithm(), keras.layers.Dense(1)])
    model.compile("adam", "mse", jit_compile=False)
    x = np.concatenate([create_batch(step) for step in range(STEP_COUNT)])
    model.fit(x, np.ones((STEP_COUNT, 1), np.float32), batch_size=1, shuffle=False, verbose=0)


def run_session(worker_directory=None):
    """Run a graph in a session. With `worker_directory`, it writes its own files there, as a worker does."""
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [1, 2], name="x")
        loss = tf.reduce_mean(tf.math.log(x))  # culprit: session
    for op in graph.get_operations() if worker_directory else ():
        if op.type == "DebugIdentityV2":
            urls = tf.compat.v1.AttrValue(list={"s": [f"file://{worker_directory}".encode()]})
            op._set_attr("debug_urls", urls)
    with tf.compat.v1.Session(graph=graph) as session:
        for step in range(STEP_COUNT):
            session.run(loss, {x: create_batch(step)})


def run_cluster():
    worker_directory = ROOT / "worker"
    run_session(worker_directory)
    debug_events_writer.DebugEventsWriter(str(worker_directory), "").Close()
    for path in list(worker_directory.iterdir()):
        path.rename(ROOT / "workers" / f"{path.stem}-worker{path.suffix}")


def cast_to_each_dtype():
    for dtype in (tf.float16, tf.bfloat16, tf.float64, tf.int8, tf.int64, tf.uint32, tf.bool, tf.complex64):
        tf.cast(tf.constant(3.0), dtype)
        tf.cast(tf.constant([0.0, 2.0]), dtype)
    tf.strings.upper(tf.constant([b"a\xff", b""]))


def dump_program(name, mode, program, *arguments, buffer_size=-1):
    tf.debugging.experimental.enable_dump_debug_info(str(ROOT / name), mode, circular_buffer_size=buffer_size)
    program(*arguments)
    tf.debugging.experimental.disable_dump_debug_info()


for mode in MODES:
    dump_program(f"function/{mode}", mode, train_model, tf.function)
    dump_program(f"eager/{mode}", mode, train_model, lambda function: function)
dump_program("nested", "FULL_HEALTH", train_model, tf.function, True)
dump_program("keras", "FULL_HEALTH", fit_model)
dump_program("session", "FULL_HEALTH", run_session)
dump_program("workers", "FULL_HEALTH", run_cluster)
dump_program("dtypes", "FULL_TENSOR", cast_to_each_dtype)
dump_program("buffered", "FULL_HEALTH", train_model, tf.function, buffer_size=30)
