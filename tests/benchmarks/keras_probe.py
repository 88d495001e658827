"""The time that a debugger adds to a Keras step, for the probe and for TensorFlow's own tools.

Arguments select among small, large and session.
"""

import contextlib
import os
import shutil
import sys
import tempfile

os.environ |= {"TF_CPP_MIN_LOG_LEVEL": "3", "CUDA_VISIBLE_DEVICES": ""}

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.debug.wrappers import grpc_wrapper

from tests.benchmarks._measure import (
    ResultTable,
    compare_timers,
    format_duration,
    measure_step_seconds,
    start_temporary_broker,
)
from tests.support import workloads
from tfdbg_broker.probe.tensorflow import DebugSession, attach

STEP_COUNTS = {"small": 200, "large": 8}
CHECK_NUMERICS = "`enable_check_numerics`"
WATCH_NOTHING = ("--record", "^nothing$")
# Each case has a description, the broker's options, and the baselines to compare with.
CASES = {
    "small": [
        ("health of every op", ("--health",), [CHECK_NUMERICS, "`FULL_HEALTH`"]),
        ("every value", ("--record",), ["`FULL_TENSOR`"]),
        ("nothing watched", WATCH_NOTHING, []),
    ],
    "large": [
        ("health of every op", ("--health",), [CHECK_NUMERICS, "`FULL_HEALTH`"]),
        ("every value", ("--record",), ["`FULL_TENSOR`"]),
        ("nothing watched", WATCH_NOTHING, []),
    ],
}


def build_training_step(name):
    """Return the training step of a new model `name`. Its first call traces it under the active debugger."""
    keras.utils.set_random_seed(0)
    if name == "small":
        shape, layers = (16, 32), [keras.layers.Dense(32, "relu") for _ in range(16)]
    else:
        shape = (32, 64, 64, 3)
        layers = [keras.layers.Conv2D(16, 3, padding="same", activation="relu") for _ in range(3)]
    model = keras.Sequential([keras.Input(shape[1:]), *layers])
    model.compile("sgd", "mse")
    random = np.random.default_rng(0)
    x, y = (
        random.standard_normal(array_shape, np.float32)
        for array_shape in (shape, (shape[0], *model.output_shape[1:]))
    )
    return lambda: model.train_on_batch(x, y)


@contextlib.contextmanager
def enable_numerics_check():
    tf.debugging.enable_check_numerics()
    yield lambda: None
    tf.debugging.disable_check_numerics()


@contextlib.contextmanager
def enable_dump(mode):
    directory = tempfile.mkdtemp()
    writer = tf.debugging.experimental.enable_dump_debug_info(directory, mode, circular_buffer_size=-1)
    yield writer.FlushExecutionFiles
    tf.debugging.experimental.disable_dump_debug_info()
    shutil.rmtree(directory)


@contextlib.contextmanager
def attach_probe(broker):
    with attach(broker.address) as probe:
        yield probe.recorder.drain


def build_timer(name, debugger):
    def time_steps(step_count):
        with debugger() as drain:
            step = build_training_step(name)
            measure_step_seconds(step, 3, drain)
            return measure_step_seconds(step, step_count, drain)

    return time_steps


def benchmark_keras(table, name):
    baselines = {
        CHECK_NUMERICS: enable_numerics_check,
        "`FULL_HEALTH`": lambda: enable_dump("FULL_HEALTH"),
        "`FULL_TENSOR`": lambda: enable_dump("FULL_TENSOR"),
    }
    for description, options, baseline_names in CASES[name]:
        with start_temporary_broker(*options) as broker:
            debuggers = {
                "none": lambda: contextlib.nullcontext(lambda: None),
                "probe": lambda: attach_probe(broker),
            }
            debuggers |= {baseline: baselines[baseline] for baseline in baseline_names}
            # A small difference needs more steps.
            step_count = STEP_COUNTS[name] * (1 if baseline_names else 5)
            times = compare_timers(
                {key: build_timer(name, debugger) for key, debugger in debuggers.items()}, step_count
            )
        plain, added = times["none"], times["probe"] - times["none"]
        for baseline in baseline_names:
            table.add_comparison(f"{name}, {description}", added, baseline, times[baseline] - plain)
        if not baseline_names:
            step = f"the step: {format_duration(plain)}"
            table.add_row(f"{name}, {description}", format_duration(added), step, f"{added / plain:.0%}")


def benchmark_session(table):
    with tf.Graph().as_default(), start_temporary_broker(*WATCH_NOTHING) as broker:
        fetches, feeds = workloads.WORKLOADS["small"]()
        plain = tf.compat.v1.Session()
        plain.run(tf.compat.v1.global_variables_initializer())
        stock = grpc_wrapper.TensorBoardDebugWrapperSession(plain, broker.address)
        with DebugSession(plain, broker.address) as debug_session:

            def build_session_timer(wrapper):
                return lambda step_count: measure_step_seconds(
                    lambda: wrapper.run(fetches, feeds(0)), step_count
                )

            times = compare_timers(
                {"probe": build_session_timer(debug_session), "stock": build_session_timer(stock)}, 100
            )
    description = "`DebugSession`, small, nothing watched: the whole run"
    table.add_comparison(description, times["probe"], "stock wrapper", times["stock"])


def main(names):
    tf.get_logger().setLevel("ERROR")
    table = ResultTable("Keras 3: time added to a step")
    for name in names:
        benchmark_session(table) if name == "session" else benchmark_keras(table, name)


if __name__ == "__main__":
    main(sys.argv[1:] or [*STEP_COUNTS, "session"])
