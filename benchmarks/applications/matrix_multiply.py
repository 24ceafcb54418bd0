"""Matrix multiply: two square matrices. The size is the elements of one."""

import math
from typing import Any

import numpy as np

SIZES = (1 << 22, 1 << 23, 1 << 24)


def prepare(size: int) -> tuple[tuple[int, ...], list[Any]]:
    n = max(16, math.isqrt(size) // 16 * 16)
    left, right = np.random.default_rng(0).random((2, n, n), np.float32)
    return (n, n), [np.zeros_like(left), left, right, np.int32(n)]


def reference(left: Any, right: Any, n: int) -> Any:
    return left.astype(float) @ right
