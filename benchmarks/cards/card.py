"""What every simulated card has: files, sleep, a log of writes, and sensors that follow the work it is given."""

from __future__ import annotations

import copy
import errno
import math
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

RESTS_AFTER_S = 0.01  # assumed: without work for this long, the clocks fall
AVERAGED_S = 0.1  # assumed: the time constant of the firmware's averages


@dataclass(frozen=True)
class File:
    show: Callable[[], object]  # without the last newline
    store: Callable[[str], None] | None = None  # raises OSError
    wakes: bool = True  # reading it needs the card awake
    is_sensor: bool = False  # it moves with no write


class Write(NamedTuple):
    path: str
    text: str
    error: int  # 0 if it was taken
    core_mhz: int  # under load, afterwards
    tuning: dict[str, Any]  # afterwards


def refusal(number: int = errno.EINVAL) -> OSError:
    return OSError(number, os.strerror(number))


def require(condition: object) -> None:
    if not condition:
        raise refusal()


def integer(text: str) -> int:
    """As ``kstrtol`` in base 0: one newline may follow, and a leading zero means octal."""
    found = re.fullmatch(r"([+-]?)(?:0[xX]([0-9a-fA-F]+)|(0[0-7]*)|([1-9][0-9]*))\n?", text)
    if not found:
        raise refusal()
    sign, hexadecimal, octal, decimal = found.groups()
    return int(sign + (hexadecimal or octal or decimal), 16 if hexadecimal else 8 if octal else 10)


def constant(text: object, wakes: bool = False) -> File:
    return File(lambda: text, wakes=wakes)


def sensor(show: Callable[[], object], wakes: bool = True) -> File:
    return File(show, wakes=wakes, is_sensor=True)


class Card(ABC):
    """Paths are below the card's own folder."""

    driver: str
    pci_id: str
    lowest_mhz: int  # to which a cap can take the core clock
    levels_mhz: tuple[int, ...] = ()  # where it has only a few core clocks
    full_w: float  # at stock, under the heaviest load
    has_power_reading = True
    clock_files: tuple[str, ...]  # the names of those that cap the core clock

    def __init__(self, number: int) -> None:
        self.number, self.address, self.node = number, f"0000:{number + 3:02x}:00.0", f"renderD{128 + number}"
        self.hwmon = f"device/hwmon/hwmon{number + 2}"
        self.writes: list[Write] = []
        self.wakings: list[str] = []  # the paths that were used while it slept, and that need it awake
        self.is_asleep = False
        self.limits: dict[str, int] = {}  # of power and fans, by path
        self.power_w = self.average_w = 0.1 * self.full_w
        self.energy_j, self.idle_s, self.busy_share = 1000.0, 100.0, 0.0
        self._is_working, self._worked_s, self._counted_s = False, -math.inf, time.monotonic()
        self.files = self._identity() | self._files()

    @abstractmethod
    def _files(self) -> dict[str, File]: ...

    @abstractmethod
    def clocks(self) -> tuple[int, int]:
        """The core and memory clocks under load, in MHz."""

    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """All that the driver and the firmware remember, whether or not a file shows it."""

    def tuning(self) -> dict[str, Any]:
        """The settings that have nothing to do with a cap on the core clock."""
        return dict(self.limits)

    def _identity(self) -> dict[str, File]:
        vendor, chip = self.pci_id.lower().split(":")
        uevent = f"DRIVER={self.driver}\nPCI_CLASS=30000\nPCI_ID={self.pci_id}\nPCI_SLOT_NAME={self.address}"
        return {
            "dev": constant(f"226:{self.number}"),
            "uevent": constant(f"MAJOR=226\nMINOR={self.number}\nDEVNAME=dri/card{self.number}\nDEVTYPE=drm_minor"),
            "device/uevent": constant(uevent),
            "device/vendor": constant(f"0x{vendor}"),
            "device/device": constant(f"0x{chip}"),
            f"device/drm/card{self.number}/dev": constant(f"226:{self.number}"),
            f"device/drm/{self.node}/dev": constant(f"226:{128 + self.number}"),
            "device/power/runtime_status": sensor(lambda: "suspended" if self.is_asleep else "active", wakes=False),
        }

    def _limit(self, name: str, value: int) -> dict[str, File]:
        """A file in hwmon that takes any number."""
        path = f"{self.hwmon}/{name}"
        self.limits[path] = value
        return {path: File(lambda: self.limits[path], lambda text: self.limits.update({path: integer(text)}))}

    # Files.

    def _wake(self, path: str, is_write: bool) -> None:
        self.wakings.append(path)
        self.is_asleep = False

    def open_node(self) -> None:
        """Opening the render node resumes the card, as a write does."""
        if self.is_asleep:
            self._wake(self.node, is_write=True)

    def read(self, path: str) -> str:
        file = self.files[path]
        if self.is_asleep and file.wakes:
            self._wake(path, is_write=False)
        self._count()
        return f"{file.show()}\n"

    def write(self, path: str, text: str) -> None:
        store, error = self.files[path].store, 0
        try:
            if not store:
                raise refusal(errno.EACCES)
            if self.is_asleep:
                self._wake(path, is_write=True)
            store(text)
        except OSError as refused:
            error = refused.errno or errno.EIO
            raise
        finally:
            self.writes.append(Write(path, text.strip(), error, self.clocks()[0], self.tuning()))

    def state(self) -> dict[str, Any]:
        """Every setting, and the text of every file that is no sensor. Taking it wakes nothing."""
        texts = {path: str(file.show()) for path, file in self.files.items() if not file.is_sensor}
        return copy.deepcopy(texts | self.tuning() | self._settings())

    # Work.

    @property
    def is_resting(self) -> bool:
        return not self._is_working and time.monotonic() - self._worked_s > RESTS_AFTER_S

    def draw(self, power_w: float, is_working: bool) -> None:
        """From now on."""
        self._count()
        self.power_w, self._is_working = power_w, is_working
        self.is_asleep &= not is_working

    def sleep(self) -> None:
        self.draw(0, False)
        self.is_asleep = True

    def _count(self) -> None:
        now_s = time.monotonic()
        seconds, self._counted_s = now_s - self._counted_s, now_s
        weight = 1 - math.exp(-seconds / AVERAGED_S)
        self.energy_j += seconds * self.power_w
        self.average_w += weight * (self.power_w - self.average_w)
        self.busy_share += weight * (self._is_working - self.busy_share)
        if self._is_working:
            self._worked_s = now_s
        else:
            self.idle_s += seconds
