"""The GPUs' tallies in Prometheus's text format. The metrics' names and labels are public."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from clfreq.core.clocks import NO_MEMORY_CLOCK
from clfreq.core.errors import printable
from clfreq.keeper.tally import Figures, Tally


class Metric(NamedTuple):
    name: str  # after clfreq_gpu_; that of a counter ends in _total
    meaning: str
    value: Callable[[Figures], float | None]  # None leaves the GPU's line out


def _hertz(mhz: int | None) -> int | None:
    return None if mhz is None or mhz == NO_MEMORY_CLOCK else mhz * 10**6


METRICS = (
    Metric("leases", "Leases that are held.", lambda of: of.state.leases),
    Metric("standing_down", "1 while an ungoverned process keeps it at stock.", lambda of: of.state.is_standing_down),
    Metric("restore_failing", "1 while the GPU cannot be put back as it was found.", lambda of: of.state.is_stuck),
    Metric(
        "set_core_clock_hertz",
        "The core clock that is set. Absent at stock.",
        lambda of: _hertz(of.state.clocks.core_mhz) if of.state.clocks else None,
    ),
    Metric(
        "set_memory_clock_hertz",
        "The memory clock that is set. Absent at stock.",
        lambda of: _hertz(of.state.clocks.mem_mhz) if of.state.clocks else None,
    ),
    Metric("core_clock_hertz", "The core clock that is read, while leased.", lambda of: _hertz(of.sample.core_mhz)),
    Metric("memory_clock_hertz", "The memory clock that is read, while leased.", lambda of: _hertz(of.sample.mem_mhz)),
    Metric("power_watts", "The power that is read, while leased.", lambda of: of.sample.power_w),
    Metric("energy_joules_total", "Energy used while leased.", lambda of: of.energy_j),
    Metric("leased_seconds_total", "Time with a lease.", lambda of: of.leased_s),
    Metric("below_stock_seconds_total", "Time with clocks set below the GPU's highest.", lambda of: of.below_stock_s),
    Metric("refusals_total", "Requests that the service or the driver refused.", lambda of: of.refusals),
    Metric("failed_restores_total", "Restores that failed, however often retried.", lambda of: of.failed_restores),
)


def _labels(**values: str) -> str:
    escaped = {name: printable(value).replace("\\", r"\\").replace('"', r"\"") for name, value in values.items()}
    return "{" + ",".join(f'{name}="{value}"' for name, value in escaped.items()) + "}"


def _family(name: str, meaning: str, values: dict[str, float | None]) -> list[str]:
    """``values`` is by labels."""
    head = [f"# HELP {name} {meaning}", f"# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}"]
    lines = [f"{name}{labels} {round(value, 3)}" for labels, value in values.items() if value is not None]
    return head + lines if lines else []


def render(tallies: Sequence[Tally], is_up: bool) -> str:
    lines = _family("clfreq_up", "1 while the service runs.", {"": is_up})
    lines += _family("clfreq_gpu_info", "Which GPU it is.", {_labels(gpu=one.uuid, **one.facts): 1 for one in tallies})
    figures = {_labels(gpu=one.uuid): one.figures() for one in tallies}
    for name, meaning, value in METRICS:
        lines += _family(f"clfreq_gpu_{name}", meaning, {labels: value(of) for labels, of in figures.items()})
    return "\n".join(lines) + "\n"
