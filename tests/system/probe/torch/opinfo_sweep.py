"""Compares PyTorch's OpInfo samples with and without the probe.

Run `python -m tests.system.probe.torch.opinfo_sweep`. It needs its own process, because importing the
database changes PyTorch's global settings.
"""

import argparse
import itertools
import random
import sys
import tempfile
import traceback
import warnings
from collections import Counter

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves

from tests.support.broker import Broker
from tests.support.recordings import NoProbe, get_last_recording
from tests.support.torch_programs import assert_complete
from tfdbg_broker.probe.torch import attach

SAMPLES_PER_OP = 3
OPS_PER_RECORDING = 50
# Their results are uninitialized memory, so only the type, dtype, shape and strides are compared.
UNINITIALIZED_OPS = frozenset(
    {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
)


def get_op_name(op):
    return ".".join(filter(None, [op.name, op.variant_test_name]))


def seed_generators():
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)


def create_samples(op):
    """Return the first float32 samples of `op`, which are equal on every call."""
    seed_generators()
    requires_grad = op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cpu")
    # `op.sample_inputs` wraps this in an iterator that inspects the whole stack, which is very slow.
    samples = op.sample_inputs_func(op, "cpu", torch.float32, requires_grad)
    return list(itertools.islice(samples, SAMPLES_PER_OP))


def describe_value(value, compare_bits=True):
    """Return the Python types in `value`, and each tensor's metadata and bytes."""
    leaves, structure = tree_flatten(value)
    described = [type(value), structure]
    for leaf in leaves:
        if not isinstance(leaf, torch.Tensor):
            described.append((type(leaf), repr(leaf)))
            continue
        strides = leaf.stride() if leaf.layout is torch.strided else None
        dense = leaf.detach().to_dense().resolve_conj().resolve_neg()
        flat = torch.empty(dense.numel(), dtype=dense.dtype).copy_(dense.reshape(-1))
        data = flat.view(torch.uint8).numpy().tobytes() if compare_bits else None
        described.append((type(leaf), leaf.dtype, leaf.layout, leaf.shape, strides, leaf.requires_grad, data))
    return described


def list_differentiable(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]


def run_sample(op, sample, probe):
    """Run `op` on `sample` forward and backward in one run of `probe`, and return all that is observable."""
    arguments = (sample.input, sample.args, sample.kwargs)
    output = gradients = exception = None
    seed_generators()
    with warnings.catch_warnings(record=True) as caught, probe.run():
        warnings.simplefilter("always")
        try:
            output = op(sample.input, *sample.args, **sample.kwargs)
            inputs, outputs = list_differentiable(arguments), list_differentiable(output)
            if inputs and outputs:
                seeds = [torch.randn_like(item) for item in outputs]
                gradients = torch.autograd.grad(outputs, inputs, seeds, allow_unused=True)
        except Exception as error:
            exception = (type(error), str(error))
    tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
    return {
        "output": describe_value(output, op.name not in UNINITIALIZED_OPS),
        "gradients": describe_value(gradients),
        "inputs": describe_value(tensors),
        "random state": describe_value(torch.get_rng_state()),
        "exception": exception,
        "warnings": [(str(item.message), item.filename, item.lineno) for item in caught],
        "has gradients": gradients is not None,
    }


def run_op(op, probe):
    return [run_sample(op, sample, probe) for sample in create_samples(op)]


def compare_ops(ops, brokers, counts):
    """Yield a message for each difference that a probe makes to `ops`, and add to the totals in `counts`."""
    for op in ops:
        run_op(op, NoProbe())  # some warnings are issued once in a process
    expected_results = [run_op(op, NoProbe()) for op in ops]
    for result in itertools.chain.from_iterable(expected_results):
        counts.update({"samples": 1, "with gradients": result["has gradients"]})
        counts["that raise without the probe"] += result["exception"] is not None
    for flag, broker in brokers.items():
        run_count = 0
        with attach(broker.address) as probe:
            with probe.run():  # from here on, creating the samples is not recorded
                run_count += 1
            for op, expected_samples in zip(ops, expected_results, strict=True):
                was_closed = probe.recorder.closed
                for index, (actual, expected) in enumerate(
                    zip(run_op(op, probe), expected_samples, strict=True)
                ):
                    run_count += 1
                    if different := [key for key in expected if actual[key] != expected[key]]:
                        details = [actual[key] for key in different if key in ("exception", "warnings")]
                        yield f"{get_op_name(op)}, sample {index}, {flag}: different {different} {details}"
                if probe.recorder.closed and not was_closed:
                    yield f"{get_op_name(op)}, {flag}: the recording ended"
        recording = get_last_recording(broker)
        try:
            assert_complete(recording)
            assert recording.run_count == run_count
            # `chalf` returns complex32, which the store has no dtype for.
            expected_codes = ["tensor-not-observed"] if any(op.name == "chalf" for op in ops) else []
            assert [notice.code for notice in recording.notices] == expected_codes, recording.notices
        except AssertionError:
            yield f"{get_op_name(ops[0])} to {get_op_name(ops[-1])}, {flag}: {traceback.format_exc()}"
        counts["entries"] += recording.rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--random-ops", type=int, help="the size of a seeded sample of the ops")
    parser.add_argument("names", nargs="*", help="ops to run, besides that sample (default: all)")
    options = parser.parse_args()
    torch.set_num_threads(1)
    ops = [op for op in op_db if torch.float32 in op.supported_dtypes("cpu")]
    if options.names or options.random_ops:
        if unknown := set(options.names) - {op.name for op in ops}:
            parser.error(f"the database has no float32 op named {', '.join(sorted(unknown))}")
        selected = random.Random(0).sample(ops, options.random_ops or 0)
        ops = [
            op for op in ops if op.name in options.names or any(op is selected_op for selected_op in selected)
        ]
    counts, failure_count = Counter(ops=len(ops)), 0
    with (
        tempfile.TemporaryDirectory() as values_directory,
        tempfile.TemporaryDirectory() as health_directory,
        Broker(values_directory, "--record") as values_broker,
        Broker(health_directory, "--health") as health_broker,
    ):
        for batch in itertools.batched(ops, OPS_PER_RECORDING):
            for failure in compare_ops(batch, {"--record": values_broker, "--health": health_broker}, counts):
                print(failure, flush=True)
                failure_count += 1
    totals = ", ".join(f"{count} {name}" for name, count in counts.items())
    print(f"PyTorch {torch.__version__}: {totals}, {failure_count} failures")
    return 1 if failure_count else 0


if __name__ == "__main__":
    sys.exit(main())
