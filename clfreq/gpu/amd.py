"""AMD's GPUs, under amdgpu. A card's generation decides which of three ways caps its core clock.

- A *range*, in ``pp_od_clk_voltage``. APUs and Instinct cards take it only in the performance level ``manual``.
- An *offset* from the highest clock, in the same file, on RDNA 4.
- A mask of *levels*, in ``pp_dpm_sclk``, on older cards. It too needs ``manual``, and cannot be read back.

``pp_od_clk_voltage`` also holds the owner's voltages and memory clocks. Its reset erases them, and is never sent.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from clfreq.gpu import sysfs
from clfreq.gpu.base import CHANGED_NOTHING, Capabilities, ErrorKind, GpuError, ReadSnapshot, Sample
from clfreq.gpu.sysfs_gpu import HIGHEST_MHZ, SysfsGpu, Unsettable, steps
from clfreq.gpu.sysfs_setter import Control, Dial, Value, Values

KFD = Path("/sys/class/kfd/kfd")
AUTO, MANUAL, DETERMINISM = "auto", "manual", "perf_determinism"
LEAST_LEVELS = 4  # a card that lists fewer shows only its lowest, current and highest clocks
POWER_LAGS_S = {"power1_input": 0.05, "power1_average": 0.25}  # the better one first; firmware does not publish them
_ERASED = ("OD_MCLK", "CCLK_RANGE")  # sections, as an APU leaves the level manual
_OVERDRIVE = (
    "echo options amdgpu ppfeaturemask=$(($(cat /sys/module/amdgpu/parameters/ppfeaturemask) | 0x4000))"
    " | sudo tee /etc/modprobe.d/overdrive.conf  # then rebuild the initramfs, and reboot"
)

Overdrive = dict[str, dict[str, list[int]]]  # for each section, the numbers in each row, by the row's label


def parse_overdrive(text: str) -> Overdrive:
    """A heading has no digits and may lack its colon. A row that is only a number has the label ``""``."""
    sections: Overdrive = {}
    rows: dict[str, list[int]] = {}
    for line in text.upper().splitlines():
        label, _, values = line.rpartition(":")
        if numbers := [int(number) for number in re.findall(r"(-?[0-9]{1,9}) *M(?:HZ|V)", values)]:
            rows[label.strip()] = numbers
        elif heading := line.strip(" \t:"):
            rows = sections.setdefault(heading, {})
    return sections


def parse_levels(text: str) -> list[int]:
    """Without the row for deep sleep, which has a letter for its number."""
    return [int(mhz) for mhz in re.findall(r"^ *[0-9]+: *([0-9]{1,5}) *mhz", text.lower(), re.MULTILINE)]


class AmdGpu(SysfsGpu):
    vendor = "amd"

    def __init__(self, card: sysfs.Card, journal: ReadSnapshot) -> None:
        product = " ".join(sysfs.read_if_there(card.device / "product_name").split())[:60]
        super().__init__(card, product or f"AMD GPU {card.chip}", journal)
        self._level = card.device / "power_dpm_force_performance_level"
        self._overdrive = card.device / "pp_od_clk_voltage"
        self._levels = card.device / "pp_dpm_sclk"

    # Settings.

    @cached_property
    def dials(self) -> Mapping[str, Dial]:
        maximum, offset = partial(self._read_row, "OD_SCLK", "1"), partial(self._read_row, "OD_SCLK_OFFSET", "")
        return {
            "level": Dial(self._level, self._read_level, lambda level: sysfs.write(self._level, str(level)), True),
            "maximum": Dial(self._overdrive, maximum, partial(self._write_maximum, maximum)),
            "offset": Dial(self._overdrive, offset, partial(self._commit, "s", offset)),
            "others": Dial(self._overdrive, self._read_others, None),
            "top level": Dial(self._levels, None, self._write_levels),
        }

    def _read_level(self) -> str:
        if not re.fullmatch("[a-z_]+", level := sysfs.read(self._level)):
            raise sysfs.odd(self._level, level, "a performance level")
        return level

    def _read_row(self, section: str, label: str) -> int:
        text = sysfs.read(self._overdrive)
        if not (row := parse_overdrive(text).get(section, {}).get(label)):
            raise sysfs.odd(self._overdrive, text, "the core clock's range")
        return row[0]

    def _read_others(self) -> str:
        """What else leaving ``manual`` would erase."""
        table = parse_overdrive(sysfs.read(self._overdrive))
        clocks = [table.get("OD_SCLK", {}).get("0", [])]
        clocks += [row for name, rows in table.items() if name.startswith(_ERASED) for row in rows.values()]
        return ", ".join(f"{row[0]} MHz" for row in clocks if row)

    def _commit(self, command: str, read: Callable[[], int], mhz: Value) -> None:
        """A value that is staged and not committed would go in with the owner's next change."""
        before = None
        with contextlib.suppress(GpuError):
            before = read()
        sysfs.write(self._overdrive, f"{command} {mhz}")
        try:
            sysfs.write(self._overdrive, "c")
        except GpuError as error:
            if before is None or error.kind not in CHANGED_NOTHING or not self._unstage(f"{command} {before}"):
                raise GpuError(ErrorKind.FAILED, str(error)) from None
            raise

    def _write_maximum(self, read: Callable[[], int], mhz: Value) -> None:
        """An Instinct card hides what is staged, and may commit with it a minimum that was given up long ago."""
        before_mhz = self._minimum_mhz()
        self._commit("s 1", read, mhz)
        if before_mhz and (self._minimum_mhz() or 0) > before_mhz:
            self._commit("s 0", partial(self._read_row, "OD_SCLK", "0"), before_mhz)

    def _minimum_mhz(self) -> int | None:
        row = parse_overdrive(sysfs.read_if_there(self._overdrive)).get("OD_SCLK", {}).get("0")
        return row[0] if row else None

    def _unstage(self, command: str) -> bool:
        with contextlib.suppress(GpuError):
            sysfs.write(self._overdrive, command)
            return True
        return False

    def _write_levels(self, top: Value) -> None:
        sysfs.write(self._levels, " ".join(map(str, range(int(top) + 1))))

    # The ways of control.

    def _survey(self, found: Values) -> Control:
        if self.card.driver != "amdgpu":
            raise Unsettable(f"the {self.card.driver} driver of {self.name} has no highest core clock to set")
        text = sysfs.read(self._overdrive) if self._overdrive.exists() else None
        table = parse_overdrive(text or "")
        if "OD_SCLK_OFFSET" in table:
            control = self._by_offset(table, found)
        elif len(table.get("OD_SCLK", {})) == 2:  # older cards list each level there, with its voltage
            control = self._by_range(table, found)
        elif len(levels := self._discrete_levels()) >= LEAST_LEVELS:
            control = self._by_levels(levels, found)
        else:
            raise self._why_no_way(text)
        sysfs.number(self.card.hwmon / "freq1_input")
        return control

    def _level_among(self, allowed: tuple[str, ...], found: Values) -> Value:
        if (level := self._as_found("level", found)) not in allowed:
            why = f"{self._level} is set to {level}, and clfreq could not give back what that holds"
            raise Unsettable(why, f"echo {AUTO} | sudo tee {self._level}")
        return level

    def _allowed(self, table: Overdrive, label: str, mhz: int) -> tuple[int, int]:
        """What the driver takes. That must include what was found, or it could not be put back."""
        ends = table.get("OD_RANGE", {}).get(label, [])
        if len(ends) != 2 or not ends[0] <= mhz <= ends[1]:
            raise Unsettable(f"{self._overdrive} shows no range of core clocks that holds its own {mhz} MHz")
        return ends[0], ends[1]

    def _by_range(self, table: Overdrive, found: Values) -> Control:
        top_mhz, low_mhz = int(self._as_found("maximum", found)), self._read_row("OD_SCLK", "0")
        if "OD_RANGE" in table and "OD_MCLK" in table:
            if self._level.exists():
                self._level_among((AUTO, MANUAL), found)
            low_mhz = max(low_mhz, self._allowed(table, "SCLK", top_mhz)[0])
            self._check_range(self._overdrive, low_mhz, top_mhz)
            cores = self._table_of(steps(low_mhz, top_mhz))
            return Control(cores, low_mhz, top_mhz, {"maximum": top_mhz}, lambda mhz: {"maximum": mhz})
        level = self._level_among((AUTO, MANUAL, DETERMINISM), found)
        low_mhz += 1  # the maximum must lie above the minimum
        self._check_range(self._overdrive, low_mhz, top_mhz)
        owners = {"level": level, "maximum": top_mhz, "others": self._as_found("others", found)}
        mode = {"level": MANUAL} if level == AUTO else {}
        cores = self._table_of(steps(low_mhz, top_mhz))
        return Control(cores, low_mhz, top_mhz, owners, lambda mhz: {**mode, "maximum": mhz})

    def _by_offset(self, table: Overdrive, found: Values) -> Control:
        """No file names the clock that the offset counts from, so the highest listed one stands for it."""
        if self._level.exists():
            self._level_among((AUTO, MANUAL), found)
        offset_mhz, listed = int(self._as_found("offset", found)), self._listed_mhz()
        if not listed:
            raise sysfs.odd(self._levels, sysfs.read(self._levels), "a list of core clocks")
        zero_mhz = listed[-1]
        low_mhz = max(zero_mhz + self._allowed(table, "SCLK_OFFSET", offset_mhz)[0], listed[0])
        top_mhz = zero_mhz + offset_mhz
        self._check_range(self._overdrive, low_mhz, top_mhz)
        cores = self._table_of([low_mhz, *steps(low_mhz, top_mhz)])
        return Control(cores, low_mhz, top_mhz, {"offset": offset_mhz}, lambda mhz: {"offset": mhz - zero_mhz})

    def _by_levels(self, levels: list[int], found: Values) -> Control:
        """In ``manual`` the owner may have a mask of their own, which nobody can read. ``auto`` has none."""
        owners = {"level": self._level_among((AUTO,), found), "top level": len(levels) - 1}

        def capped_at(mhz: int) -> Values:
            return {"level": MANUAL, "top level": sum(level_mhz <= mhz for level_mhz in levels) - 1}

        return Control(self._table_of(levels), levels[0], levels[-1], owners, capped_at)

    def _discrete_levels(self) -> list[int]:
        levels = parse_levels(sysfs.read_if_there(self._levels))
        return levels if levels == sorted(levels) and all(0 < mhz <= HIGHEST_MHZ for mhz in levels) else []

    def _why_no_way(self, overdrive: str | None) -> GpuError:
        listed = sysfs.read(self._levels)
        if not parse_levels(listed):
            return sysfs.odd(self._levels, listed, "a list of core clocks")
        if overdrive:
            return sysfs.odd(self._overdrive, overdrive, "the core clock's range")
        if overdrive is not None and self._is_apu:
            why = f"{self._overdrive} is empty: this APU shows its range of clocks only in the level {MANUAL}"
            return Unsettable(why, f"echo {MANUAL} | sudo tee {self._level}")
        state = "missing" if overdrive is None else "empty"
        return Unsettable(f"{self._overdrive} is {state}: amdgpu was loaded without overdrive", _OVERDRIVE)

    def _listed_mhz(self) -> list[int]:
        if len(levels := self._discrete_levels()) >= LEAST_LEVELS:
            return levels
        levels = parse_levels(sysfs.read_if_there(self._levels))
        low_mhz, high_mhz = min(levels, default=0), levels[-1] if levels else 0
        return steps(low_mhz, high_mhz) if low_mhz < high_mhz <= HIGHEST_MHZ else []

    def _memory_mhz(self) -> int | None:
        return max(parse_levels(sysfs.read_if_there(self.card.device / "pp_dpm_mclk")), default=None)

    def _described(self, capabilities: Capabilities) -> Capabilities:
        is_offset = "OD_SCLK_OFFSET" in parse_overdrive(sysfs.read_if_there(self._overdrive))
        caveat = "the whole APU, with its processor" if self._is_apu and self._power else None
        lag_s = POWER_LAGS_S[self._power[0].name] if self._power else 0.0
        return replace(capabilities, core_is_nominal=is_offset, power_lag_s=lag_s, power_covers=caveat)

    # Readings.

    @cached_property
    def _is_apu(self) -> bool:
        """The driver gives only an APU no sensor of the memory clock."""
        return self.card.hwmon.is_dir() and not (self.card.hwmon / "freq2_input").exists()

    @cached_property
    def _power(self) -> list[Path]:
        return [path for name in POWER_LAGS_S if (path := self.card.hwmon / name).exists()]

    def _power_limit_w(self) -> float | None:
        return (self.card.reading(self.card.hwmon / "power1_cap") or 0) / 1e6 or None

    def sample(self) -> Sample:
        clocks_hz = (self.card.reading(self.card.hwmon / name) for name in ("freq1_input", "freq2_input"))
        core_mhz, mem_mhz = (None if hz is None else round(hz / 1e6) for hz in clocks_hz)
        power_uw = next(filter(None, map(self.card.reading, self._power)), None)
        return Sample(core_mhz, mem_mhz, power_uw / 1e6 if power_uw else None)

    def energy_j(self) -> None:
        """hwmon has no counter."""

    def load(self) -> float | None:
        percent = self.card.reading(self.card.device / "gpu_busy_percent")
        return None if percent is None else min(percent / 100, 1)

    def is_partitioned(self) -> bool:
        partition = sysfs.read_if_there(self.card.device / "current_compute_partition")
        return partition in ("DPX", "TPX", "QPX", "CPX") or super().is_partitioned()

    def computing_pids(self) -> list[int]:
        """ROCm's queues bypass DRM's accounts. KFD lists them, idle or not, so they count while the card is busy."""
        queued = self._queued_pids()
        return sorted({*super().computing_pids(), *(queued if queued and self.load() != 0 else ())})

    def _queued_pids(self) -> set[int]:
        kfd = self.card.folder.parent / "kfd" if self.simulated else KFD
        is_ours = re.compile(rf"^drm_render_minor {self.card.node.removeprefix('renderD')}$", re.MULTILINE).search
        pids = set()
        with contextlib.suppress(OSError):  # a process may end as its folder is read
            nodes = [node for node in kfd.glob("topology/nodes/*") if is_ours(sysfs.read_if_there(node / "properties"))]
            ids = {sysfs.read_if_there(node / "gpu_id") for node in nodes} - {""}
            for path in kfd.glob("proc/[0-9]*/queues/*/gpuid") if ids else ():
                if sysfs.read_if_there(path) in ids:
                    pids.add(int(path.parents[2].name))
        return pids

    def service_rights(self) -> list[str]:
        """KFD tells of a card only those whom the devices cgroup would let open it."""
        return [*super().service_rights(), "DeviceAllow=char-drm rw"] if self.card.driver == "amdgpu" else []
