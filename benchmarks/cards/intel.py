"""Cards under i915 and xe. The functions that are named are in Linux's ``drivers/gpu/drm/i915/gt`` and ``xe``."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from cards.card import Card, File, constant, integer, require, sensor


def on_a_step(mhz: int) -> int:
    """The hardware counts in thirds of 50 MHz."""
    return (((3 * mhz + 25) // 50) * 50 + 1) // 3


class I915Card(Card):
    """One GT, whose files are there twice. A program that waits for its kernels runs at the boost clock or above."""

    driver = "i915"
    clock_files = (*(f"{prefix}{cap}_freq_mhz" for prefix in ("gt_", "gt/gt0/rps_") for cap in ("max", "boost")),)
    efficient_mhz: int
    highest_mhz: int

    def __init__(self, number: int) -> None:
        self.set_mhz = {"min": self.lowest_mhz, "max": self.highest_mhz, "boost": self.highest_mhz}
        super().__init__(number)

    def clocks(self) -> tuple[int, int]:
        return on_a_step(max(self.set_mhz["max"], self.set_mhz["boost"])), 0

    def _settings(self) -> dict[str, Any]:
        return dict(self.set_mhz)

    def tuning(self) -> dict[str, Any]:
        return super().tuning() | {"min": self.set_mhz["min"]}

    def _taken(self, mhz: int) -> int:
        return mhz

    def _store(self, name: str, text: str) -> None:
        """The boost clock is checked against the hardware's range alone."""
        mhz = self._taken(integer(text))
        low_mhz = self.set_mhz["min"] if name == "max" else self.lowest_mhz
        high_mhz = self.set_mhz["max"] if name == "min" else self.highest_mhz
        require(low_mhz <= mhz <= high_mhz)
        self.set_mhz[name] = mhz

    def _files(self) -> dict[str, File]:
        clocks = {
            **{name: File(partial(self.set_mhz.get, name), partial(self._store, name), False) for name in self.set_mhz},
            "act": sensor(lambda: 0 if self.is_resting else self.clocks()[0], wakes=False),
            "cur": sensor(lambda: self.efficient_mhz if self.is_resting else self.clocks()[0], wakes=False),
            "RP0": constant(self.highest_mhz),
            "RP1": constant(self.efficient_mhz),
            "RPn": constant(self.lowest_mhz),
        }
        idle_ms = sensor(lambda: round(1e3 * self.idle_s))
        return {
            **{f"{prefix}{name}_freq_mhz": clocks[name] for prefix in ("gt_", "gt/gt0/rps_") for name in clocks},
            "gt/gt0/.defaults/rps_min_freq_mhz": constant(self.lowest_mhz),
            "gt/gt0/.defaults/rps_max_freq_mhz": constant(self.highest_mhz),
            "gt/gt0/rc6_residency_ms": idle_ms,
            "power/rc6_residency_ms": idle_ms,
        }


class Alchemist(I915Card):
    """The firmware governs: ``intel_guc_slpc_set_max_freq`` and its like. The files show what was written."""

    pci_id, full_w = "8086:56A5", 55.0
    lowest_mhz, efficient_mhz, highest_mhz = 300, 600, 2450

    def _files(self) -> dict[str, File]:
        return super()._files() | {
            f"{self.hwmon}/name": constant("i915"),
            f"{self.hwmon}/energy1_input": sensor(lambda: int(1e6 * self.energy_j)),
            f"{self.hwmon}/power1_rated_max": constant(0, wakes=True),
            **self._limit("power1_max", 58 * 10**6),
        }


class Integrated(I915Card):
    """The driver governs, and rounds: ``set_max_freq`` and ``rps_set_boost_freq``. It has no hwmon."""

    pci_id, full_w, has_power_reading = "8086:9A49", 15.0, False
    lowest_mhz, efficient_mhz, highest_mhz = 100, 400, 1300

    def _taken(self, mhz: int) -> int:
        return on_a_step(mhz)


@dataclass
class XeGt:
    name: str
    highest_mhz: int
    min_mhz: int
    max_mhz: int


class Battlemage(Card):
    """``pc_set_max_freq`` and ``pc_set_min_freq``, which do not compare the two. The minimum wins.

    The second GT is for media. The whole card's energy counter stands still, and the package's moves.
    """

    driver, pci_id, full_w = "xe", "8086:E20B", 180.0
    clock_files = ("device/tile0/gt0/freq0/max_freq",)
    lowest_mhz = 400
    package_share = 0.8  # assumed, of the card's power

    def __init__(self, number: int) -> None:
        self.gts = XeGt("gt0-rc", 2850, 400, 2850), XeGt("gt1-mc", 1500, 1200, 1500)
        super().__init__(number)

    def clocks(self) -> tuple[int, int]:
        return max(self.gts[0].min_mhz, self.gts[0].max_mhz), 0

    def _settings(self) -> dict[str, Any]:
        return asdict(self.gts[0])

    def tuning(self) -> dict[str, Any]:
        return super().tuning() | {"min_mhz": self.gts[0].min_mhz, "media": asdict(self.gts[1])}

    def _store(self, gt: XeGt, field: str, text: str) -> None:
        require(self.lowest_mhz <= (mhz := integer(text)) <= gt.highest_mhz)
        setattr(gt, field, on_a_step(mhz))

    def _gt_files(self, gt: XeGt) -> dict[str, File]:
        def running_mhz() -> int:
            return self.clocks()[0] if gt is self.gts[0] and not self.is_resting else 0

        def idle_ms() -> int:
            return round(1e3 * (self.idle_s if gt is self.gts[0] else self._counted_s))

        return {
            "freq0/act_freq": sensor(running_mhz),
            "freq0/cur_freq": sensor(lambda: running_mhz() or gt.min_mhz),
            "freq0/min_freq": File(lambda: gt.min_mhz, partial(self._store, gt, "min_mhz")),
            "freq0/max_freq": File(lambda: gt.max_mhz, partial(self._store, gt, "max_mhz")),
            "freq0/rp0_freq": constant(gt.highest_mhz, wakes=True),
            "freq0/rpe_freq": constant(self.lowest_mhz, wakes=True),
            "freq0/rpn_freq": constant(self.lowest_mhz),
            "gtidle/name": constant(gt.name, wakes=True),
            "gtidle/idle_residency_ms": sensor(idle_ms),
        }

    def _files(self) -> dict[str, File]:
        files = {
            f"{self.hwmon}/name": constant("xe"),
            f"{self.hwmon}/energy1_label": constant("card"),
            f"{self.hwmon}/energy1_input": constant(0, wakes=True),
            f"{self.hwmon}/energy2_label": constant("pkg"),
            f"{self.hwmon}/energy2_input": sensor(lambda: int(1e6 * self.package_share * self.energy_j)),
            f"{self.hwmon}/power1_label": constant("card"),
            **self._limit("power1_cap", 190 * 10**6),
        }
        for i, gt in enumerate(self.gts):
            files |= {f"device/tile0/gt{i}/{path}": file for path, file in self._gt_files(gt).items()}
        return files
