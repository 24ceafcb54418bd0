"""What a run learned about one kind of launch, as the next run is told it. The fields are those of the stored file."""

from __future__ import annotations

import math
from typing import Annotated

import msgspec

from clfreq.core.clocks import Clocks
from clfreq.governor.measure.rates import Ratio

Positive = Annotated[float, msgspec.Meta(gt=0, le=1e18)]
SCATTER = 0.02  # of one duration, which the format takes for granted


class Cell(msgspec.Struct, frozen=True):
    """At one setting: ``pieces`` stretches of work took ``actual_s``, and would have taken ``stock_s`` at stock."""

    setting: Clocks
    stock_s: Positive
    actual_s: Positive
    squares: Positive  # the sum of each stretch's stock time by the square of its ratio
    pieces: Positive
    power_w: Positive | None
    power_error: Positive
    reached_mhz: Positive | None
    recent: Positive  # the ratio of the last few

    @classmethod
    def of(cls, setting: Clocks, seconds: float, time: Ratio, power: Ratio | None, reached_mhz: float | None) -> Cell:
        """The cell whose ``time`` is this one."""
        share = SCATTER / max(time.error, 1e-3)
        return cls(
            setting,
            stock_s=seconds / time.value,
            actual_s=seconds,
            squares=seconds * time.value,
            pieces=share if share >= 1 else share**2,
            power_w=power.value if power else None,
            power_error=max(power.error, 1e-3) if power else 1.0,
            reached_mhz=reached_mhz,
            recent=time.value,
        )

    @property
    def time(self) -> Ratio:
        ratio = self.actual_s / self.stock_s
        spread = max(self.squares / self.stock_s / ratio**2 - 1, 0)
        return Ratio(ratio, math.sqrt((spread * self.pieces + SCATTER**2) / max(self.pieces, 1) / self.pieces))


class Learned(msgspec.Struct, frozen=True, omit_defaults=True):
    """Of a long kernel on its own, or of a phase."""

    stock: tuple[Annotated[int, msgspec.Meta(gt=0, le=10**6)], Annotated[int, msgspec.Meta(gt=0, le=10**6)]]
    cells: tuple[Cell, ...]
    mix: dict[str, Positive] = {}  # a phase's shares of the time, by the keys of its kinds


class Profile(msgspec.Struct, frozen=True, omit_defaults=True):
    stock_s: Positive  # of a launch of size one
    phases: tuple[Learned, ...]  # those in which this kind takes the most time
    alone: Learned | None = None
