"""Which GPU an application's device is."""

from __future__ import annotations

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


def match(device: Device, gpus: Sequence[Gpu], forced: str | None = None) -> tuple[Gpu, str]:
    """The device's GPU, and what matched. NVML's order is neither API's, so a real GPU is never matched by index."""
    if forced:
        for gpu in gpus:
            if _digits(gpu.uuid) == _digits(forced):
                return gpu, "CLFREQ_GPU"
        raise ControlError(f"CLFREQ_GPU names {forced}, but NVML lists {', '.join(g.uuid for g in gpus) or 'no GPU'}")
    for gpu in gpus:
        if device.uuid and _digits(gpu.uuid) == _digits(device.uuid):
            return gpu, "uuid"
    for gpu in gpus:
        if device.pci and gpu.pci == device.pci:
            return gpu, "pci"
    if gpus and gpus[0].simulated:
        return gpus[device.index % len(gpus)], "simulation"
    raise ControlError(f"no GPU that NVML lists matches the device {device.name}")
