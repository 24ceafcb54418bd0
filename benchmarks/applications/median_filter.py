"""Median filter: 3 × 3 windows of a square image. The size is its pixels."""

import math
from typing import Any

import numpy as np

SIZES = (1 << 24, 1 << 25, 1 << 26)


def prepare(size: int) -> tuple[tuple[int, ...], list[Any]]:
    side = max(16, math.isqrt(size) // 16 * 16)
    image = np.random.default_rng(0).random((side, side), np.float32)
    return (side, side), [np.zeros_like(image), image, np.int32(side), np.int32(side)]


def reference(image: Any, *_: int) -> Any:
    return np.median(np.lib.stride_tricks.sliding_window_view(np.pad(image, 1, "edge"), (3, 3)), axis=(2, 3))
