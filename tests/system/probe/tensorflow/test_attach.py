"""`attach` around custom loops, eager and under tf.function."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support.recordings import (
    find_nodes,
    get_last_recording,
    get_notices,
    get_source_line,
    list_run_tensors,
)
from tests.support.tensorflow_programs import build_perceptron, make_data, record_with_probe, reset_keras
from tfdbg_broker.errors import UserError
from tfdbg_broker.probe.tensorflow import attach

BOTH_MODES = pytest.mark.parametrize(
    "wrap", [tf.function, lambda function: function], ids=["traced", "eager"]
)


def get_timeline(recording, op):
    (node,) = find_nodes(recording, op=op)
    return recording[node.name]


@BOTH_MODES
def test_optimizer_step_ends_run(broker, wrap):
    def run_program(probe):
        model = build_perceptron("adam")

        @wrap
        def run_step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.tanh(model(x)))
            model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
            return loss

        return [run_step(tf.constant(make_data(5, 4, seed=seed))) for seed in range(3)], model.get_weights()

    recording, (losses, weights) = record_with_probe(broker, run_program, exact=wrap is not tf.function)
    tanh = get_timeline(recording, "Tanh")
    assert list(tanh.runs) == [0, 1, 2]
    np.testing.assert_allclose(tanh[:].sum(axis=(1, 2)), losses, rtol=1e-5)
    assert "tf.tanh(model(x))" in get_source_line(recording, find_nodes(recording, op="TanhGrad")[0])
    np.testing.assert_array_equal(recording["net/hidden/kernel/update"][-1], weights[0])


@BOTH_MODES
def test_run_records_taken_branch_and_later_names_are_stable(broker, wrap):
    def run_program(probe):
        @wrap
        def run_step(x):
            if x > 0:
                x = tf.square(tf.sqrt(x))
            return tf.square(x)

        results = []
        for x in (4.0, -3.0, 9.0):
            with probe.run():
                results.append(run_step(tf.constant(x)))
        return results

    recording, _ = record_with_probe(broker, run_program)
    assert list(get_timeline(recording, "Sqrt").runs) == [0, 2]
    squares = {get_source_line(recording, node): node for node in find_nodes(recording, op="Square")}
    assert recording[squares["return tf.square(x)"].name][:].tolist() == [16, 9, 81]
    assert not any("Sqrt" in tensor for tensor in list_run_tensors(recording, 1))


def test_op_name_is_independent_of_dispatch_path(broker):
    with attach(broker.address) as probe:
        for value in (tf.constant([1.0]), np.float32([2]), [tf.constant(3.0)]):
            with probe.run():
                tf.raw_ops.Neg(x=value)
    assert get_timeline(get_last_recording(broker), "Neg")[:].tolist() == [[-1], [-2], [-3]]


def test_nested_functions_and_loops_are_observed(broker):
    def run_program(probe):
        @tf.function
        def run_inner(x):
            return tf.tanh(x)

        @tf.function
        def run_outer(x, iteration_count):
            for _ in tf.range(iteration_count):
                x = run_inner(x)
            return x

        with probe.run():
            return run_outer(tf.constant(2.0), tf.constant(3))

    recording, result = record_with_probe(broker, run_program)
    first_value = np.tanh(2)
    np.testing.assert_allclose(
        get_timeline(recording, "Tanh")[:], [first_value, np.tanh(first_value), result], rtol=1e-6
    )


def test_outer_tape_links_gradients_to_ops_in_function(broker):
    def run_program(probe):
        weight = tf.Variable(make_data(3), name="weight")
        forward = tf.function(lambda: tf.reduce_sum(tf.sigmoid(weight)))
        with probe.run():
            with tf.GradientTape() as tape:
                loss = forward()
            return tape.gradient(loss, weight)

    recording, gradient = record_with_probe(broker, run_program)
    assert (
        find_nodes(recording, op="SigmoidGrad")[0].forward == get_timeline(recording, "Sigmoid").tensor[:-2]
    )
    np.testing.assert_array_equal(recording["weight/gradient"][0], gradient)


@BOTH_MODES
def test_scopes_nest_as_blocks_and_decorators_and_prefix_reports(broker, wrap):
    with attach(broker.address) as probe:

        @probe.scope("inner")
        def apply_tanh(x):
            probe.report(largest=tf.reduce_max(x))
            return tf.tanh(x)

        @wrap
        def run_step(x):
            with probe.scope("outer"):
                return apply_tanh(x)

        for run in range(2):
            with probe.run():
                run_step(tf.constant([1.0, 2.0 + run]))
                probe.report(rate=0.5**run)
    recording = get_last_recording(broker)
    assert len(recording["outer/inner/Tanh"]) == 2
    reported = {name: series.values.tolist() for name, series in recording.reports.items()}
    assert reported == {"outer/inner/largest": [2, 3], "rate": [1, 0.5]}


def test_write_to_fed_array_does_not_change_recorded_value(broker):
    buffer = np.ones(1000, np.float32)
    with attach(broker.address) as probe, probe.run():
        tf.negative(tf.convert_to_tensor(buffer))
        buffer[:] = 7
    recording = get_last_recording(broker)
    assert [set(recording[tensor][0].tolist()) for tensor in recording.tensors] == [{1}, {-1}]


def test_opaque_function_is_marked_and_preserves_random_sequence(broker):
    def create_traced_function():
        reset_keras()
        draw = tf.function(lambda: tf.exp(tf.random.normal([2], seed=1)))
        draw()
        return draw

    expected, draw = create_traced_function()(), create_traced_function()
    with attach(broker.address) as probe, probe.run():
        np.testing.assert_array_equal(draw(), expected)
    recording = get_last_recording(broker)
    assert [node.opaque for node in recording.graph.nodes.values()] == [True]
    assert "not observed" in "".join(get_notices(recording).values())


@pytest.mark.parametrize("read", [float, str, lambda tensor: tensor.numpy()], ids=["float", "str", "numpy"])
def test_non_finite_scalar_read_by_python_is_result(broker, read):
    with attach(broker.address) as probe:
        for x in (1.0, -1.0):
            with probe.run():
                logarithm = tf.math.log([x, x])
                logarithm.numpy()
                read(tf.reduce_mean(logarithm))
    assert [run.kind.fetches for run in get_last_recording(broker).runs] == [(), ("Mean:0",)]


def test_invalid_usage_raises_user_error(broker):
    with attach(broker.address) as probe, pytest.raises(UserError, match=r"loss= has shape \[2\]"):
        probe.report(loss=tf.ones(2))
    with pytest.raises(UserError, match="with attach"):
        attach(broker.address).report(loss=1)
    with pytest.raises(UserError, match="not a debugger address"):
        attach("http://localhost:6006/?token=1")
