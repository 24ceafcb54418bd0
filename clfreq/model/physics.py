"""The form that carries over between GPUs. Clocks are fractions of the top pair, and power of the GPU's greatest.

A kernel's *shape* is five numbers that give its time, and its *activity* two that give its power. A chip's *supply*
is six more. Each function takes rows of them and returns a row of values, one for each clock pair.
"""

import numpy as np

from clfreq.model.curve import Floats
from clfreq.model.roofline import DRAM_EFFICIENCY

SHAPE = ("log_memory_over_core", "sharpness", "fixed", "latency", "core_only")
ACTIVITY = ("core", "dram")
SUPPLY = ("knee", "rise", "static", "memory", "leakage", "clock_tree")
KNEE_WIDTH = 0.04
SATURATION = 4.0  # the greatest sharpness of a utilisation: the last of the bandwidth needs cores with time to spare
MIXED = 0.4  # the chance that core-bound work takes turns with the rest, as a whole program's kernels do


def log_time(shapes: Floats, core: Floats, mem: Floats) -> Floats:
    """A soft maximum of a core-bound and a memory-bound part, plus parts that follow no clock or only one."""
    ratio, sharpness, fixed, latency, core_only = shapes.T[:, :, None]
    both = _softplus(sharpness * (ratio + np.log(core / mem))) - _softplus(sharpness * ratio)
    overlapped = (1 - fixed - latency - core_only) * np.exp(both / sharpness)
    time: Floats = np.log((overlapped + core_only) / core + fixed + latency / mem)
    return time


def _softplus(x: Floats) -> Floats:
    value: Floats = np.maximum(x, 0) + np.log1p(np.exp(-np.minimum(np.abs(x), 30)))
    return value


def dram_util(shapes: Floats) -> Floats:
    """The DRAM utilisation at the top clocks that a shape implies."""
    ratio, sharpness, overlapped = shapes[:, 0], shapes[:, 1], 1 - shapes[:, 2:].sum(axis=1)
    sharpness = np.minimum(sharpness, SATURATION)
    util: Floats = DRAM_EFFICIENCY * overlapped * np.exp(-_softplus(-sharpness * ratio) / sharpness)
    return util


def volts_squared(supplies: Floats, core: Floats) -> Floats:
    """Voltage is flat up to a knee and then rises, by ``rise`` of its floor, to one at the top clock."""
    knee, rise = supplies.T[:2, :, None]
    above = _softplus((core - knee) / KNEE_WIDTH) / _softplus((1 - knee) / KNEE_WIDTH)
    squared: Floats = np.square((1 + rise * above) / (1 + rise))
    return squared


def log_power(supplies: Floats, activities: Floats, core: Floats, mem: Floats, speed: Floats) -> Floats:
    static, memory, leakage, clock_tree = supplies.T[2:, :, None]
    switching, dram = activities.T[:, :, None]
    on_core_rail = volts_squared(supplies, core) * (leakage + clock_tree * core + switching * speed)
    power: Floats = np.log(static + memory * mem + dram * speed + on_core_rail)
    return power


def draw_shapes(count: int, rng: np.random.RandomState) -> Floats:
    """Shapes that any kernel might have, from idle memory to saturated memory."""
    ratio = np.where(rng.rand(count) < 0.6, rng.uniform(-0.7, 0.8, count), rng.uniform(-5, -0.7, count))
    sharpness = np.exp(rng.uniform(np.log(2), np.log(40), count))
    fixed = (rng.rand(count) < 0.3) * 0.8 * rng.rand(count) ** 2
    latency = (rng.rand(count) < 0.4) * 0.19 * rng.rand(count) ** 2
    core_only = (rng.rand(count) < MIXED) * 0.8 * (1 - fixed - latency) * rng.rand(count) ** 1.5
    return np.column_stack((ratio, sharpness, fixed, latency, core_only))
