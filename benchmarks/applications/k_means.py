"""k-means: the nearest of 16 centres in 8 dimensions. The size is the points."""

from typing import Any

import numpy as np

SIZES = (1 << 22, 1 << 23, 1 << 24)


def prepare(size: int) -> tuple[tuple[int, ...], list[Any]]:
    rng, clusters, dimensions = np.random.default_rng(0), 16, 8
    points = rng.integers(0, 256, (dimensions, size), np.uint8).astype(np.float32)  # whole, so that ties are exact
    centres = rng.integers(0, 256, (clusters, dimensions)).astype(np.float32)
    return (size,), [np.zeros(size, np.int32), points, centres, *map(np.int32, (size, clusters, dimensions))]


def reference(points: Any, centres: Any, *_: int) -> Any:
    return np.square(points - centres[:, :, None]).sum(axis=1).argmin(axis=0)
