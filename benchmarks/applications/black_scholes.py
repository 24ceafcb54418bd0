"""Black-Scholes: European calls and puts. The size is the options."""

import math
from typing import Any

import numpy as np

SIZES = (1 << 23, 1 << 24, 1 << 25)


def prepare(size: int) -> tuple[tuple[int, ...], list[Any]]:
    rng = np.random.default_rng(0)
    inputs = [low + span * rng.random(size, np.float32) for low, span in ((5, 25), (1, 99), (0.25, 10))]
    return (size,), [np.zeros((size, 2), np.float32), *inputs, np.int32(size), np.float32(0.02), np.float32(0.3)]


def reference(spots: Any, strikes: Any, years: Any, options: int, rate: float, volatility: float) -> Any:
    normal = np.vectorize(lambda d: math.erfc(-d / math.sqrt(2)) / 2)
    discounted, spread = strikes * np.exp(-rate * years), volatility * np.sqrt(years)
    high = np.log(spots / discounted) / spread + spread / 2
    calls = spots * normal(high) - discounted * normal(high - spread)
    puts = discounted * normal(spread - high) - spots * normal(-high)
    return np.stack([calls, puts], axis=1)
