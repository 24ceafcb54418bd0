"""The one core clock that a policy would choose for a whole job, from the curves in that job's report."""

from __future__ import annotations

import statistics

import numpy as np

from clfreq.core.clocks import NO_MEMORY_CLOCK, ClockTable
from clfreq.core.policy import Policy
from clfreq.model import pareto
from clfreq.model.curve import Curve, Floats
from clfreq.reports.words import Entry


def _points(kernel: Entry) -> Floats:
    """Rows of core MHz, time and energy, up to stock and at stock's memory clock."""
    stock_mhz, stock_mem_mhz = kernel["stock"]["core_mhz"], kernel["stock"]["mem_mhz"]
    below = [
        (core_mhz, 1 / speedup, energy)
        for core_mhz, mem_mhz, speedup, energy, _ in kernel["curve"]
        if mem_mhz == stock_mem_mhz and core_mhz < stock_mhz and speedup
    ]
    return np.array([*sorted(below), (stock_mhz, 1, 1)], dtype=float)


def _share_at_stock(kernel: Entry) -> float:
    """Its share of the time was taken at the clocks that it was given."""
    choice = [kernel["choice"]["core_mhz"], kernel["choice"]["mem_mhz"]]
    speedup = next((point[2] for point in kernel["curve"] if list(point[:2]) == choice), 1)
    return float(kernel["time_share"] * speedup)


def _power_at_stock_w(kernel: Entry) -> float | None:
    measured = kernel.get("measured") or {}
    power_w, energy, speedup = (measured.get(key) for key in ("power_w", "energy", "speedup"))
    return power_w / (energy * speedup) if power_w and energy and speedup else None


def best_mhz(report: Entry, policy: Policy) -> int | None:
    """None where no kernel has a curve. A kernel whose power was not measured is taken to draw the others' mean."""
    if not (kernels := [kernel for kernel in report["kernels"] if kernel.get("curve") and kernel.get("time_share")]):
        return None
    points, powers_w = [_points(kernel) for kernel in kernels], [_power_at_stock_w(kernel) for kernel in kernels]
    usual_w = statistics.fmean([power_w for power_w in powers_w if power_w] or [1])
    time_weights = np.array([_share_at_stock(kernel) for kernel in kernels])
    energy_weights = time_weights * [power_w or usual_w for power_w in powers_w]

    lowest_mhz = max(own[0, 0] for own in points)  # of which every curve tells
    cores_mhz = sorted({int(core_mhz) for own in points for core_mhz in own[:, 0] if core_mhz >= lowest_mhz})

    def of_job(column: int, weights: Floats) -> Floats:
        each = [np.interp(cores_mhz, own[:, 0], own[:, column]) for own in points]
        return np.asarray(np.average(each, axis=0, weights=weights))

    table = ClockTable.of("", "", {NO_MEMORY_CLOCK: cores_mhz})
    curve = Curve(table, 1 / of_job(1, time_weights), of_job(2, energy_weights), "measured")
    return pareto.choose(curve, policy).core_mhz
