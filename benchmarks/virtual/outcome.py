"""What really happened in one run of a program."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from clfreq.core.clocks import Clocks
from clfreq.model.curve import Floats


@dataclass(frozen=True, eq=False)
class Account:
    """Of one GPU. The arrays have a value for each moment at which its work or its clocks changed."""

    energy_j: float
    history: list[tuple[float, Clocks | None]]  # when each switch took effect
    wall_s: Floats
    busy_s: Floats  # the time so far in which a kernel or a transfer ran
    progress_s: Floats  # the work done so far, in seconds at stock without noise


@dataclass(frozen=True, eq=False)
class Outcome:
    """Up to the end of the last burst."""

    gpus: list[Account]  # by rank
    starts_s: Floats  # of each burst, when the host's work before it is done
    ends_s: Floats
    host_w: float = 0.0  # for each rank

    @property
    def time_s(self) -> float:
        return float(self.ends_s[-1])

    @property
    def energy_j(self) -> float:
        """Of the GPUs and their share of the host."""
        return sum(gpu.energy_j + self.host_w * self.time_s for gpu in self.gpus)

    @property
    def switches(self) -> int:
        return sum(len(gpu.history) for gpu in self.gpus)


class Score(NamedTuple):
    """Against stock, as shares."""

    saving: float
    slowdown: float  # with pauses left out
