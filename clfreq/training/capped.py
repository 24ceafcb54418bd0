"""Finds the rows of a sweep in which a power cap held the GPU below the core clock that was asked for."""

from __future__ import annotations

from statistics import median

from clfreq.training.sweeps import Measurement, Sweep

FLAT = 0.025  # time and power stay within this share of the top clock's; a few times a row's noise
LEAST_SPAN = 0.08  # of the top clock; over so much, a rising voltage would have raised the power by far more
NEAR_GREATEST = 0.92  # of the sweep's greatest power: no workload can draw much more than the cap


def _power_w(row: Measurement) -> float:
    return row.energy_mj / row.time_ms


def _flat_top(rows: list[Measurement], greatest_w: float) -> list[Measurement]:
    """Those of one workload's rows at one memory clock that lie on a plateau at the cap."""
    top_mhz = max(row.clocks.core_mhz for row in rows)
    highest = [row for row in rows if row.clocks.core_mhz >= (1 - LEAST_SPAN) * top_mhz]
    time_ms, power_w = median(row.time_ms for row in highest), median(map(_power_w, highest))
    flat = [row for row in rows if abs(row.time_ms / time_ms - 1) < FLAT and abs(_power_w(row) / power_w - 1) < FLAT]
    from_mhz = min((row.clocks.core_mhz for row in flat), default=top_mhz)
    above = [row for row in rows if row.clocks.core_mhz >= from_mhz]
    is_plateau = from_mhz <= (1 - LEAST_SPAN) * top_mhz and 2 * len(flat) > len(above)
    return above if is_plateau and power_w >= NEAR_GREATEST * greatest_w else []


def rows_that_kept_their_clocks(sweep: Sweep, least_pairs: int) -> dict[str, list[Measurement]]:
    """Each workload's rows. One that would be left with too few pairs keeps all: it is flat for another reason."""
    measured = {w.name: rows for w in sweep.workloads if (rows := sweep.measurements.get(w.name))}
    greatest_w = max((_power_w(row) for rows in measured.values() for row in rows), default=0.0)
    kept = {}
    for name, rows in measured.items():
        by_memory: dict[int, list[Measurement]] = {}
        for row in rows:
            by_memory.setdefault(row.clocks.mem_mhz, []).append(row)
        missed = {row.clocks for some in by_memory.values() for row in _flat_top(some, greatest_w)}
        left = [row for row in rows if row.clocks not in missed]
        kept[name] = left if len({row.clocks for row in left}) >= least_pairs else rows
    return kept
