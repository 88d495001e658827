"""The training program that every driver implements, with its NumPy reference.

One step, with the weight `w` and a batch `(features, indices)`:

    outputs = sqrt(gather(features, indices) @ w)
    loss = mean(outputs)
    w -= LEARNING_RATE * gradient(loss, w)
"""

from typing import NamedTuple, Protocol

import numpy as np

LEARNING_RATE = 0.125
INITIAL_WEIGHT = np.array([[1.0, 2.0], [0.5, 1.5], [2.0, 1.0]], np.float32)
STEP_COUNT = 3


class TrainingBatch(NamedTuple):
    """The inputs of one step."""

    features: np.ndarray  # float32, 4 x 3
    indices: np.ndarray  # int64, 4


class TrainingResult(NamedTuple):
    """What the framework itself returned."""

    losses: list[float]
    final_weight: np.ndarray


class ReferenceStep(NamedTuple):
    """The values of one step, computed with NumPy."""

    weight: np.ndarray
    outputs: np.ndarray
    gradient: np.ndarray
    updated_weight: np.ndarray


class ProbeDriver(Protocol):
    """Runs the program in one framework, through one kind of probe."""

    sqrt_op: str  # op types, as the probe records them
    gather_op: str
    error_type: type[Exception]  # what an index that is out of range raises
    has_report_api: bool

    def train(self, batches: list[TrainingBatch], **probe_options) -> TrainingResult:
        """Run one step for each of `batches` as one run, and report `loss` if the probe can.

        `probe_options` are `address` and `label`. Without them, no probe is used. The recording is closed
        when this returns or raises. The calls of `sqrt` and of the gather op are on lines of their own.
        """


def build_batches():
    """Return STEP_COUNT batches for which every value is finite."""
    generator = np.random.default_rng(0)
    return [
        TrainingBatch(generator.uniform(1, 2, (4, 3)).astype(np.float32), np.array([2, 0, 3, 1], np.int64))
        for _ in range(STEP_COUNT)
    ]


def build_nan_batches():
    """Return batches whose last makes the first row of `sqrt` NaN."""
    batches = build_batches()
    batches[-1].features[2] *= -1
    return batches


def build_failing_batches():
    """Return batches whose last has an index that is out of range."""
    batches = build_batches()
    batches[-1].indices[0] = 99
    return batches


def compute_reference(batches):
    """Return a `ReferenceStep` for each of `batches`."""
    steps, weight = [], INITIAL_WEIGHT
    for features, indices in batches:
        rows = features[indices]
        outputs = np.sqrt(rows @ weight)
        gradient = rows.T @ (0.5 / outputs / outputs.size)
        steps.append(ReferenceStep(weight, outputs, gradient, weight - LEARNING_RATE * gradient))
        weight = steps[-1].updated_weight
    return steps
