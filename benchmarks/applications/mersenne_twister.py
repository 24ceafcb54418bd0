"""Mersenne Twister: 624 numbers from each of many MT19937 generators. The size is the numbers."""

from typing import Any

import numpy as np

SIZES = (1 << 25, 1 << 26, 1 << 27)
WORDS = 624


def prepare(size: int) -> tuple[tuple[int, ...], list[Any]]:
    generators = max(64, size // WORDS // 64 * 64)
    states = np.random.default_rng(0).integers(0, 1 << 32, (WORDS, generators), np.uint32)
    return (generators,), [np.zeros_like(states), states, np.int32(generators)]


def reference(states: Any, generators: int) -> Any:
    twister, blocks = np.random.MT19937(0), []
    for key in states.T:
        twister.state = {"bit_generator": "MT19937", "state": {"key": key, "pos": WORDS}}
        blocks.append(twister.random_raw(WORDS))
    return np.transpose(blocks)
