"""Convolution: a 7 × 7 filter over a square image. The size is its pixels."""

import math
from typing import Any

import numpy as np

SIZES = (1 << 24, 1 << 25, 1 << 26)


def prepare(size: int) -> tuple[tuple[int, ...], list[Any]]:
    rng, side, taps = np.random.default_rng(0), max(16, math.isqrt(size) // 16 * 16), 7
    padded, weights = rng.random((side + taps - 1,) * 2, np.float32), rng.random((taps, taps), np.float32)
    return (side, side), [np.zeros((side, side), np.float32), padded, weights, np.int32(side), np.int32(taps)]


def reference(padded: Any, weights: Any, *_: int) -> Any:
    return np.tensordot(np.lib.stride_tricks.sliding_window_view(padded, weights.shape), weights)
