"""FTLE: the finite-time Lyapunov exponents of a flow map on a square grid. The size is its points."""

import math
from typing import Any

import numpy as np

SIZES = (1 << 24, 1 << 25, 1 << 26)


def prepare(size: int) -> tuple[tuple[int, ...], list[Any]]:
    side = max(16, math.isqrt(size) // 16 * 16)
    x = np.arange(side, dtype=np.float32)
    flow, y = np.empty((side, side, 2), np.float32), x[:, None]
    flow[..., 0], flow[..., 1] = x + 9 * np.sin(y / 7), y + 5 * np.cos(x / 3)
    return (side, side), [np.zeros((side, side), np.float32), flow, np.int32(side), np.int32(side), np.float32(2)]


def reference(flow: Any, width: int, height: int, time: float) -> Any:
    jacobians = np.stack(np.gradient(flow.astype(float), axis=(0, 1)), axis=-1)[1:-1, 1:-1]
    return np.pad(np.log(np.linalg.norm(jacobians, 2, axis=(2, 3))) / time, 1)
