"""Intel's GPUs, under i915 or xe. Each GT that computes has a maximum clock, and under i915 also a boost clock."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from clfreq.gpu import sysfs
from clfreq.gpu.base import Capabilities, GpuError, ReadSnapshot, Sample
from clfreq.gpu.sysfs_gpu import HIGHEST_MHZ, SysfsGpu, Unsettable, steps
from clfreq.gpu.sysfs_setter import Control, Dial, Values

LOAD_OVER_S = 0.1
POWER_OVER_S = 0.05  # at least
COUNTER_MOVES_S, COUNTER_LOOKS = 0.02, 12  # a counter that works moves in the first, even on an idle card


class Gt(NamedTuple):
    """The files of one tile's engines for graphics and computing."""

    name: str
    caps: dict[str, Path]
    minimum: Path
    actual: Path
    lowest: Path
    highest: Path
    idle_ms: Path


def _i915_gt(name: str, prefix: str, idle_ms: Path) -> Gt:
    top, boost, *others = (Path(f"{prefix}{word}_freq_mhz") for word in ("max", "boost", "min", "act", "RPn", "RP0"))
    minimum, actual, lowest, highest = others
    return Gt(name, {"max": top, "boost": boost}, minimum, actual, lowest, highest, idle_ms)


def _i915_gts(card: sysfs.Card) -> list[Gt]:
    """Nothing names a GT for media, but its clocks are not those of the first. Before Linux 5.19 there was one GT."""
    gts = [_i915_gt(gt.name, f"{gt}/rps_", gt / "rc6_residency_ms") for gt in sorted(card.folder.glob("gt/gt[0-9]*"))]
    if not gts:
        return [_i915_gt("gt0", f"{card.folder}/gt_", card.folder / "power/rc6_residency_ms")]
    first, *others = gts
    return [first, *(gt for gt in others if sysfs.read_if_there(gt.highest) == sysfs.read_if_there(first.highest))]


def _xe_gts(card: sysfs.Card) -> list[Gt]:
    gts = []
    for gt in sorted(card.device.glob("tile[0-9]*/gt[0-9]*")) or [card.device / "tile0/gt0"]:
        if not sysfs.read_if_there(gt / "gtidle/name").endswith("-mc"):  # which is for media
            words = "max", "min", "act", "rpn", "rp0"
            top, minimum, actual, lowest, highest = (gt / f"freq0/{word}_freq" for word in words)
            gts.append(Gt(gt.name, {"max": top}, minimum, actual, lowest, highest, gt / "gtidle/idle_residency_ms"))
    return gts


def _write(path: Path, mhz: object) -> None:
    sysfs.write(path, str(mhz))


class IntelGpu(SysfsGpu):
    vendor = "intel"

    def __init__(self, card: sysfs.Card, journal: ReadSnapshot) -> None:
        super().__init__(card, f"Intel GPU {card.chip}", journal)
        self._counted: tuple[float, float] | None = None  # when the counter last stood at what
        self._power_w: float | None = None

    @cached_property
    def _gts(self) -> list[Gt]:
        return _xe_gts(self.card) if self.card.driver == "xe" else _i915_gts(self.card)

    # Control.

    @cached_property
    def dials(self) -> Mapping[str, Dial]:
        caps = {f"{gt.name} {cap}": path for gt in self._gts for cap, path in gt.caps.items()}
        return {name: Dial(path, partial(sysfs.number, path), partial(_write, path)) for name, path in caps.items()}

    def _survey(self, found: Values) -> Control:
        if not self._gts:
            raise Unsettable(f"{self.card.device} shows no GT that computes")
        first = self._gts[0]
        sysfs.number(first.actual)
        lowest_mhz, highest_mhz = sysfs.number(first.lowest), sysfs.number(first.highest)
        self._check_range(first.highest, lowest_mhz, highest_mhz)
        caps = {name: int(self._as_found(name, found)) for name in self.dials}
        for name, mhz in caps.items():
            if not lowest_mhz <= mhz <= highest_mhz:  # the driver would not take it back
                raise sysfs.odd(self.dials[name].path, str(mhz), f"a clock from {lowest_mhz} to {highest_mhz} MHz")
        # i915 refuses a maximum below the minimum, and xe takes it and runs at the minimum.
        floor_mhz = max(lowest_mhz, *(sysfs.number(gt.minimum) for gt in self._gts))
        ceiling_mhz = max(caps[f"{gt.name} max"] for gt in self._gts)
        if floor_mhz >= ceiling_mhz:
            mend = f"echo {lowest_mhz} | sudo tee {first.minimum}"
            raise Unsettable(f"{first.minimum} holds the core clock at {floor_mhz} MHz", mend)
        table = self._table_of([*steps(lowest_mhz, highest_mhz), ceiling_mhz])
        return Control(table, floor_mhz, ceiling_mhz, caps, lambda mhz: {name: min(caps[name], mhz) for name in caps})

    def _listed_mhz(self) -> list[int]:
        with contextlib.suppress(GpuError, IndexError):
            lowest_mhz, highest_mhz = sysfs.number(self._gts[0].lowest), sysfs.number(self._gts[0].highest)
            return steps(lowest_mhz, highest_mhz) if lowest_mhz < highest_mhz <= HIGHEST_MHZ else []
        return []

    def _described(self, capabilities: Capabilities) -> Capabilities:
        is_of_package = self._counter is not None and self._counter.name == "energy2_input"
        caveat = "its package alone, without its memory" if is_of_package else None
        return replace(capabilities, power_covers=caveat, has_power_sensor=False)

    # Readings.

    def _power_limit_w(self) -> float | None:
        limits_uw = (self.card.reading(self.card.hwmon / name) for name in ("power1_max", "power1_cap", "power2_max"))
        return next((limit_uw / 1e6 for limit_uw in limits_uw if limit_uw), None)

    @cached_property
    def _counter(self) -> Path | None:
        """The whole card's, unless that stands still while its package's moves. An integrated GPU has neither."""
        paths = self.card.hwmon / "energy1_input", self.card.hwmon / "energy2_input"
        first = {path: energy_uj for path in paths if (energy_uj := self.card.reading(path)) is not None}
        for _ in range(COUNTER_LOOKS if len(first) > 1 else 0):
            time.sleep(COUNTER_MOVES_S)
            if moved := [path for path in reversed(paths) if self.card.reading(path) != first[path]]:
                return moved[-1]
        return next((path for path in first if first[path]), next(iter(first), None))

    def energy_j(self) -> float | None:
        energy_uj = self.card.reading(self._counter) if self._counter else None
        return None if energy_uj is None else energy_uj / 1e6

    def _recent_power_w(self) -> float | None:
        """There is no sensor of power, so it is the counter's pace since an earlier call."""
        if self._counted and time.monotonic() - self._counted[0] < POWER_OVER_S:
            return self._power_w
        before, energy_j, now_s = self._counted, self.energy_j(), time.monotonic()
        self._counted = None if energy_j is None else (now_s, energy_j)
        has_moved = before and energy_j is not None and energy_j > before[1]
        self._power_w = (energy_j - before[1]) / (now_s - before[0]) if before and energy_j and has_moved else None
        return self._power_w

    def sample(self) -> Sample:
        """A GT that is resting shows 0."""
        clocks = [mhz for gt in self._gts if (mhz := self.card.reading(gt.actual)) is not None]
        return Sample(max(clocks, default=None), None, self._recent_power_w())

    def load(self) -> float | None:
        self._recent_power_w()
        began_s, before = time.monotonic(), [self.card.reading(gt.idle_ms) for gt in self._gts]
        time.sleep(LOAD_OVER_S)
        after = [self.card.reading(gt.idle_ms) for gt in self._gts]
        idle_ms = [now - then for now, then in zip(after, before, strict=True) if now is not None and then is not None]
        if not idle_ms or (not any(idle_ms) and not self.sample().core_mhz):  # resting, and that is not counted
            return None
        return min(max(1 - min(idle_ms) / 1e3 / (time.monotonic() - began_s), 0), 1)
