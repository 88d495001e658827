"""The contract's program in TensorFlow: eagerly, in a `tf.function`, through Keras and in a session."""

from contextlib import closing, nullcontext

import keras
import numpy as np
import tensorflow as tf

from tests.contract.probes.program import INITIAL_WEIGHT, LEARNING_RATE, TrainingResult
from tests.support.recordings import NoProbe
from tfdbg_broker.probe.keras import DebugCallback
from tfdbg_broker.probe.tensorflow import DebugSession, attach


def compute_loss(weight, features, indices):
    """Return the loss of `weight` for the rows `indices` of `features`."""
    rows = tf.gather(features, indices)
    outputs = tf.sqrt(tf.matmul(rows, weight))
    return tf.reduce_mean(outputs)


def apply_step(optimizer, weight, features, indices):
    """Update `weight` with `optimizer` for one batch of `features` and `indices`, and return the loss."""
    with tf.GradientTape() as tape:
        loss = compute_loss(weight, features, indices)
    optimizer.apply_gradients(zip(tape.gradient(loss, [weight]), [weight], strict=True))
    return loss


class TensorFlowDriver:
    """The attributes that all TensorFlow drivers share."""

    sqrt_op, gather_op, error_type, has_report_api = "Sqrt", "GatherV2", tf.errors.InvalidArgumentError, True


class EagerDriver(TensorFlowDriver):
    """Uses `attach` around eager code."""

    def compile_step(self, step):
        """Return the function that runs `step`."""
        return step

    def train(self, batches, **probe_options):
        """Train on `batches`, under a probe if there are `probe_options`."""
        weight, optimizer, losses = (
            tf.Variable(INITIAL_WEIGHT),
            keras.optimizers.SGD(LEARNING_RATE, name="sgd"),
            [],
        )
        optimizer.build([weight])
        run_step = self.compile_step(lambda *batch: apply_step(optimizer, weight, *batch))
        tensors = [tuple(map(tf.constant, batch)) for batch in batches]
        with attach(**probe_options) if probe_options else nullcontext(NoProbe()) as probe:
            for batch in tensors:
                loss = run_step(*batch)
                probe.report(loss=loss)
                losses.append(float(loss.numpy()))
        return TrainingResult(losses, weight.numpy())


class FunctionDriver(EagerDriver):
    """Uses `attach` around calls of a `tf.function`."""

    def compile_step(self, step):
        """Return `step` as a `tf.function`."""
        return tf.function(step, autograph=False)


class KerasContractModel(keras.Model):
    """Trains its one weight, and logs each batch's own loss."""

    def __init__(self):
        super().__init__(name="model")
        self.weight = self.add_weight(
            INITIAL_WEIGHT.shape, lambda shape, dtype: INITIAL_WEIGHT, name="weight"
        )
        self.built = True

    def train_step(self, data):
        """Apply one step for the batch `data`, and return the logs."""
        return {"loss": apply_step(self.optimizer, self.weight, *data)}


class KerasDriver(TensorFlowDriver):
    """Uses `DebugCallback` in `fit`."""

    def train(self, batches, **probe_options):
        """Train on `batches`, under a probe if there are `probe_options`."""
        model, losses = KerasContractModel(), {}
        model.compile(keras.optimizers.SGD(LEARNING_RATE, name="sgd"), jit_compile=False)
        dataset = tf.data.Dataset.from_tensor_slices(tuple(map(np.stack, zip(*batches, strict=True))))
        logger = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda index, logs: losses.update({index: float(logs["loss"])})
        )
        with closing(DebugCallback(**probe_options)) if probe_options else nullcontext() as callback:
            model.fit(dataset, shuffle=False, verbose=0, callbacks=list(filter(None, [callback, logger])))
        return TrainingResult([losses[index] for index in sorted(losses)], model.weight.numpy())


class SessionDriver(TensorFlowDriver):
    """Uses `DebugSession` around a `tf.compat.v1.Session`."""

    has_report_api = False

    def train(self, batches, **probe_options):
        """Train on `batches`, under a probe if there are `probe_options`."""
        with tf.Graph().as_default():
            inputs = tf.compat.v1.placeholder(tf.float32, (4, 3)), tf.compat.v1.placeholder(tf.int64, (4,))
            weight = tf.Variable(INITIAL_WEIGHT)
            loss = compute_loss(weight, *inputs)
            update = tf.compat.v1.train.GradientDescentOptimizer(LEARNING_RATE).minimize(loss)
            # `session` bypasses the wrapper, so that only the training steps are runs.
            with DebugSession(**probe_options) if probe_options else tf.compat.v1.Session() as wrapper:
                session = wrapper.session if probe_options else wrapper
                session.run(weight.initializer)
                feeds = [dict(zip(inputs, batch, strict=True)) for batch in batches]
                losses = [float(wrapper.run([loss, update], feed)[0]) for feed in feeds]
                return TrainingResult(losses, session.run(weight))
