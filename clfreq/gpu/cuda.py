"""What CUDA's driver says of itself and its devices. Asking starts CUDA in the calling process."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_char_p, c_int
from dataclasses import dataclass

from clfreq.gpu.matching import Device

LIBRARY = "libcuda.so.1"
_PCI_DOMAIN, _PCI_BUS, _PCI_DEVICE, _MPS_ENABLED = 50, 33, 34, 133
_STUB_LIBRARY, _NO_DEVICE = 34, 100


@dataclass(frozen=True)
class Driver:
    version: str
    devices: tuple[Device, ...] = ()
    error: str | None = None  # why it did not start, if not for want of a device
    is_under_mps: bool = False  # which drivers before CUDA 12.3 do not tell


def _attribute(library: ctypes.CDLL, device: c_int, which: int) -> int | None:
    value = c_int()
    return None if library.cuDeviceGetAttribute(byref(value), which, device) else value.value


def _identify(library: ctypes.CDLL, device: c_int, index: int) -> Device:
    """For a MIG instance, ``cuDeviceGetUuid`` gives the whole GPU's, and its second version the instance's own."""
    name, uuid = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    library.cuDeviceGetName(name, len(name) - 1, device)
    get_uuid = getattr(library, "cuDeviceGetUuid", None) or library.cuDeviceGetUuid_v2
    has_uuid = not get_uuid(uuid, device)
    domain, bus, slot = (_attribute(library, device, part) for part in (_PCI_DOMAIN, _PCI_BUS, _PCI_DEVICE))
    pci = None if None in (domain, bus, slot) else f"{domain:04x}:{bus:02x}:{slot:02x}"
    return Device(name.value.decode(errors="replace"), uuid.raw.hex() if has_uuid else None, pci, index)


def _error_name(library: ctypes.CDLL, status: int) -> str:
    name = c_char_p()
    library.cuGetErrorName(status, byref(name))
    return name.value.decode(errors="replace") if name.value else f"error {status}"


def driver() -> Driver | None:
    """None where there is none, or only the toolkit's stub."""
    try:
        library = ctypes.CDLL(LIBRARY)
    except OSError:
        return None
    number, count = c_int(), c_int()
    library.cuDriverGetVersion(byref(number))
    version = f"{number.value // 1000}.{number.value % 1000 // 10}"
    status = library.cuInit(0) or library.cuDeviceGetCount(byref(count))
    if status == _STUB_LIBRARY:
        return None
    if status:
        return Driver(version, error=None if status == _NO_DEVICE else _error_name(library, status))
    handles = [c_int() for _ in range(count.value)]
    for index, handle in enumerate(handles):
        library.cuDeviceGet(byref(handle), index)
    devices = tuple(_identify(library, handle, index) for index, handle in enumerate(handles))
    return Driver(version, devices, is_under_mps=any(_attribute(library, one, _MPS_ENABLED) for one in handles))
