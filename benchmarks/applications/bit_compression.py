"""Bit compression: four values of varying widths to a word. The size is the words."""

from typing import Any

import numpy as np

SIZES = (1 << 23, 1 << 24, 1 << 25)


def prepare(size: int) -> tuple[tuple[int, ...], list[Any]]:
    rng = np.random.default_rng(0)
    values, widths = rng.integers(0, 1 << 32, (size, 4), np.uint32), rng.integers(1, 9, (size, 4), np.uint8)
    return (size,), [np.zeros(size, np.uint32), values, widths, np.int32(size)]


def reference(values: Any, widths: Any, words: int) -> Any:
    widths = widths.astype(np.int64)
    return (values % 2**widths * 2 ** (widths.cumsum(axis=1) - widths)).sum(axis=1)
