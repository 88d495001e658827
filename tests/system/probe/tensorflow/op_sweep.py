"""Runs Keras and TensorFlow ops with and without a probe, eager and traced, forward and backward.

`python -m tests.system.probe.tensorflow.op_sweep [PATTERN]` runs every op whose name matches the regular
expression PATTERN.
"""

import itertools
import re
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tests.support.broker import Broker
from tests.support.recordings import get_last_recording
from tests.support.tensorflow_programs import assert_complete, reset_keras
from tests.system.probe.tensorflow.op_catalog import call_op, convert_arguments, find_sample, list_ops
from tfdbg_broker.probe.tensorflow import attach

MODES = ("eager", "traced")
OPS_PER_RECORDING = 20
ROUNDING_TOLERANCE = 1e-5


class SampleOutcome(NamedTuple):
    types: str  # of the op's results, as the calling code sees them; or the exception's
    values: list  # dtype, shape and bytes of each result and gradient
    gradient_count: int = 0


def describe_types(value):
    if isinstance(value, dict):
        return f"{type(value).__name__}({ {key: describe_types(item) for key, item in value.items()} })"
    if isinstance(value, list | tuple):
        return f"{type(value).__name__}({', '.join(map(describe_types, value))})"
    return type(value).__name__


def list_tensors(structure):
    return [value for value in tf.nest.flatten(structure, expand_composites=True) if tf.is_tensor(value)]


def list_differentiable(structure):
    return [
        tensor for tensor in list_tensors(structure) if tensor.dtype.is_floating or tensor.dtype.is_complex
    ]


def encode_bits(tensor):
    array = np.asarray(tensor)
    return array.dtype.str, array.shape, array.tolist() if array.dtype == object else array.tobytes()


def execute_sample(sample, mode, with_gradient):
    """Return the outcome of two calls of `sample`. The second one shows the state that the first left."""
    reset_keras()
    function, types = sample.build(), []
    if isinstance(function, keras.Layer):
        call_op(function, convert_arguments(sample.arguments))  # creates the weights

    def run_step(*arguments):
        with tf.GradientTape() as tape:
            sources = list_differentiable(arguments) if with_gradient else []
            tape.watch(sources)
            results = call_op(function, arguments)
            # Squaring makes each element's gradient depend on its value.
            targets = [tf.square(tensor) for tensor in list_differentiable(results) if with_gradient]
        sources += getattr(function, "trainable_weights", [])
        gradients = tape.gradient(targets, sources) if targets and sources else []
        types.append(describe_types([results, gradients]))
        return list_tensors(results), list_tensors(gradients)

    try:
        run_step = tf.function(run_step, autograph=False) if mode == "traced" else run_step
        calls = [run_step(*convert_arguments(sample.arguments)) for _ in range(2)]
    except Exception as error:
        return SampleOutcome(f"raises {type(error).__name__}", [])
    return SampleOutcome(types[-1], list(map(encode_bits, tf.nest.flatten(calls))), len(calls[0][1]))


def compute_baseline(sample, mode):
    """Return the outcome of `sample` without a probe, and whether the op has a gradient."""
    expected = execute_sample(sample, mode, with_gradient=True)
    if expected.types.startswith("raises"):
        return execute_sample(sample, mode, with_gradient=False), False
    return expected, True


def describe_difference(actual, expected, tolerance=0.0):
    """Return how the outcomes differ, or None. `tolerance` is relative to a result's largest element."""
    if actual.types != expected.types:
        return f"got {actual.types}, expected {expected.types}"
    for index, (actual_value, expected_value) in enumerate(zip(actual.values, expected.values, strict=True)):
        if actual_value == expected_value:
            continue
        if actual_value[:2] != expected_value[:2] or np.dtype(actual_value[0]).kind not in "fc":
            return f"result {index} is {actual_value}, expected {expected_value}"
        actual_array, expected_array = (
            np.frombuffer(actual_value[2], actual_value[0]),
            np.frombuffer(expected_value[2], expected_value[0]),
        )
        scale = max(1.0, np.abs(expected_array[np.isfinite(expected_array)]).max(initial=0))
        if not (
            tolerance
            and np.allclose(actual_array, expected_array, rtol=0, atol=tolerance * scale, equal_nan=True)
        ):
            return (
                f"result {index} differs by {np.abs(actual_array - expected_array).max():.3g} in {scale:.3g}"
            )
    return None


@contextmanager
def disable_graph_optimizer():
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})


def compare_cases(broker, samples, cases, failures):
    """Return the actual and expected outcome of each `(name, mode)` in `cases`, from one recording.

    A fault of the recording is appended to `failures`.
    """
    baselines = {(name, mode): compute_baseline(samples[name], mode) for name, mode in cases}
    outcomes = {}
    if not cases:
        return outcomes
    with attach(broker.address) as probe:
        for (name, mode), (expected, with_gradient) in baselines.items():
            with probe.run():
                outcomes[name, mode] = execute_sample(samples[name], mode, with_gradient), expected
            if probe.recorder.closed:
                failures.append(f"{name} ({mode}): the recording ended")
                return outcomes
    recording = get_last_recording(broker)
    try:
        assert_complete(recording)
        assert len(recording.runs) == len(cases), f"it has {len(recording.runs)} runs"
    except AssertionError as error:
        failures.append(f"the recording of {cases[0][0]} to {cases[-1][0]}: {error}")
    return outcomes


def sweep_batch(broker, ops, counts):
    """Return the failures among the `(name, op)` pairs `ops`, and add the totals to `counts`."""
    samples = {name: sample for name, op in ops if (sample := find_sample(op))}
    counts.update({"ops": len(ops), "ops with a sample": len(samples)})
    failures, rounded_cases = [], []
    outcomes = compare_cases(broker, samples, list(itertools.product(samples, MODES)), failures)
    for (name, mode), (actual, expected) in outcomes.items():
        counts[f"{mode} cases" if expected.values else f"{mode} cases that raise or return no tensor"] += 1
        counts[f"{mode} cases with a gradient"] += bool(expected.gradient_count)
        if difference := describe_difference(actual, expected, ROUNDING_TOLERANCE * (mode == "traced")):
            failures.append(f"{name} ({mode}): {difference}")
        elif describe_difference(actual, expected):
            rounded_cases.append((name, mode))
    # Grappler cannot fuse or reassociate ops across a watched tensor. Nothing else may change a bit.
    counts["traced cases that round differently under Grappler"] += len(rounded_cases)
    with disable_graph_optimizer():
        outcomes = compare_cases(broker, samples, rounded_cases, failures)
    for (name, _), (actual, expected) in outcomes.items():
        if difference := describe_difference(actual, expected):
            failures.append(f"{name} (traced, without Grappler): {difference}")
    return failures


def sweep_ops(broker, ops, counts):
    """Yield a description of each failure among `ops`, a dict by name, and add the totals to `counts`."""
    for batch in itertools.batched(ops.items(), OPS_PER_RECORDING):
        yield from sweep_batch(broker, batch, counts)
        print(f"Swept {counts['ops']} of {len(ops)} ops, up to {batch[-1][0]}", flush=True)


def main(pattern=""):
    warnings.simplefilter("ignore")
    tf.get_logger().setLevel("ERROR")
    ops = {name: op for name, op in list_ops().items() if re.search(pattern, name)}
    counts = Counter(failures=0)
    with tempfile.TemporaryDirectory() as directory, Broker(directory, "--record") as broker:
        for failure in sweep_ops(broker, ops, counts):
            counts["failures"] += 1
            print(f"FAILED {failure}", flush=True)
    for name, count in sorted(counts.items()):
        print(f"{name}: {count}")
    return bool(counts["failures"] or not counts["ops with a sample"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
