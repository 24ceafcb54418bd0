"""k-NN: the four nearest of 512 points in 4 dimensions. The size is the queries."""

from typing import Any

import numpy as np

SIZES = (1 << 21, 1 << 22, 1 << 23)


def prepare(size: int) -> tuple[tuple[int, ...], list[Any]]:
    rng, known = np.random.default_rng(0), 512
    queries, points = (rng.integers(0, 256, (n, 4), np.uint8).astype(np.float32) for n in (size, known))  # exact ties
    return (size,), [np.zeros((size, 4), np.int32), queries, points, np.int32(size), np.int32(known)]


def reference(queries: Any, points: Any, *_: int) -> Any:
    return np.square(queries[:, None] - points).sum(axis=2).argsort(axis=1, kind="stable")[:, :4]
