"""Cards under amdgpu. The functions that are named are in Linux's ``drivers/gpu/drm/amd/pm``."""

from __future__ import annotations

import errno
import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from cards.card import Card, File, constant, integer, refusal, require, sensor

LEVEL = "device/power_dpm_force_performance_level"
OVERDRIVE = "device/pp_od_clk_voltage"
CORE_LEVELS, MEMORY_LEVELS = "device/pp_dpm_sclk", "device/pp_dpm_mclk"
LONGEST_COMMAND = 127

Range = tuple[int, int]


def _listed(clocks_mhz: Sequence[int], now_mhz: int) -> str:
    return "\n".join(f"{i}: {mhz}Mhz {'*' if mhz == now_mhz else ''}" for i, mhz in enumerate(clocks_mhz))


def _ends_and_now(low_mhz: int, high_mhz: int, now_mhz: int) -> str:
    """A card with no levels lists its clock between the two ends, even if it lies outside them."""
    return _listed([low_mhz, high_mhz] if now_mhz in (low_mhz, high_mhz) else [low_mhz, now_mhz, high_mhz], now_mhz)


def _padded(*sections: str) -> str:
    """Some kernels leave zero bytes between the sections."""
    return ("\n" + "\0" * 119).join(sections)


def _within(value: int, ends: Range) -> int:
    require(ends[0] <= value <= ends[1])
    return value


class AmdCard(Card):
    """``amdgpu_pm.c`` parses each write, and ``amdgpu_dpm_force_performance_level`` passes on a change of level.

    The levels for profiling are left out.
    """

    driver = "amdgpu"
    clock_files = (LEVEL, OVERDRIVE, CORE_LEVELS)
    levels: tuple[str, ...] = ("low", "high", "auto", "manual")
    memory_mhz: tuple[int, ...]
    resting_mhz: int
    is_apu = False
    power_files: tuple[str, ...] = ("power1_average",)
    power_step_w = 1.0

    def __init__(self, number: int) -> None:
        self.level = "auto"
        super().__init__(number)

    @abstractmethod
    def _enter(self, level: str) -> None: ...

    @abstractmethod
    def _edit(self, command: str, numbers: list[int]) -> None: ...

    @abstractmethod
    def _force(self, path: str, levels: set[int]) -> None: ...

    @abstractmethod
    def _show_overdrive(self) -> str: ...

    @abstractmethod
    def _show_core_levels(self) -> str: ...

    def _core_now_mhz(self) -> int:
        return self.resting_mhz if self.is_resting else self.clocks()[0]

    def _memory_now_mhz(self) -> int:
        return self.memory_mhz[0] if self.is_resting else self.clocks()[1]

    def _show_memory_levels(self) -> str:
        return _listed(self.memory_mhz, self._memory_now_mhz())

    def _power(self, name: str) -> File:
        def microwatts() -> int:
            power_w = self.average_w if name == "power1_average" else self.power_w
            return round(1e6 * self.power_step_w) * int(power_w / self.power_step_w)

        return sensor(microwatts)

    def _files(self) -> dict[str, File]:
        files = {
            LEVEL: File(lambda: self.level, self._store_level),
            OVERDRIVE: File(self._show_overdrive, self._store_overdrive),
            CORE_LEVELS: File(self._show_core_levels, lambda text: self._store_mask(CORE_LEVELS, text)),
            MEMORY_LEVELS: File(self._show_memory_levels, lambda text: self._store_mask(MEMORY_LEVELS, text)),
            "device/gpu_busy_percent": sensor(lambda: round(100 * self.busy_share)),
            f"{self.hwmon}/name": constant("amdgpu"),
            f"{self.hwmon}/freq1_label": constant("sclk"),
            f"{self.hwmon}/freq1_input": sensor(lambda: self._core_now_mhz() * 10**6),
            f"{self.hwmon}/power1_label": constant("PPT"),
            **{f"{self.hwmon}/{name}": self._power(name) for name in self.power_files},
        }
        if self.is_apu:
            return files
        return files | {
            f"{self.hwmon}/freq2_label": constant("mclk"),
            f"{self.hwmon}/freq2_input": sensor(lambda: self._memory_now_mhz() * 10**6),
            **self._limit("power1_cap", round(1.05 * self.full_w) * 10**6),
            **self._limit("pwm1_enable", 2),
            **self._limit("pwm1", 80),
        }

    def _store_level(self, text: str) -> None:
        level = next((level for level in self.levels if text.startswith(level)), "")
        require(level)
        if level != self.level:
            self._enter(level)
            self.level = level

    def _store_overdrive(self, text: str) -> None:
        command = re.match("[spmrc]|v[co]", text)
        if not command or len(text) > LONGEST_COMMAND:
            raise refusal()
        self._edit(command[0], [integer(word) for word in text[command.end() :].split()])

    def _store_mask(self, path: str, text: str) -> None:
        """``amdgpu_read_mask`` stops at the first empty word."""
        words = [*re.split("[ \n]", text), ""]
        levels = {_within(integer(word), (0, 31)) for word in words[: words.index("")]}
        require(self.level == "manual")
        self._force(path, levels)


@dataclass
class Table:
    """The overdrive table of a Radeon."""

    core_mhz: list[int]  # the lowest and highest, or one offset
    memory_mhz: list[int]
    offset_mv: int = 0

    def copy(self) -> Table:
        return replace(self, core_mhz=[*self.core_mhz], memory_mhz=[*self.memory_mhz])


class Radeon(AmdCard):
    """Takes edits in any level. The file shows the staged table, ``c`` commits all of it, and ``r`` erases it."""

    boot: Table
    owners: Table
    listed_mhz: Range  # in pp_dpm_sclk, which neither follows the table nor bounds the clock
    sustained_mhz: int  # assumed: the power limit holds it below the table's maximum
    memory_range_mhz = (97, 1500)
    offset_range_mv: Range

    def __init__(self, number: int) -> None:
        self.staged, self.committed = self.owners.copy(), self.owners.copy()
        self.forced: dict[str, list[int]] = {}  # the levels that each of the two lists is held to
        super().__init__(number)

    @abstractmethod
    def _edit_core(self, numbers: list[int]) -> None: ...

    @abstractmethod
    def _maximum_mhz(self) -> int: ...

    def clocks(self) -> tuple[int, int]:
        is_held_low = self.forced.get(CORE_LEVELS) == [0]
        core_mhz = self.listed_mhz[0] if is_held_low else min(self._maximum_mhz(), self.sustained_mhz)
        return core_mhz, self.committed.memory_mhz[1] - 1

    def _settings(self) -> dict[str, Any]:
        return {"staged": asdict(self.staged), "committed": asdict(self.committed), "forced": self.forced}

    def tuning(self) -> dict[str, Any]:
        tables = self.staged, self.committed
        return super().tuning() | {
            "offset_mv": [table.offset_mv for table in tables],
            "memory_mhz": [tuple(table.memory_mhz) for table in tables],
        }

    def _enter(self, level: str) -> None:
        if level != "manual":
            self.forced = {} if level == "auto" else {CORE_LEVELS: [int(level == "high")]}

    def _force(self, path: str, levels: set[int]) -> None:
        self.forced[path] = sorted(levels or {0})

    @staticmethod
    def _edit_ends(ends: list[int], numbers: list[int], allowed: Range) -> None:
        """Ends that cross are refused only after they have been staged."""
        for at in range(0, len(numbers), 2):
            require(at + 2 <= len(numbers) and numbers[at] in (0, 1))
            ends[numbers[at]] = _within(numbers[at + 1], allowed)
        require(ends[0] <= ends[1])

    def _edit(self, command: str, numbers: list[int]) -> None:
        require(command in ("s", "m", "vo", "r", "c"))
        if command == "s":
            self._edit_core(numbers)
        elif command == "m":
            self._edit_ends(self.staged.memory_mhz, numbers, self.memory_range_mhz)
        elif command == "vo":
            require(numbers)
            self.staged.offset_mv = _within(numbers[0], self.offset_range_mv)
        else:
            if command == "r":
                self.staged = self.boot.copy()
            self.committed = self.staged.copy()

    def _show_table(self, core: str, core_range: str) -> str:
        return _padded(
            "{}\nOD_MCLK:\n0: {}Mhz\n1: {}MHz".format(core, *self.staged.memory_mhz),
            f"OD_VDDGFX_OFFSET:\n{self.staged.offset_mv}mV",
            f"OD_RANGE:\n{core_range}\n"
            + "MCLK: {:7}Mhz {:10}Mhz\n".format(*self.memory_range_mhz)
            + "VDDGFX_OFFSET: {:7}mv {:10}mv".format(*self.offset_range_mv),
        )

    def _show_core_levels(self) -> str:
        return _ends_and_now(*self.listed_mhz, self._core_now_mhz())


class Rdna3(Radeon):
    """A range, on a card whose owner has an undervolt and a memory overclock: ``smu_v13_0_0_od_edit_dpm_table``."""

    pci_id, full_w = "1002:744C", 290.0
    lowest_mhz, resting_mhz, sustained_mhz, listed_mhz = 500, 31, 2620, (500, 2219)
    memory_mhz = (96, 456, 772, 1249)
    boot, owners = Table([500, 2735], [97, 1250]), Table([500, 2735], [97, 1300], -100)
    core_range_mhz, offset_range_mv = (500, 5000), (-450, 0)

    def _edit_core(self, numbers: list[int]) -> None:
        self._edit_ends(self.staged.core_mhz, numbers, self.core_range_mhz)

    def _maximum_mhz(self) -> int:
        return self.committed.core_mhz[1]

    def _show_overdrive(self) -> str:
        core = "OD_SCLK:\n0: {}Mhz\n1: {}Mhz".format(*self.staged.core_mhz)
        return self._show_table(core, "SCLK: {:7}Mhz {:10}Mhz".format(*self.core_range_mhz))


class Rdna4(Radeon):
    """An offset: ``smu_v14_0_2_od_edit_dpm_table``. As in Linux 7.2, only a write wakes it: a read fails."""

    pci_id, full_w = "1002:7550", 220.0
    lowest_mhz, resting_mhz, sustained_mhz, listed_mhz = 2280, 41, 2700, (500, 2070)
    memory_mhz = (96, 456, 772, 875, 1124, 1258)
    boot, owners = Table([0], [97, 1259]), Table([0], [97, 1259], -40)
    core_range_mhz, offset_range_mv = (-500, 1000), (-200, 0)
    zero_mhz = 2780  # assumed: the clock that the offset counts from, which no file shows

    def _wake(self, path: str, is_write: bool) -> None:
        """``amdgpu_pm_get_access_if_active``."""
        if not is_write:
            raise refusal(errno.EBUSY)
        super()._wake(path, is_write)

    def _edit_core(self, numbers: list[int]) -> None:
        require(len(numbers) == 1)
        self.staged.core_mhz = [_within(numbers[0], self.core_range_mhz)]

    def _maximum_mhz(self) -> int:
        return self.zero_mhz + self.committed.core_mhz[0]

    def _show_overdrive(self) -> str:
        core = f"OD_SCLK_OFFSET:\n{self.staged.core_mhz[0]}Mhz"
        return self._show_table(core, "SCLK_OFFSET: {:7}Mhz {:10}Mhz".format(*self.core_range_mhz))

    def _show_core_levels(self) -> str:
        """``smu_cmn_print_dpm_clk_levels``."""
        if not self.is_resting:
            return super()._show_core_levels()
        return "S: {}Mhz *\n1: {}Mhz \n2: {}Mhz ".format(self.resting_mhz, *self.listed_mhz)


class ManualRange(AmdCard):
    """Takes a range only in the level ``manual``, and ``auto`` resets it."""

    default_mhz: Range

    def __init__(self, number: int) -> None:
        self.staged, self.committed = [*self.default_mhz], [*self.default_mhz]
        super().__init__(number)

    def clocks(self) -> tuple[int, int]:
        return self.committed[1], self.memory_mhz[-1]

    def _settings(self) -> dict[str, Any]:
        return {"staged": self.staged, "committed": self.committed}

    def _force(self, path: str, levels: set[int]) -> None:
        """Masks are left out."""
        raise refusal()

    def _stage(self, numbers: list[int]) -> None:
        """Each end is checked against its own default alone."""
        require(len(numbers) == 2 and numbers[0] in (0, 1))
        end, mhz = numbers
        require(mhz <= self.default_mhz[1] if end else mhz >= self.default_mhz[0])
        self.staged[end] = mhz


class Apu(ManualRange):
    """``smu_v13_0_od_edit_dpm_table`` and ``smu_v13_0_4_set_performance_level``. Both files show the staged range."""

    pci_id, full_w, is_apu = "1002:15BF", 45.0, True
    lowest_mhz, resting_mhz, default_mhz = 800, 800, (800, 2700)
    memory_mhz = (400, 800)
    power_files, power_step_w = ("power1_average", "power1_input"), 0.001

    def _enter(self, level: str) -> None:
        low_mhz, high_mhz = self.default_mhz
        if level != "manual":
            self.staged = [high_mhz if level == "high" else low_mhz, low_mhz if level == "low" else high_mhz]
            self.committed = [*self.staged]

    def _edit(self, command: str, numbers: list[int]) -> None:
        require(self.level == "manual")
        if command == "s":
            self._stage(numbers)
        elif command == "r" and not numbers:
            self.staged = [*self.default_mhz]
        else:
            require(command == "c" and not numbers and self.staged[0] <= self.staged[1])
            self.committed = [*self.staged]

    def _show_overdrive(self) -> str:
        core = "OD_SCLK:\n0: {:10}Mhz\n1: {:10}Mhz".format(*self.staged)
        return _padded(core, "OD_RANGE:\nSCLK: {:7}Mhz {:10}Mhz".format(*self.default_mhz))

    def _show_core_levels(self) -> str:
        now_mhz = self._core_now_mhz()
        return _listed([self.staged[0], 1100 if now_mhz in self.staged else now_mhz, self.staged[1]], now_mhz)


class Instinct(ManualRange):
    """``smu_v13_0_6_usr_edit_dpm_table`` and ``smu_v13_0_6_set_performance_level``, less determinism and ``m``.

    Both files show the committed range. The staged one is hidden, and outlives ``auto``.
    """

    pci_id, full_w = "1002:74A1", 700.0
    levels = ("auto", "manual")
    lowest_mhz, resting_mhz, default_mhz = 500, 132, (500, 2100)
    memory_mhz = (900, 1100, 1200, 1300)
    power_files = ("power1_input",)

    def _files(self) -> dict[str, File]:
        return super()._files() | {
            "device/product_name": constant("AMD Instinct MI300X OAM"),
            "device/current_compute_partition": constant("SPX"),
        }

    def _enter(self, level: str) -> None:
        if level == "auto":
            self.committed = [*self.default_mhz]

    def _edit(self, command: str, numbers: list[int]) -> None:
        require(self.level == "manual")
        if command == "s":
            self._stage(numbers)
        elif command == "r" and not numbers:
            self.committed = [*self.default_mhz]
        else:
            require(command == "c" and not numbers and self.staged[0] < self.staged[1])
            self.committed = [*self.staged]

    def _show_overdrive(self) -> str:
        memory = f"OD_MCLK:\n0: {self.memory_mhz[0]}Mhz\n1: {self.memory_mhz[-1]}Mhz"
        return "OD_SCLK:\n0: {}Mhz\n1: {}Mhz\n{}".format(*self.committed, memory)

    def _show_core_levels(self) -> str:
        low_mhz, high_mhz = self.committed
        if self.is_resting:
            return f"S: {self.resting_mhz}Mhz *\n0: {low_mhz}Mhz\n1: {high_mhz}Mhz"
        return _ends_and_now(low_mhz, high_mhz, self._core_now_mhz())


class Polaris(AmdCard):
    """A mask of levels, which no file shows: ``smu7_force_clock_level`` and ``smu7_force_dpm_level``.

    Its overdrive table can be read. Edits of it, which always carry a voltage, are only noted.
    """

    pci_id, full_w = "1002:67DF", 150.0
    lowest_mhz = resting_mhz = 300
    levels_mhz = (300, 600, 900, 1145, 1215, 1257, 1300, 1366)
    core_mv = (750, 769, 912, 1125, 1150, 1150, 1150, 1150)
    memory_mhz, memory_mv = (300, 1000, 1750), (750, 825, 975)
    power_step_w = 0.001

    def __init__(self, number: int) -> None:
        self._all = {CORE_LEVELS: range(len(self.levels_mhz)), MEMORY_LEVELS: range(len(self.memory_mhz))}
        self.masks = {path: [*levels] for path, levels in self._all.items()}
        self.edits: list[tuple[str, list[int]]] = []
        super().__init__(number)

    def clocks(self) -> tuple[int, int]:
        return self.levels_mhz[self.masks[CORE_LEVELS][-1]], self.memory_mhz[self.masks[MEMORY_LEVELS][-1]]

    def _settings(self) -> dict[str, Any]:
        return {"masks": self.masks}

    def tuning(self) -> dict[str, Any]:
        return super().tuning() | {"edits": [*self.edits], "memory mask": [*self.masks[MEMORY_LEVELS]]}

    def _enter(self, level: str) -> None:
        if level != "manual":
            kept = {"auto": slice(None), "low": slice(1), "high": slice(-1, None)}[level]
            self.masks = {path: [*levels[kept]] for path, levels in self._all.items()}

    def _force(self, path: str, levels: set[int]) -> None:
        """Levels that it lacks are dropped. Assumed: the firmware ignores a mask of which nothing is left."""
        require(levels)
        self.masks[path] = sorted(levels.intersection(self._all[path])) or self.masks[path]

    def _edit(self, command: str, numbers: list[int]) -> None:
        require(command in ("r", "c") or (command in ("s", "m") and len(numbers) % 3 == 0))
        self.edits.append((command, numbers))

    def _show_overdrive(self) -> str:
        def rows(clocks_mhz: Sequence[int], volts_mv: Sequence[int]) -> list[str]:
            return [f"{i}: {mhz:10}MHz {volts_mv[i]:10}mV" for i, mhz in enumerate(clocks_mhz)]

        ranges = "SCLK:     300MHz       2000MHz", "MCLK:     300MHz       2250MHz", "VDDC:     750mV        1200mV"
        core, memory = rows(self.levels_mhz, self.core_mv), rows(self.memory_mhz, self.memory_mv)
        return "\n".join(["OD_SCLK:", *core, "OD_MCLK:", *memory, "OD_RANGE:", *ranges])

    def _show_core_levels(self) -> str:
        return _listed(self.levels_mhz, self._core_now_mhz())
