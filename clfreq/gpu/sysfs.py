"""Cards' files below ``/sys/class/drm``. Most of them wake a sleeping card when read, and ``cards`` reads none such."""

from __future__ import annotations

import errno
import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from clfreq.gpu.base import ErrorKind, GpuError

DRM = Path("/sys/class/drm")
MOST_BYTES = 1 << 16  # the kernel gives a page at most
_KINDS = {
    errno.EACCES: ErrorKind.PERMISSION,
    errno.EROFS: ErrorKind.PERMISSION,
    errno.EINVAL: ErrorKind.INVALID,
    errno.ENOENT: ErrorKind.UNSUPPORTED,
    errno.EOPNOTSUPP: ErrorKind.UNSUPPORTED,
    errno.ENODEV: ErrorKind.LOST,
}


def _failure(what: str, error: OSError) -> GpuError:
    return GpuError(_KINDS.get(error.errno or 0, ErrorKind.FAILED), f"cannot {what}: {error.strerror}")


def read(path: Path) -> str:
    """Raises GpuError. amdgpu pads some files with zero bytes, which are dropped."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            return (file.read(MOST_BYTES) or b"").decode(errors="replace").replace("\0", "").strip()
    except OSError as error:
        raise _failure(f"read {path}", error) from None


def read_if_there(path: Path) -> str:
    try:
        return read(path)
    except GpuError:
        return ""


def odd(path: Path, text: str, wanted: str) -> GpuError:
    return GpuError(ErrorKind.FAILED, f"{path} holds {text[:30]!r}, not {wanted}" if text else f"{path} is empty")


def number(path: Path) -> int:
    if not re.fullmatch("[0-9]{1,20}", text := read(path)):
        raise odd(path, text, "a number")
    return int(text)


def write(path: Path, text: str) -> None:
    """In one call, which is how a driver takes a command. Raises GpuError."""
    try:
        fd = os.open(path, os.O_WRONLY | os.O_TRUNC | os.O_NONBLOCK)
        try:
            os.write(fd, f"{text}\n".encode())
        finally:
            os.close(fd)
    except OSError as error:
        raise _failure(f"write {text!r} to {path}", error) from None


@dataclass(frozen=True)
class Card:
    folder: Path
    driver: str
    address: str  # on the PCI bus, as in 0000:03:00.0
    chip: str  # its PCI device ID, as in 744C
    simulated: bool

    @cached_property
    def device(self) -> Path:
        return self.folder / "device"

    @cached_property
    def hwmon(self) -> Path:
        """The folder of the whole card's sensors, which need not exist."""
        folders = sorted(self.device.glob("hwmon/hwmon*"))
        whole = (folder for folder in folders if read_if_there(folder / "name") in (self.driver, ""))
        return next(whole, self.device / "hwmon")

    @cached_property
    def node(self) -> str:
        """The name, in /dev/dri, of the device file through which programs compute on it."""
        return min((path.name for path in self.device.glob("drm/renderD*")), default=self.folder.name)

    def is_asleep(self) -> bool:
        return read_if_there(self.device / "power/runtime_status") in ("suspended", "suspending")

    def may_sleep(self) -> bool:
        is_managed = read_if_there(self.device / "power/runtime_status") not in ("", "unsupported")
        return is_managed and read_if_there(self.device / "power/control") != "on"

    def reading(self, path: Path) -> int | None:
        """A sensor's. None if it is absent or gives no number, as while the card is being reset."""
        try:
            return number(path)
        except GpuError:
            if not os.path.exists(self.device / "uevent"):
                raise GpuError(ErrorKind.LOST, f"the GPU at {self.address} has gone") from None
            return None


def cards(stand_in: Path | None) -> list[Card]:
    """Those on the PCI bus, of any driver, by address. The folder also holds connectors and parts of cards."""
    found = {}
    for folder in (stand_in or DRM).glob("card*"):
        if not re.fullmatch("card[0-9]+", folder.name):
            continue
        facts = dict(re.findall(r"^(\w+)=(\S+)", read_if_there(folder / "device/uevent"), re.MULTILINE))
        address, chip = facts.get("PCI_SLOT_NAME", "").lower(), facts.get("PCI_ID", "").partition(":")[2]
        if re.fullmatch(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]", address):
            found[address] = Card(folder, facts.get("DRIVER", ""), address, chip, stand_in is not None)
    return [found[address] for address in sorted(found)]
