"""What a governor really saved and cost: its run against the run at stock of the same program and seed."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from clfreq.model.curve import Floats, Mask
from virtual.outcome import Account, Outcome
from virtual.program import PAUSE_S

GRACE_S = 0.1  # that the limit allows on top of its share
ROUNDING_S = 1e-8  # more than sums of progress can differ by


def _idle_s(outcome: Outcome) -> Floats:
    """Before each burst."""
    return np.asarray(outcome.starts_s - np.append(0, outcome.ends_s[:-1]))


def _at_equal_progress(governed: Account, stock: Account, clock: str) -> tuple[Floats, Floats, Floats]:
    """For each moment up to which the governed run has advanced: its wall time, and both runs' time on this clock."""
    has_advanced = np.diff(governed.progress_s, prepend=0) > 0
    progress_s = governed.progress_s[has_advanced] - ROUNDING_S  # so that a gap which follows is left out
    stock_s = np.interp(progress_s, stock.progress_s, getattr(stock, clock))
    return governed.wall_s[has_advanced], getattr(governed, clock)[has_advanced], stock_s


@dataclass(frozen=True)
class Truth:
    governed: Outcome
    stock: Outcome

    @property
    def saved_by_gpu_j(self) -> list[float]:
        return [stock.energy_j - gpu.energy_j for gpu, stock in zip(self.governed.gpus, self.stock.gpus, strict=True)]

    @property
    def saved_j(self) -> float:
        """By the GPUs, gaps and pauses included."""
        return sum(self.saved_by_gpu_j)

    @property
    def saving(self) -> float:
        """Of the GPUs' energy and the program's ``host_w`` together."""
        return 1 - self.governed.energy_j / self.stock.energy_j

    @cached_property
    def _follows_pause(self) -> Mask:
        """For each burst. What is a pause at stock is left out of both runs."""
        return _idle_s(self.stock) > PAUSE_S

    @property
    def active_s(self) -> float:
        """The time at stock, with pauses left out."""
        return float(self.stock.time_s - self._paused_s(self.stock)[-1])

    def _paused_s(self, outcome: Outcome) -> Floats:
        """Up to each burst."""
        return np.cumsum(_idle_s(outcome) * self._follows_pause)

    @property
    def slowdown(self) -> float:
        """Of the whole job, with pauses left out."""
        return float(self.governed.time_s - self._paused_s(self.governed)[-1]) / self.active_s - 1

    @property
    def gpu_slowdown(self) -> float:
        """Of the GPU's work alone, on the rank where that is worst."""
        pairs = zip(self.governed.gpus, self.stock.gpus, strict=True)
        return max(float(gpu.busy_s[-1] / stock.busy_s[-1] - 1) for gpu, stock in pairs)

    def excess(self, limit: float, limit_on: str = "wall") -> float:
        """The most by which the limit is broken; not above zero if it is kept.

        That is the worst of (time - 0.1 s) / (time at stock) - 1 - limit, from the job's start or any pause's end up
        to any later moment. Later pauses count in neither time, so a debt outlives them and earns no second 0.1 s.
        Equal progress is as much work done, summed over the queues. For the wall time of ranks, it is each barrier.
        """
        if limit_on == "gpu":
            pairs = zip(self.governed.gpus, self.stock.gpus, strict=True)
            return max(self._worst_on_gpu(gpu, stock) for gpu, stock in pairs) - limit
        return self._worst_on_wall() - limit

    def _worst_on_wall(self) -> float:
        governed, stock = self.governed, self.stock
        if len(governed.gpus) > 1:
            wall_s, governed_s, stock_s = governed.ends_s, governed.ends_s, stock.ends_s
        else:
            wall_s, governed_s, stock_s = _at_equal_progress(governed.gpus[0], stock.gpus[0], "wall_s")
        bursts = np.searchsorted(governed.starts_s, wall_s) - 1
        governed_paused_s, stock_paused_s = self._paused_s(governed), self._paused_s(stock)
        return self._worst(
            wall_s,
            (governed_s - governed_paused_s[bursts], governed.starts_s - governed_paused_s),
            (stock_s - stock_paused_s[bursts], stock.starts_s - stock_paused_s),
        )

    def _worst_on_gpu(self, gpu: Account, stock: Account) -> float:
        wall_s, governed_s, stock_s = _at_equal_progress(gpu, stock, "busy_s")
        return self._worst(
            wall_s,
            (governed_s, np.interp(self.governed.starts_s, gpu.wall_s, gpu.busy_s)),
            (stock_s, np.interp(self.stock.starts_s, stock.wall_s, stock.busy_s)),
        )

    def _worst(self, wall_s: Floats, governed: tuple[Floats, Floats], stock: tuple[Floats, Floats]) -> float:
        """Each run is given by its times at the moments ``wall_s``, and at the start of each burst."""
        (governed_s, governed_starts_s), (stock_s, stock_starts_s) = governed, stock
        origins = [(0.0, 0.0, 0.0)]
        for burst in np.flatnonzero(self._follows_pause):
            origins.append((self.governed.starts_s[burst], governed_starts_s[burst], stock_starts_s[burst]))
        worst = -np.inf
        for from_s, governed_from_s, stock_from_s in origins:
            is_later = (wall_s > from_s) & (stock_s > stock_from_s)
            ratios = (governed_s[is_later] - governed_from_s - GRACE_S) / (stock_s[is_later] - stock_from_s)
            worst = max(worst, ratios.max(initial=-np.inf))
        return float(worst - 1)
