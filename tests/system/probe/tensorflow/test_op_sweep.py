"""A seeded sample of the sweep in op_sweep.py."""

import random
from collections import Counter

import pytest

from tests.system.probe.tensorflow.op_catalog import list_ops
from tests.system.probe.tensorflow.op_sweep import sweep_ops

SAMPLE_SIZES = {"keras.ops.": 20, "keras.layers.": 8, "tf.": 20}


@pytest.mark.parametrize("prefix", SAMPLE_SIZES)
def test_probe_preserves_bits_and_types_of_ops(broker, prefix):
    ops = [(name, op) for name, op in list_ops().items() if name.startswith(prefix)]
    sample = dict(random.Random(0).sample(ops, SAMPLE_SIZES[prefix]))
    counts = Counter()
    assert list(sweep_ops(broker, sample, counts)) == []
    assert len(ops) > 100
    assert counts["traced cases"] >= len(sample) // 2
    assert counts["traced cases with a gradient"] > 0
