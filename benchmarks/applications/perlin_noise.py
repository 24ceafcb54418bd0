"""Perlin noise: four octaves on a square image. The size is its pixels."""

import math
from typing import Any

import numpy as np

SIZES = (1 << 24, 1 << 25, 1 << 26)


def prepare(size: int) -> tuple[tuple[int, ...], list[Any]]:
    side = max(16, math.isqrt(size) // 16 * 16)
    shuffle = np.tile(np.random.default_rng(0).permutation(256).astype(np.uint8), 2)
    return (side, side), [np.zeros((side, side), np.float32), shuffle, np.int32(side), np.int32(4), np.float32(3 / 64)]


def reference(shuffle: Any, width: int, octaves: int, scale: float) -> Any:
    image, shuffle = np.zeros((width, width)), shuffle.astype(int)
    for octave in range(octaves):
        (y, x), (j, i) = np.modf(np.indices(image.shape) * scale * 2**octave)
        for right, up in np.ndindex(2, 2):
            corner = shuffle[shuffle[i.astype(int) % 256 + right] + j.astype(int) % 256 + up]
            dx, dy = x - right, y - up
            weight = math.prod(1 - np.polyval([6, -15, 10, 0, 0, 0], abs(d)) for d in (dx, dy))
            image += weight * (dx * (-1) ** corner + dy * (-1) ** (corner // 2)) / 2**octave
    return image
