"""Trains until its input ends, and prints what it computed: `training_client.py KIND ADDRESS`.

Before each step it computes the step's values without the debugger, and prints their digests. The tensors
that hold them in the debugged step are all under the scope `kept`. It also runs on Python 3.7.
"""

import hashlib
import itertools
import json
import sys
import threading
import time

import numpy as np

CHUNKED_ELEMENT_COUNT = 1_100_000  # above the size at which a stock client splits a tensor into chunks
STEP_INTERVAL_SECONDS = 0.02


def compute_digest(value):
    value = np.asarray(value)
    data = repr(value.tolist()).encode() if value.dtype.kind in "OS" else value.tobytes()
    dtype = "string" if value.dtype.kind in "OS" else value.dtype.name
    return f"{dtype}{list(value.shape)}:{hashlib.sha1(data).hexdigest()[:16]}"


def make_batch(step):
    return np.random.RandomState(step).normal(size=(1 + step % 5, 8)).astype(np.float32)


def train_tensorflow(kind, address):
    import tensorflow.compat.v1 as tf

    tf.disable_eager_execution()
    step, size = tf.placeholder(tf.int32, []), tf.placeholder(tf.int32, [])
    batch = tf.placeholder(tf.float32, [None, 8])
    weights = tf.Variable(np.linspace(-1, 1, 32, dtype=np.float32).reshape(8, 4), use_resource=True)
    hidden = tf.tanh(tf.matmul(batch, weights))
    loss = tf.reduce_mean(tf.square(hidden - 0.5))
    values = {
        "mark": step,
        "hidden": hidden,
        "loss": loss,
        "wide": tf.range(size) + step,
        "text": tf.as_string([step, size]),
        "seldom": tf.fill([3], step // 7),
        "constant": tf.constant([1.5, np.nan]),
    }
    kept = [tf.identity(value, f"kept/{name}") for name, value in values.items()]
    train = tf.train.GradientDescentOptimizer(0.01).minimize(loss)
    config = tf.ConfigProto()
    config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    plain = tf.Session(config=config)
    plain.run(tf.global_variables_initializer())
    if kind == "stock":
        from tensorflow.python.debug.wrappers.grpc_wrapper import (
            TensorBoardDebugWrapperSession as DebugWrapper,
        )
    else:
        from tfdbg_broker.probe.tensorflow import DebugSession as DebugWrapper
    debugged = DebugWrapper(plain, address)

    def compute_step(number, element_count, watched):
        feeds = {step: number, size: element_count, batch: make_batch(number)}
        if not watched:
            return plain.run(kept, feeds)
        result = debugged.run([kept, train], feeds)
        if isinstance(result, Exception):  # the stock wrappers return their errors
            raise result
        return result[0]

    with debugged:
        run_steps(compute_step)


def train_torch(address):
    import torch

    from tfdbg_broker.probe.torch import attach

    torch.set_num_threads(1)
    weights = torch.linspace(-1, 1, 32).reshape(8, 4).requires_grad_()
    with attach(address) as probe:

        def forward(number, element_count):
            step = torch.tensor(number, dtype=torch.int32)
            hidden = torch.tanh(torch.from_numpy(make_batch(number)) @ weights)
            loss = (hidden - 0.5).square().mean()
            wide = torch.arange(element_count, dtype=torch.int32) + step
            values = {"mark": step, "hidden": hidden, "loss": loss, "wide": wide, "constant": torch.ones(2)}
            kept = []
            for name, value in [(name, value.detach()) for name, value in values.items()]:
                with probe.scope(f"kept/{name}"):
                    kept.append(value.clone())
            return loss, kept

        def compute_step(number, element_count, watched):
            if not watched:
                return [value.numpy() for value in forward(number, element_count)[1]]
            with probe.run():
                loss, kept = forward(number, element_count)
                (gradient,) = torch.autograd.grad(loss, weights)
                weights.data.sub_(0.01 * gradient)
            return [value.numpy() for value in kept]

        with probe.run():  # from here on, what happens between runs is not observed
            pass
        run_steps(compute_step)


def run_steps(compute_step):
    paces = ["light"]
    listener = threading.Thread(target=lambda: paces.extend(map(str.strip, sys.stdin)), daemon=True)
    listener.start()
    for step in itertools.count():
        if not listener.is_alive():
            return
        element_count = CHUNKED_ELEMENT_COUNT if paces[-1] == "heavy" or step % 40 == 39 else 20_000
        digests = [compute_digest(value) for value in compute_step(step, element_count, watched=False)]
        print_json(digests=digests, began=time.monotonic())
        try:
            is_unchanged = digests == [
                compute_digest(value) for value in compute_step(step, element_count, watched=True)
            ]
            print_json(ended=time.monotonic(), changed=not is_unchanged)
        except Exception as error:
            print_json(ended=time.monotonic(), error=repr(error)[:300])
        time.sleep(STEP_INTERVAL_SECONDS)


def print_json(**fields):
    print(json.dumps(fields), flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "torch":
        train_torch(sys.argv[2])
    else:
        train_tensorflow(*sys.argv[1:])
