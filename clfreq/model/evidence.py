"""All that can be known of a kernel before and while it runs. A model takes any part of it, or none."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from clfreq.core.clocks import Clocks

UTILISATIONS = ("dram_util", "sm_util", "fp32_util", "fp64_util")
MEMORY_UTIL = "memory_util"  # NVML's own figure, which stands in for a missing ``dram_util``
MEMORY_OVER_DRAM = 1.28  # NVML counts the time in which memory was in use, and not the bytes; measured on an H200


@dataclass(frozen=True)
class Observation:
    """One launch's time and the GPU's power, at clocks that the table need not list."""

    clocks: Clocks
    time_ms: float | None = None
    power_w: float | None = None
    noise: float = 0.005  # the relative standard error of each of the two
    is_reached: bool = True  # false where the clocks were only asked for: a power cap may have kept the GPU below them


@dataclass(frozen=True)
class Work:
    """Totals of one launch. A fused multiply-add is two operations."""

    dram_bytes: float = 0.0
    fp32_ops: float = 0.0
    fp64_ops: float = 0.0
    int_ops: float = 0.0
    sf_ops: float = 0.0
    local_ops: float = 0.0
    global_ops: float = 0.0  # every global load and store executed, cache hits too
    items: float = 0.0  # the global size
    # Zero where they are not known:
    parallel_items: float = 0.0  # the launch's operations over those of its busiest work-item
    fp32_instructions: float = 0.0  # in which a fused multiply-add is one
    load_waits: float = 0.0  # for global loads; those of a work-item that are under way together are one


@dataclass(frozen=True)
class Evidence:
    shares: Mapping[str, float] | None = None  # the ten, weighted by loop trip counts where the launch is known
    fp64_share: float | None = None  # of the floating-point operations; if None, it is taken from ``work``
    work: Work | None = None
    utilisation: Mapping[str, float] | None = None  # any of UTILISATIONS and MEMORY_UTIL, as fractions, at stock
    observations: Sequence[Observation] = ()
    times_are_relative: bool = False  # to each other only, so they say nothing of how busy the memory is
