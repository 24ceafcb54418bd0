"""Which GPU an application's device is."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from clfreq.core.errors import ControlError
from clfreq.gpu.base import Gpu


@dataclass(frozen=True)
class Device:
    """An OpenCL or CUDA device's identity."""

    name: str
    uuid: str | None = None
    pci: str | None = None
    index: int = 0  # in its API's own order


def _digits(uuid: str) -> str:
    return uuid.strip().lower().removeprefix("gpu-").replace("-", "")


def pci_address(text: str) -> str | None:
    """In the form of ``Gpu.pci``, from that of lspci, sysfs or nvidia-smi."""
    found = re.fullmatch(r"(?:([0-9a-f]{4,8}):)?([0-9a-f]{2}):([0-9a-f]{2})(?:\.[0-7])?", text.strip().lower())
    return f"{int(found[1] or '0', 16):04x}:{found[2]}:{found[3]}" if found else None


def is_named(gpu: Gpu, name: str) -> bool:
    """By its UUID or its PCI address."""
    address = pci_address(name)
    return gpu.pci == address if address else _digits(gpu.uuid) == _digits(name)


def match(device: Device, gpus: Sequence[Gpu], forced: str | None = None) -> tuple[Gpu, str]:
    """The device's GPU, and what matched. A driver's order is no API's, so a real GPU is never matched by index."""
    if forced:
        for gpu in gpus:
            if is_named(gpu, forced):
                return gpu, "CLFREQ_GPU"
        listed = ", ".join((pci_address(forced) and gpu.pci) or gpu.uuid for gpu in gpus)
        raise ControlError(f"CLFREQ_GPU names {forced}, but this machine has {listed or 'no GPU'}")
    for gpu in gpus:
        if device.uuid and _digits(gpu.uuid) == _digits(device.uuid):
            return gpu, "uuid"
    for gpu in gpus:
        if device.pci and gpu.pci == device.pci:
            return gpu, "pci"
    if gpus and all(gpu.simulated for gpu in gpus):
        return gpus[device.index % len(gpus)], "simulation"
    raise ControlError(f"no GPU of this machine matches the device {device.name}")
