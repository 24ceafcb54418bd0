"""The curves that a kernel might have on one GPU, before anything is known of it. Built once for each table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clfreq.core.clocks import ClockTable
from clfreq.gpu.catalog import board
from clfreq.model import physics
from clfreq.model.chip import TRAITS, UNKNOWN, Chip
from clfreq.model.curve import Floats, Mask, grid

Singles = NDArray[np.float32]
Steps = NDArray[np.uint16]

RANK = 16
FOREIGN = -1
INVENTED = 300  # kernels drawn from the form alone, so that any measurement finds some that explain it
INVENTED_WEIGHT = 6.0  # of them all, against one GPU's applications
MICRO_WEIGHT = 0.3  # of a GPU's micro-benchmarks together, against its applications together
OWN_WEIGHT = 20.0  # of the GPU's own workloads, against those of one other GPU
PROGRAM_WEIGHT = 4.0  # of a sweep of whole programs against one of kernels: work with no source is mostly a program's
OWN_KERNEL_FACTOR, PROGRAM_FACTOR = 4.0, 0.05  # on those two, where the workload is known to be one kernel
SHAPE_SPREAD = 0.1  # how far the logarithm of a kernel's memory time over its core time moves between GPUs
STREAM_RATIO, STREAM_RATIO_SD = 0.55, 0.2  # that logarithm for a stream: it slows below about 60% of the top clock
SAME_ARCHITECTURE, SAME_BOARD = 4.0, 4.0  # how much likelier such a chip is to lend its supply
SPARSE_BELOW = 5  # families of whole programs: fewer tell a GPU's voltage curve roughly, and little of what runs on it
SPARSE_WEIGHT = 10.0  # in place of OWN_WEIGHT
BOARD_SPREAD = {
    "trained": 0.5,
    "sparse": 1.0,
}  # of those spreads: how far another board's supply lies from the fitted one
HUNGRIEST = 0.9  # of the power limit: what the hungriest workloads of a full sweep draw
KNEE_SPREAD, SUPPLY_SPREAD, GAIN_SPREAD = 0.05, 0.3, 0.04
KNEE_MHZ = {"hopper": 1260}  # where the idle power of an H100 starts to climb
FIXED_VOLTAGE = 0.05  # the chance that an unknown GPU holds its voltage, as under an overclocking tool
TYPICAL_WATTS = 250.0
TYPICAL_NOISE = (0.005, 0.01)
BORROWED_NOISE = (0.004, 0.015)  # of a GPU with no sweep, whose power has steps that the form lacks
FORM_HOLDS_FROM = 0.4  # of the top core clock
BORROWED_FROM = (0.55, 0.2)  # of the top clocks: below, GPUs have steps of their own, which only a sweep shows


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

    support: str  # trained, sparse or extrapolated
    top: Floats
    place: Floats  # the logarithms of each pair's clocks over the top ones
    beyond: Floats  # how far each pair lies outside of the clocks that are understood, in the same measure
    mean: Floats
    basis: Singles
    coordinates: Singles
    modes: Floats
    noise: Floats
    weights: Floats
    kernel_weights: Floats  # where a source or a launch shows that the workload is one kernel
    traits: Singles  # a row for each of TRAITS
    dram_util: Singles
    stream_like: Floats  # the likelihood of each curve for a kernel that only streams memory
    forests: tuple[Forest, ...]


def own_chips(chips: Sequence[Chip], table: ClockTable) -> list[Chip]:
    """A GPU may have been swept twice, with kernels and with whole programs, and then on two boards."""
    return [chip for chip in chips if chip.weights.size and _same(chip, table)]


def support(own: Sequence[Chip]) -> str:
    """How much data is behind a GPU's curves."""
    if not own:
        return "extrapolated"
    families = {name for chip in own for name in chip.families}
    return "sparse" if len(families) < SPARSE_BELOW and all(chip.is_of_programs for chip in own) else "trained"


def _same(chip: Chip, table: ClockTable) -> bool:
    return board(chip.name) == board(table.name)


def _varied(supplies: Floats, spread: float, rng: np.random.RandomState) -> Floats:
    knees = np.clip(supplies[:, 0] + spread * KNEE_SPREAD * rng.randn(len(supplies)), 0.3, 0.92)
    return np.column_stack(
        (knees, supplies[:, 1:] * np.exp(spread * SUPPLY_SPREAD * rng.randn(*supplies[:, 1:].shape)))
    )


def _borrow_supplies(chips: Sequence[Chip], table: ClockTable, count: int, rng: np.random.RandomState) -> Floats:
    """Supplies like those of the known chips, and most like those of the closest kin."""
    kinship = np.array(
        [SAME_ARCHITECTURE ** (c.architecture == table.architecture) * SAME_BOARD ** _same(c, table) for c in chips]
    )
    supplies = np.array([chip.supply for chip in chips])[rng.choice(len(chips), count, p=kinship / kinship.sum())]
    if table.architecture in KNEE_MHZ:
        supplies[:, 0] = KNEE_MHZ[table.architecture] / table.top.core_mhz
    supplies = _varied(supplies, 1, rng)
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


def _curves(*parameters: Any) -> Singles:
    """Log time and log power, from rows of shapes, memory gains, supplies and activities, at these clocks."""
    singles: list[Any] = [np.asarray(array, np.float32) for array in parameters]
    shapes, gains, supplies, activities, clocks = singles
    core, mem = clocks.T
    time = physics.log_time(shapes, core, mem**gains)
    return np.array((time, physics.log_power(supplies, activities, core, mem, np.exp(-time))), np.float32)


@dataclass(frozen=True)
class _Workloads:
    """A row for each curve: the chips' in their order, then the invented ones."""

    shapes: Floats
    activities: Floats
    traits: Floats
    dram_util: Floats
    weights: Floats
    is_program: Mask
    home: NDArray[np.intp]  # which of the GPU's own chips it ran on, or FOREIGN

    @property
    def is_own_kernel(self) -> Mask:
        is_own: Mask = self.home != FOREIGN
        return is_own & ~self.is_program


def _workloads(chips: Sequence[Chip], own: Sequence[Chip], rng: np.random.RandomState) -> _Workloads:
    invented = physics.draw_shapes(INVENTED, rng)
    busy = np.column_stack((rng.uniform(0.02, 0.7, INVENTED), physics.dram_util(invented) * rng.rand(INVENTED) / 2))
    sizes = [*(len(chip.weights) for chip in chips), INVENTED]
    home = np.repeat([*(own.index(chip) if chip in own else FOREIGN for chip in chips), FOREIGN], sizes)
    known = [chip.weights * np.where(chip.is_app, 1, MICRO_WEIGHT) for chip in chips]
    weights = np.concatenate([*known, np.full(INVENTED, INVENTED_WEIGHT / INVENTED)])
    weights[home != FOREIGN] *= OWN_WEIGHT if support(own) == "trained" else SPARSE_WEIGHT
    shapes = np.concatenate([*(chip.shapes for chip in chips), invented])
    traits = np.concatenate([*(chip.traits for chip in chips), np.full((INVENTED, len(TRAITS)), UNKNOWN)])
    counted = traits[:, TRAITS.index("dram_util")]
    dram_util = np.where(counted == UNKNOWN, physics.dram_util(shapes), counted)
    shapes[:, 0] += (home == FOREIGN) * SHAPE_SPREAD * rng.randn(len(shapes))
    activities = np.concatenate([*(chip.activities for chip in chips), busy])
    is_program = np.repeat([*(chip.is_of_programs for chip in chips), False], sizes)
    weights[is_program] *= PROGRAM_WEIGHT
    return _Workloads(shapes, activities, traits, dram_util, weights, is_program, home)


def _on_table(chip: Chip, table: ClockTable) -> Chip:
    """A chip that was swept at one memory clock, which this board lacks, stands for the board's top one."""
    if len(np.unique(chip.pairs[:, 1])) > 1 or chip.top[1] in table.cores:
        return chip
    scale = np.array([1, table.top.mem_mhz / chip.top[1]])
    return replace(chip, top=chip.top * scale, pairs=chip.pairs * scale)


def _outside(chip: Chip, pairs: Floats) -> Floats:
    """How far each pair lies outside of the chip's sweep, in the logarithms of its clocks."""
    distance: Floats = np.abs(np.log(pairs / np.clip(pairs, chip.pairs.min(axis=0), chip.pairs.max(axis=0)))).sum(1)
    return distance


def _swept_curves(own: Sequence[Chip], table: ClockTable, rows: _Workloads, rng: np.random.RandomState) -> Singles:
    """Each of the GPU's chips runs its own workloads, and its share of the others."""
    pairs, is_sparse = grid(table), support(own) == "sparse"
    say = np.array([chip.weights.sum() for chip in own])
    host = np.where(rows.home == FOREIGN, rng.choice(len(own), len(rows.home), p=say / say.sum()), rows.home)
    biases = np.array([_resample(chip.bias, chip.pairs, pairs) for chip in own])
    outside = np.array([_outside(chip, pairs) for chip in own])
    nearest_bias = np.take_along_axis(biases, outside.argmin(axis=0)[None, None], axis=0)[0]
    curves = np.empty((2, len(host), len(pairs)), np.float32)
    for index, chip in enumerate(own):
        here = host == index
        is_foreign, activities = rows.home[here] == FOREIGN, rows.activities[here]
        supplies = np.tile(chip.supply, (len(activities), 1))
        supplies[is_foreign] = _varied(supplies[is_foreign], BOARD_SPREAD[support(own)], rng)
        if is_sparse:  # its few workloads may all be far from the hungriest
            activities[is_foreign] *= max(1, HUNGRIEST * (table.power_limit_w or 0) / chip.watts)
        part = _curves(rows.shapes[here], [[chip.memory_gain]], supplies, activities, pairs / chip.top)
        part[:, ~is_foreign] += chip.loadings @ _resample(chip.modes, chip.pairs, pairs)
        bias = np.where(outside[index] > 0, nearest_bias, biases[index]) + np.log([[1.0], [chip.watts]])
        part += bias[:, None].astype(np.float32)
        curves[:, here] = part
    return curves


def _borrowed_curves(chips: Sequence[Chip], table: ClockTable, rows: _Workloads, rng: np.random.RandomState) -> Singles:
    supplies = _borrow_supplies(chips, table, len(rows.shapes), rng)
    gains = 1 + GAIN_SPREAD * rng.randn(len(rows.shapes), 1)
    curves = _curves(rows.shapes, gains, supplies, rows.activities, grid(table) / table.top)
    curves[1] += np.log(table.power_limit_w or TYPICAL_WATTS)
    return curves


def build(chips: Sequence[Chip], table: ClockTable) -> Prior:
    rng = np.random.RandomState(0)  # its stream is the same in every release of numpy
    own, pairs = own_chips(chips, table), grid(table)
    rows = _workloads(chips, own, rng)
    if own := [_on_table(chip, table) for chip in own]:
        top, curves = own[0].top, _swept_curves(own, table, rows, rng)
        modes = np.concatenate([_resample(chip.modes, chip.pairs, pairs) for chip in own], axis=1) / len(own) ** 0.5
        beyond = np.min([_outside(chip, pairs) for chip in own], axis=0)
        noise = np.mean([chip.noise for chip in own], axis=0)
    else:
        top, curves = np.array(table.top, dtype=float), _borrowed_curves(chips, table, rows, rng)
        modes, noise = np.zeros((2, 0, len(pairs))), np.array(BORROWED_NOISE)
        beyond = np.abs(np.log(pairs / np.clip(pairs, top * BORROWED_FROM, top))).sum(axis=1)
    centre = curves.mean(axis=1)
    coordinates, basis = zip(*map(_compress, curves - centre[:, None]), strict=True)
    stream_like = np.exp(-0.5 * np.square((rows.shapes[:, 0] - STREAM_RATIO) / STREAM_RATIO_SD))
    for_kernel = rows.weights * np.select([rows.is_own_kernel, rows.is_program], [OWN_KERNEL_FACTOR, PROGRAM_FACTOR], 1)
    return Prior(
        support=support(own),
        top=top,
        place=np.log(pairs / top),
        beyond=beyond,
        mean=centre.astype(float),
        basis=np.stack(basis),
        coordinates=np.stack(coordinates),
        modes=modes,
        noise=noise,
        weights=rows.weights / rows.weights.sum(),
        kernel_weights=for_kernel / for_kernel.sum(),
        traits=np.ascontiguousarray(rows.traits.T, dtype=np.float32),
        dram_util=rows.dram_util.astype(np.float32),
        stream_like=np.where(rows.is_own_kernel, 1, stream_like),
        forests=tuple(_forests(chips)),
    )
