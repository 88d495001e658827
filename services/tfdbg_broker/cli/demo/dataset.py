"""Generated images for the demo: noisy rings and crosses."""

import numpy as np
from numpy.typing import NDArray

IMAGE_SIZE = 16


def generate_dataset(count: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return `count` images and their labels, which are 1 for a ring and 0 for a cross."""
    random = np.random.default_rng(0)
    is_ring = random.random((count, 1, 1)) < 0.5
    rows, columns = np.indices((IMAGE_SIZE, IMAGE_SIZE))[:, None] - random.uniform(5.5, 9.5, (2, count, 1, 1))
    ring = np.abs(np.hypot(rows, columns) - 4.5)
    cross = np.minimum(np.abs(rows), np.abs(columns))
    images = np.exp(-(np.where(is_ring, ring, cross) ** 2)) + random.normal(
        0, 0.3, (count, IMAGE_SIZE, IMAGE_SIZE)
    )
    return images[..., None].astype(np.float32), is_ring[:, 0].astype(np.float32)
