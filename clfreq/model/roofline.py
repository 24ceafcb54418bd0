"""From the work of a launch and a GPU's peak rates to how busy each of its units will be."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import lru_cache

from clfreq.core.clocks import ClockTable
from clfreq.gpu.catalog import plain_name
from clfreq.model.evidence import Work

DRAM_EFFICIENCY = 0.88  # of the bus's peak: what a streaming kernel reaches
FUSED = 1.5  # floating-point operations to an instruction, midway between none and all of them being multiply-adds
LAUNCH_MS = 0.003  # the least that any launch takes
TYPICAL_LANES = 5120
TYPICAL_BYTES_PER_LANE_CYCLE = 0.11

# By architecture: FP32 lanes to a multiprocessor, then its integer, FP64, special-function and load-store lanes.
_LANES = {
    "kepler": (192, 160, 8, 32, 32),
    "maxwell": (128, 128, 4, 32, 32),
    "pascal": (128, 128, 4, 32, 32),
    "volta": (64, 64, 32, 16, 32),
    "turing": (64, 64, 2, 16, 16),
    "ampere": (128, 64, 2, 16, 16),
    "ada": (128, 64, 2, 16, 16),
    "hopper": (128, 64, 64, 16, 32),
    "blackwell": (128, 128, 2, 16, 16),
}
_FP64_CHIPS = {  # where an architecture's compute chip differs from its graphics chips
    "kepler": (r"k[248]0", (192, 160, 64, 32, 32)),
    "pascal": (r"p100", (64, 64, 32, 16, 16)),
    "ampere": (r"a[18]00(?!0)|a30(?!0)", (64, 64, 32, 16, 32)),
    "blackwell": (r"b[12]00", (128, 64, 64, 16, 32)),
}


@dataclass(frozen=True)
class Peaks:
    """Bytes or instructions in a millisecond, at stock clocks."""

    dram: float
    issue: float
    fp32: float
    integer: float
    fp64: float
    special: float
    load_store: float
    lanes: float
    known: bool  # false where the lanes or the bus had to be assumed


@lru_cache(maxsize=64)
def peaks(table: ClockTable) -> Peaks:
    unit = _LANES.get(table.architecture, _LANES["ampere"])
    pattern, compute_unit = _FP64_CHIPS.get(table.architecture, ("", unit))
    if re.search(pattern, plain_name(table.name)):
        unit = compute_unit
    top = table.top
    bus_bytes = (table.bus_bits or 0) / 4  # in a memory cycle
    balance = TYPICAL_BYTES_PER_LANE_CYCLE * top.core_mhz / top.mem_mhz
    lanes = table.fp32_lanes or bus_bytes / balance or TYPICAL_LANES
    cycles = lanes / unit[0] * table.stock.core_mhz * 1e3
    dram = (bus_bytes or lanes * balance) * table.stock.mem_mhz * 1e3
    fp32, integer, fp64, special, load_store = (cycles * width for width in unit)
    known = bool(table.fp32_lanes and table.bus_bits)
    return Peaks(dram, max(fp32, 128 * cycles), fp32, integer, fp64, special, load_store, lanes, known)


def _busy_ms(work: Work, table: ClockTable) -> dict[str, float]:
    """How long each unit would need on its own."""
    peak = peaks(table)
    fp32, fp64, accesses = work.fp32_ops / FUSED, work.fp64_ops / FUSED, work.local_ops + work.global_ops
    return {
        "dram": work.dram_bytes / peak.dram,
        "fp32": fp32 / peak.fp32,
        "fp64": fp64 / peak.fp64,
        "int": work.int_ops / peak.integer,
        "sf": work.sf_ops / peak.special,
        "load_store": accesses / peak.load_store,
        "issue": (fp32 + fp64 + work.int_ops + work.sf_ops + accesses) / peak.issue,
    }


def bounds_ms(work: Work, table: ClockTable) -> tuple[float, float]:
    """The least time that the cores need, and the least that the memory needs."""
    busy = _busy_ms(work, table)
    memory = busy.pop("dram") / DRAM_EFFICIENCY
    filled = min(1, work.items / peaks(table).lanes) if work.items else 1  # a small launch leaves lanes empty
    return max(busy.values()) / filled, memory


def time_ms(work: Work, table: ClockTable) -> float:
    return max(bounds_ms(work, table)) + LAUNCH_MS


def utilisations(work: Work, table: ClockTable, measured_ms: float | None = None) -> dict[str, float]:
    """``dram_util``, ``fp32_util``, ``fp64_util`` and ``int_util`` at stock, over the measured or predicted time."""
    busy, total = _busy_ms(work, table), measured_ms or time_ms(work, table)
    return {f"{unit}_util": min(1.0, busy[unit] / total) for unit in ("dram", "fp32", "fp64", "int")}


def memory_bound(work: Work, table: ClockTable) -> bool:
    core, memory = bounds_ms(work, table)
    return memory > core
