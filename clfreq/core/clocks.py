"""Clock pairs, and the table of those that a GPU offers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

NO_MEMORY_CLOCK = 1  # stands for that of a GPU which shows none


class Clocks(NamedTuple):
    core_mhz: int
    mem_mhz: int

    def __str__(self) -> str:
        return f"{self.core_mhz}" if self.mem_mhz == NO_MEMORY_CLOCK else f"{self.core_mhz}/{self.mem_mhz}"


@dataclass(frozen=True, eq=False)
class ClockTable:
    """A kind of GPU. ``pairs`` ascend by memory clock, then by core clock, and include ``stock``."""

    name: str
    architecture: str
    pairs: tuple[Clocks, ...]
    stock: Clocks
    fp32_lanes: int | None = None  # "CUDA cores"
    bus_bits: int | None = None  # the memory bus, which moves two words a clock
    power_limit_w: float | None = None

    @classmethod
    def of(
        cls, name: str, architecture: str, cores: Mapping[int, Iterable[int]], stock: Clocks | None = None
    ) -> ClockTable:
        """From the core clocks at each memory clock. Stock is the top pair unless it is given."""
        pairs = tuple(Clocks(core, mem) for mem in sorted(cores) for core in sorted(set(cores[mem])))
        return cls(name, architecture.lower(), pairs, stock or pairs[-1])

    @property
    def top(self) -> Clocks:
        return self.pairs[-1]

    @cached_property
    def cores(self) -> dict[int, list[int]]:
        """The core clocks at each memory clock."""
        cores: dict[int, list[int]] = {}
        for core, mem in self.pairs:
            cores.setdefault(mem, []).append(core)
        return cores

    def nearest(self, core_mhz: int, mem_mhz: int | None = None) -> Clocks:
        """The listed pair closest to these clocks, the faster one in a tie."""
        mem = _closest(self.cores, mem_mhz or self.stock.mem_mhz)
        return Clocks(_closest(self.cores[mem], core_mhz), mem)


def _closest(listed: Iterable[int], wanted: int) -> int:
    return min(listed, key=lambda mhz: (abs(mhz - wanted), -mhz))
