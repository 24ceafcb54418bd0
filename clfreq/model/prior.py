"""The curves that a kernel might have on one GPU, before anything is known of it. Built once for each table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clfreq.core.clocks import ClockTable
from clfreq.gpu.catalog import plain_name
from clfreq.model import physics
from clfreq.model.chip import TRAITS, UNKNOWN, Chip
from clfreq.model.curve import Floats, grid

Singles = NDArray[np.float32]
Steps = NDArray[np.uint16]

RANK = 16
INVENTED = 300  # kernels drawn from the form alone, so that any measurement finds some that explain it
INVENTED_WEIGHT = 3.0  # of them all, against one GPU's applications
MICRO_WEIGHT = 0.3  # of a GPU's micro-benchmarks together, against its applications together
OWN_WEIGHT = 60.0  # of the GPU's own kernels, against those of one other GPU
SHAPE_SPREAD = 0.15  # how far the logarithm of a kernel's memory time over its core time moves between GPUs
STREAM_RATIO, STREAM_RATIO_SD = 0.55, 0.2  # that logarithm for a stream: it slows below about 60% of the top clock
SAME_ARCHITECTURE = 4.0
KNEE_SPREAD, SUPPLY_SPREAD, GAIN_SPREAD = 0.03, 0.3, 0.04
KNEE_MHZ = {"hopper": 1260}  # where the idle power of an H100 starts to climb; it has no public sweep
FIXED_VOLTAGE = 0.05  # the chance that an unknown GPU holds its voltage, as under an overclocking tool
TYPICAL_WATTS = 250.0
TYPICAL_NOISE = (0.005, 0.01)
FORM_HOLDS_FROM = 0.4  # of the top core clock


@dataclass(frozen=True, eq=False)
class Forest:
    """One chip's boxes, as columns, and its kernels, which are the prior's ``rows``."""

    low: Steps
    width: Steps
    rows: slice
    members: NDArray[np.bool_]  # for each box, which of the kernels lie in it

    def holding(self, shares: Singles) -> NDArray[np.bool_]:
        """The ``members`` of the boxes that hold these shares."""
        return self.members.compress((_steps(shares)[:, None] - self.low < self.width).all(axis=0), axis=0)


def _steps(shares: Singles) -> Steps:
    """Shares as 16-bit numbers. Their differences wrap round, so one quick comparison tests both ends of a range."""
    steps: Steps = (np.sqrt(np.clip(shares, 0, 1.5)) * 50_000).astype(np.uint16)
    return steps


@lru_cache(maxsize=16)
def _members(chip: Chip) -> tuple[Steps, Steps, NDArray[np.bool_]]:
    low, high = _steps(np.ascontiguousarray(chip.boxes.transpose(1, 2, 0), dtype=np.float32))
    members, width = np.tile(chip.traits[:, 0] != UNKNOWN, (len(chip.boxes), 1)), high - low
    for lower, span, share in zip(low, width, _steps(chip.traits.T.astype(np.float32)), strict=False):
        members &= share - lower[:, None] < span[:, None]
    return low, width, members


def _forests(chips: Sequence[Chip]) -> Iterator[Forest]:
    start = 0
    for chip in chips:
        if chip.boxes.size:
            low, width, members = _members(chip)
            yield Forest(low, width, slice(start, start + len(chip.weights)), members)
        start += len(chip.weights)


@dataclass(frozen=True, eq=False)
class Prior:
    """Curve ``i`` is ``mean + coordinates[..., i] @ basis``. First axes of two are for log time and log power in W."""

    chip: Chip | None  # the GPU's own
    top: Floats
    place: Floats  # the logarithms of each pair's clocks over the top ones
    beyond: Floats  # how far each pair lies outside of the clocks that are understood, in the same measure
    mean: Floats
    basis: Singles
    coordinates: Singles
    modes: Floats
    noise: Floats
    weights: Floats
    traits: Singles  # a row for each of TRAITS
    dram_util: Singles
    stream_like: Floats  # the likelihood of each curve for a kernel that only streams memory
    forests: tuple[Forest, ...]


def own_chip(chips: Sequence[Chip], table: ClockTable) -> Chip | None:
    return next((chip for chip in chips if chip.weights.size and _same(chip, table)), None)


def _same(chip: Chip, table: ClockTable) -> bool:
    return plain_name(chip.name) == plain_name(table.name)


def _borrow_supplies(chips: Sequence[Chip], table: ClockTable, count: int, rng: np.random.RandomState) -> Floats:
    """Supplies like those of the known chips, and most like those of the closest kin."""
    kinship = np.array([SAME_ARCHITECTURE ** ((c.architecture == table.architecture) + _same(c, table)) for c in chips])
    supplies = np.array([chip.supply for chip in chips])[rng.choice(len(chips), count, p=kinship / kinship.sum())]
    if table.architecture in KNEE_MHZ:
        supplies[:, 0] = KNEE_MHZ[table.architecture] / table.top.core_mhz
    supplies[:, 0] = np.clip(supplies[:, 0] + KNEE_SPREAD * rng.randn(count), 0.3, 0.92)
    supplies[:, 1:] *= np.exp(SUPPLY_SPREAD * rng.randn(count, supplies.shape[1] - 1))
    supplies[rng.rand(count) < FIXED_VOLTAGE, 1] = 0
    return supplies


def _resample(values: Floats, swept: Floats, pairs: Floats) -> Floats:
    """Rows of values at the swept pairs, interpolated along the core clock at the nearest memory clock."""
    memories = np.unique(swept[:, 1])
    nearest = memories[np.abs(np.log(pairs[:, 1:] / memories)).argmin(axis=1)]
    rows = values.reshape(-1, len(swept))
    result = np.zeros((len(rows), len(pairs)))
    for memory in memories:
        source, target = swept[:, 1] == memory, nearest == memory
        for row, out in zip(rows, result, strict=True):
            out[target] = np.interp(pairs[target, 0], swept[source, 0], row[source])
    return result.reshape(*values.shape[:-1], len(pairs))


def _compress(curves: Singles) -> tuple[Singles, Singles]:
    """Coordinates and a basis of RANK rows for centred curves, found from an even sample of them."""
    sample = curves[:: max(1, len(curves) // 160)].astype(float)
    strongest = np.linalg.eigh(sample @ sample.T)[1][:, : -RANK - 1 : -1]
    basis = np.zeros((RANK, curves.shape[1]), np.float32)
    found = np.linalg.qr((strongest.T @ sample).T)[0].T
    basis[: len(found)] = found
    return basis @ curves.T, basis


def _curves(shapes: Any, gains: Any, supplies: Any, activities: Any, clocks: Any) -> Singles:
    core, mem = clocks.T
    time = physics.log_time(shapes, core, mem**gains)
    return np.array((time, physics.log_power(supplies, activities, core, mem, np.exp(-time))), np.float32)


def _weights(chip: Chip, is_own: bool) -> Floats:
    return chip.weights * np.where(chip.is_app, 1, MICRO_WEIGHT) * (OWN_WEIGHT if is_own else 1)


def build(chips: Sequence[Chip], table: ClockTable) -> Prior:
    rng = np.random.RandomState(0)  # its stream is the same in every release of numpy
    own, pairs = own_chip(chips, table), grid(table)
    top = own.top if own else np.array(table.top, dtype=float)
    invented = physics.draw_shapes(INVENTED, rng)
    busy = np.column_stack((rng.uniform(0.02, 0.7, INVENTED), physics.dram_util(invented) * rng.rand(INVENTED) / 2))
    shapes = np.concatenate([*(chip.shapes for chip in chips), invented])
    activities = np.concatenate([*(chip.activities for chip in chips), busy])
    traits = np.concatenate([*(chip.traits for chip in chips), np.full((INVENTED, len(TRAITS)), UNKNOWN)])
    weights = np.concatenate([*(_weights(chip, chip is own) for chip in chips), np.ones(INVENTED)])
    weights[-INVENTED:] *= INVENTED_WEIGHT / INVENTED
    is_own = np.concatenate([*(np.full(len(chip.weights), chip is own) for chip in chips), np.zeros(INVENTED, bool)])
    counted = traits[:, TRAITS.index("dram_util")]
    dram_util = np.where(counted == UNKNOWN, physics.dram_util(shapes), counted)
    shapes[:, 0] += ~is_own * SHAPE_SPREAD * rng.randn(len(shapes))
    supplies = own.supply[None] if own else _borrow_supplies(chips, table, len(shapes), rng)

    gains = np.array([[own.memory_gain]]) if own else 1 + GAIN_SPREAD * rng.randn(len(shapes), 1)
    curves = _curves(*(array.astype(np.float32) for array in (shapes, gains, supplies, activities, pairs / top)))
    place = np.log(pairs / top)
    if own:
        modes, bias = _resample(own.modes, own.pairs, pairs), _resample(own.bias, own.pairs, pairs)
        curves[:, is_own] += own.loadings @ modes
        low, high = np.log(own.pairs.min(axis=0) / top), np.log(own.pairs.max(axis=0) / top)
    else:
        modes, bias = np.zeros((2, 0, len(pairs))), np.zeros((2, len(pairs)))
        low, high = np.log([FORM_HOLDS_FROM, 0.2]), np.zeros(2)
    centre = curves.mean(axis=1)
    coordinates, basis = zip(*map(_compress, curves - centre[:, None]), strict=True)
    watts = own.watts if own else table.power_limit_w or TYPICAL_WATTS
    return Prior(
        chip=own,
        top=top,
        place=place,
        beyond=np.abs(place - np.clip(place, low, high)).sum(axis=1),
        mean=centre + bias + np.log([1.0, watts])[:, None],
        basis=np.stack(basis),
        coordinates=np.stack(coordinates),
        modes=modes,
        noise=own.noise if own else np.array(TYPICAL_NOISE),
        weights=weights / weights.sum(),
        traits=np.ascontiguousarray(traits.T, dtype=np.float32),
        dram_util=dram_util.astype(np.float32),
        stream_like=np.where(is_own, 1, np.exp(-0.5 * np.square((shapes[:, 0] - STREAM_RATIO) / STREAM_RATIO_SD))),
        forests=tuple(_forests(chips)),
    )
