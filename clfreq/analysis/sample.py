"""The work-items and iterations for which a plan is evaluated, each standing for a share of the launch.

An even sample misses what a few work-items do. So a launch can be cut into cells where its guards change, and each cell
is then sampled by itself. A work-item's place has two *digits* for each dimension: its group, and its place in that.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

SAMPLES = 256  # of each cell
MAX_CELLS = 100  # enough for the borders of a plane, group by group
DIGITS = 6

# Each row takes each of SAMPLES evenly spaced fractions once, and any two rows fill the square evenly.
_STRIDES = (1, 99, 67, 115, 41, 27, 75, 23, 105, 59, 47)
_FRACTIONS = np.array(
    [((np.arange(SAMPLES) * stride + 37 * row) % SAMPLES + 0.5) / SAMPLES for row, stride in enumerate(_STRIDES)]
)

Sampled = Any  # a number, or an array with one for each sample
Sizes = tuple[int, ...]


@dataclass(frozen=True)
class Grid:
    """Each has three numbers."""

    global_size: Sizes
    local_size: Sizes
    group_size: Sizes  # for the digits: the local size, unless the guards call for another

    @property
    def ranges(self) -> list[int]:
        """Of each digit."""
        sizes = zip(self.global_size, self.group_size, strict=True)
        return [count for size, group in sizes for count in (-(-size // group), group)]


@dataclass(frozen=True)
class Sample:
    weights: Sampled  # in proportion to the work-items that each stands for
    total_weight: float
    dimensions: list[dict[str, Sampled]]  # the ids and sizes in each
    progress: Sampled  # a row for each depth of loops: how far each has got, as a fraction
    data: Sampled

    def mean(self, value: Sampled) -> float:
        return float(value if isinstance(value, float) else value.dot(self.weights) / self.total_weight)


def _sample(grid: Grid, digits: Sampled, weights: Sampled, fractions: Sampled) -> Sample:
    dimensions = []
    for dimension, (size, local) in enumerate(zip(grid.global_size, grid.local_size, strict=True)):
        place = digits[2 * dimension] * float(grid.group_size[dimension]) + digits[2 * dimension + 1]
        weights = weights * (place <= size - 1.0)  # the last group may not be full
        place = np.minimum(place, size - 1.0)
        ids = {"global_id": place, "local_id": place % float(local), "group_id": place // float(local)}
        sizes = {"global_size": float(size), "local_size": float(local), "num_groups": float(-(-size // local))}
        dimensions.append(ids | sizes)
    return Sample(weights, float(weights.sum()), dimensions, fractions[:-1], fractions[-1])


def _of_cells(grid: Grid, edges: Sequence[Iterable[int]]) -> Sample:
    spans = [itertools.pairwise(sorted(each)) for each in edges]
    low, high = np.array(list(itertools.product(*spans)), float).T[..., None]  # by digit and cell
    digits = low + np.floor(_FRACTIONS[:DIGITS, None] * (high - low))
    weights = np.repeat((high - low).prod(axis=0), SAMPLES)
    return _sample(grid, digits.reshape(DIGITS, -1), weights, np.tile(_FRACTIONS[DIGITS:], low.shape[1]))


@functools.lru_cache(maxsize=64)
def even(grid: Grid) -> Sample:
    return _of_cells(grid, [(0, count) for count in grid.ranges])


def probes(grid: Grid) -> Sample:
    """The first work-item, the next one along each digit, and the first again in other iterations."""
    digits = np.eye(DIGITS, DIGITS + 2, 1) * (np.array(grid.ranges, float) > 1)[:, None]
    fractions = np.zeros((len(_STRIDES) - DIGITS, DIGITS + 2))
    fractions[:, -1] = 0.9
    return _sample(grid, digits, np.ones(DIGITS + 2), fractions)


def _edges_of(gap: Sampled, ranges: Sequence[int]) -> dict[int, set[int]]:
    """On either side of the work-item at which a gap closes, if it closes evenly. The steepest digit goes first."""
    left, slopes, edges = -gap[0], gap[1:-1] - gap[0], {}
    if gap[-1] != gap[0] or not np.isfinite(gap).all():
        return {}
    for digit in sorted(np.flatnonzero(slopes).tolist(), key=lambda digit: -abs(slopes[digit])):
        place = left // slopes[digit]
        if not 0 <= place < ranges[digit]:
            return {}
        edges[digit] = {int(place), int(place) + 1}
        left -= place * slopes[digit]
    return edges


def cut(grid: Grid, gaps: Iterable[Sampled]) -> Sample:
    """``gaps`` are the differences between the two sides of each guard, at the ``probes``."""
    ranges = grid.ranges
    edges = [{0, count} for count in ranges]
    for gap in gaps:
        added = _edges_of(gap, ranges)
        finer = [each | added.get(digit, set()) for digit, each in enumerate(edges)]
        if math.prod(len(each) - 1 for each in finer) <= MAX_CELLS:
            edges = finer
    return _of_cells(grid, edges)
