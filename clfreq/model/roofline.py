"""From the work of a launch and a GPU's peak rates to how busy each of its units will be.

Beside the DRAM's rate and that of the busiest unit, latency bounds the time. By Little's law, the work-items that a GPU
holds at once must cover the time that each spends waiting, however idle the units are.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from clfreq.core.clocks import ClockTable
from clfreq.gpu.catalog import plain_name
from clfreq.model.evidence import Work

DRAM_EFFICIENCY = 0.88  # of the bus's peak: what a streaming kernel reaches
FUSED = 1.5  # floating-point operations to an instruction, where that is not known: half are in multiply-adds
LAUNCH_MS = 0.003  # the least that any launch takes
TYPICAL_LANES = 5120
TYPICAL_BYTES_PER_LANE_CYCLE = 0.11
MEMORY_BOUND_UTIL = 0.5  # of the bus's peak
OVERLAP = 3.0  # the time is this norm of the cores' and the DRAM's: where they are alike, each queues for the other
STARTING_INSTRUCTIONS = 8  # of every work-item: it fetches the kernel's arguments, and exits

# A work-item's latencies, which differ little between NVIDIA's generations.
DRAM_LATENCY_MS = 500e-6  # of a load that misses every cache, on a busy GPU
CACHE_LATENCY_CYCLES = 100  # of one that hits: about 30 in the first level and 200 in the second
INSTRUCTION_CYCLES = 2  # a result takes 4, and about two instructions in a row do not need each other
TURNOVER_CYCLES = 300  # its place stands empty until its work-group has ended and the next has been set up
WORD_BYTES = 4


class _Multiprocessor(NamedTuple):
    """Its lanes of each kind, and how many work-items it holds at once."""

    fp32: int
    integer: int
    fp64: int
    special: int
    load_store: int
    resident: int


_MULTIPROCESSORS = {
    "kepler": _Multiprocessor(192, 160, 8, 32, 32, 2048),
    "maxwell": _Multiprocessor(128, 128, 4, 32, 32, 2048),
    "pascal": _Multiprocessor(128, 128, 4, 32, 32, 2048),
    "volta": _Multiprocessor(64, 64, 32, 16, 32, 2048),
    "turing": _Multiprocessor(64, 64, 2, 16, 16, 1024),
    "ampere": _Multiprocessor(128, 64, 2, 16, 16, 1536),
    "ada": _Multiprocessor(128, 64, 2, 16, 16, 1536),
    "hopper": _Multiprocessor(128, 64, 64, 16, 32, 2048),
    "blackwell": _Multiprocessor(128, 128, 2, 16, 16, 1536),
}
_FP64_CHIPS = {  # where an architecture's compute chip differs from its graphics chips
    "kepler": (r"k[248]0", _Multiprocessor(192, 160, 64, 32, 32, 2048)),
    "pascal": (r"p100", _Multiprocessor(64, 64, 32, 16, 16, 2048)),
    "ampere": (r"a[18]00(?!0)|a30(?!0)", _Multiprocessor(64, 64, 32, 16, 32, 2048)),
    "blackwell": (r"b[12]00", _Multiprocessor(128, 64, 64, 16, 32, 2048)),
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
    resident: float  # work-items at once
    known: bool  # false where the lanes or the bus had to be assumed


@lru_cache(maxsize=64)
def peaks(table: ClockTable) -> Peaks:
    unit = _MULTIPROCESSORS.get(table.architecture, _MULTIPROCESSORS["ampere"])
    pattern, compute_unit = _FP64_CHIPS.get(table.architecture, ("", unit))
    if re.search(pattern, plain_name(table.name)):
        unit = compute_unit
    top = table.top
    bus_bytes = (table.bus_bits or 0) / 4  # in a memory cycle
    balance = TYPICAL_BYTES_PER_LANE_CYCLE * top.core_mhz / top.mem_mhz
    lanes = table.fp32_lanes or bus_bytes / balance or TYPICAL_LANES
    multiprocessors = lanes / unit.fp32
    cycles = multiprocessors * table.stock.core_mhz * 1e3
    dram = (bus_bytes or lanes * balance) * table.stock.mem_mhz * 1e3
    fp32, integer, fp64, special, load_store = (cycles * width for width in unit[:5])
    resident = multiprocessors * unit.resident
    known = bool(table.fp32_lanes and table.bus_bits)
    return Peaks(dram, max(fp32, 128 * cycles), fp32, integer, fp64, special, load_store, lanes, resident, known)


def _fp32_instructions(work: Work) -> float:
    return work.fp32_instructions or work.fp32_ops / FUSED


def _instructions(work: Work) -> float:
    floating = _fp32_instructions(work) + work.fp64_ops / FUSED
    accesses = work.local_ops + work.global_ops
    return floating + work.int_ops + work.sf_ops + accesses + STARTING_INSTRUCTIONS * work.items


def _parallel_items(work: Work) -> float:
    return work.parallel_items or work.items or math.inf


def _busy_ms(work: Work, table: ClockTable) -> dict[str, float]:
    """How long each unit would need on its own."""
    peak = peaks(table)
    return {
        "dram": work.dram_bytes / peak.dram,
        "fp32": _fp32_instructions(work) / peak.fp32,
        "fp64": work.fp64_ops / FUSED / peak.fp64,
        "int": work.int_ops / peak.integer,
        "sf": work.sf_ops / peak.special,
        "load_store": (work.local_ops + work.global_ops) / peak.load_store,
        "issue": _instructions(work) / peak.issue,
    }


def bounds_ms(work: Work, table: ClockTable) -> tuple[float, float]:
    """The least time that the cores need, and the least that the memory needs."""
    busy = _busy_ms(work, table)
    memory = busy.pop("dram") / DRAM_EFFICIENCY
    filled = min(1, max(1, _parallel_items(work)) / peaks(table).lanes)  # a small launch leaves lanes empty
    return max(busy.values()) / filled, memory


def _latency_ms(work: Work, table: ClockTable) -> float:
    """The time that the launch would take if no work-item ever had to queue for a unit."""
    misses = min(work.load_waits, work.dram_bytes / WORD_BYTES)  # each brings its work-item at least a word
    cycles = (work.load_waits - misses) * CACHE_LATENCY_CYCLES + _instructions(work) * INSTRUCTION_CYCLES
    cycle_ms, resident = 1e-3 / table.stock.core_mhz, peaks(table).resident
    working_ms = (misses * DRAM_LATENCY_MS + cycles * cycle_ms) / min(max(1, _parallel_items(work)), resident)
    return working_ms + work.items * TURNOVER_CYCLES * cycle_ms / resident


def _running_ms(work: Work, table: ClockTable) -> float:
    """A work-group's items wait together and then compute together, so waiting hides little of the issuing."""
    core, memory = bounds_ms(work, table)
    core = max(core, _instructions(work) / peaks(table).issue + _latency_ms(work, table))
    shorter, longer = sorted((core, memory))
    return float(longer and longer * (1 + (shorter / longer) ** OVERLAP) ** (1 / OVERLAP))


def time_ms(work: Work, table: ClockTable) -> float:
    return _running_ms(work, table) + LAUNCH_MS


def utilisations(work: Work, table: ClockTable, measured_ms: float | None = None) -> dict[str, float]:
    """``dram_util``, ``fp32_util``, ``fp64_util`` and ``int_util`` at stock, over the measured or predicted time."""
    busy, total = _busy_ms(work, table), measured_ms or time_ms(work, table)
    return {f"{unit}_util": min(1.0, busy[unit] / total) for unit in ("dram", "fp32", "fp64", "int")}


def memory_bound(work: Work, table: ClockTable) -> bool:
    """Whether, while the kernel runs, the DRAM is at least half used and no arithmetic unit is busier."""
    used = utilisations(work, table, _running_ms(work, table))
    return used["dram_util"] >= max(MEMORY_BOUND_UTIL, *used.values())
