"""Which GPU an OpenCL device is, asked through ctypes so that any loader will do."""

from __future__ import annotations

import ctypes
import struct
from ctypes import byref, c_size_t, c_uint, c_uint64, c_void_p

from clfreq.gpu.matching import Device

_NAME, _EXTENSIONS, _UUID, _PCI_BUS_INFO = 0x102B, 0x1030, 0x106A, 0x410F
_NV_DOMAIN, _NV_BUS, _NV_SLOT = 0x400A, 0x4008, 0x4009
_AMD_TOPOLOGY, _AMD_TOPOLOGY_IS_PCI = 0x4037, 1
_ALL_TYPES = 0xFFFFFFFF
_MOST = 256  # platforms, or devices on one


def identify(loader: ctypes.CDLL, device_id: int, index: int = 0) -> Device:
    """``device_id`` is a ``cl_device_id`` of this loader, and ``index`` its place on its platform."""

    def ask(what: int) -> bytes:
        value, size = ctypes.create_string_buffer(1 << 16), c_size_t()
        failed = loader.clGetDeviceInfo(c_void_p(device_id), c_uint(what), c_size_t(len(value)), value, byref(size))
        return b"" if failed else value.raw[: size.value]

    extensions = ask(_EXTENSIONS).rstrip(b"\0").split()
    uuid = ask(_UUID).hex() if b"cl_khr_device_uuid" in extensions else None
    address = None
    if b"cl_khr_pci_bus_info" in extensions and len(info := ask(_PCI_BUS_INFO)) == 16:
        address = struct.unpack("4I", info)[:3]
    elif b"cl_nv_device_attribute_query" in extensions and len(info := ask(_NV_BUS) + ask(_NV_SLOT)) == 8:
        domain, bus, slot = struct.unpack("3I", ask(_NV_DOMAIN)[:4].ljust(4, b"\0") + info)
        address = domain, bus, slot >> 3  # the slot's low bits are the function
    elif b"cl_amd_device_attribute_query" in extensions and len(info := ask(_AMD_TOPOLOGY)) == 24:
        kind, bus, slot = struct.unpack("I17x2Bx", info)
        address = (0, bus, slot) if kind == _AMD_TOPOLOGY_IS_PCI else None  # it names no domain
    pci = "{:04x}:{:02x}:{:02x}".format(*address) if address else None
    return Device(ask(_NAME).rstrip(b"\0").decode(errors="replace"), uuid or None, pci, index)


def device_ids(loader: ctypes.CDLL) -> list[tuple[int, int]]:
    """Of every platform, each with its place there. This starts their drivers in the calling process."""
    platforms, ids, count = (c_void_p * _MOST)(), (c_void_p * _MOST)(), c_uint()
    found = []
    for platform in () if loader.clGetPlatformIDs(_MOST, platforms, byref(count)) else platforms[: count.value]:
        if not loader.clGetDeviceIDs(c_void_p(platform), c_uint64(_ALL_TYPES), _MOST, ids, byref(count)):
            found += [(device_id or 0, index) for index, device_id in enumerate(ids[: count.value])]
    return found


def devices(loader: ctypes.CDLL) -> list[Device]:
    return [identify(loader, *listed) for listed in device_ids(loader)]
