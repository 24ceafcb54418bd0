"""What clfreq needs of a GPU, whoever makes it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from clfreq.core.clocks import Clocks, ClockTable
from clfreq.core.errors import ControlError


class GpuError(ControlError):
    """``kind`` is unsupported, permission, invalid, lost or failed. Only the last two may have changed something."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class Sample(NamedTuple):
    core_mhz: int | None
    mem_mhz: int | None
    power_w: float | None


@dataclass(frozen=True)
class Capabilities:
    """A GPU as it was when this was first asked for."""

    table: ClockTable
    memory_is_fixed: bool  # False where only trying tells
    ceiling: Clocks | None  # the clocks to which a site has lowered the GPU
    default_core_mhz: int | None  # at which the GPU may rest without having boosted


class Gpu(Protocol):
    """Queries answer None where the GPU does not support them. Any call may raise GpuError."""

    uuid: str
    name: str
    pci: str | None  # domain:bus:device in hexadecimal, as in 0000:3b:00
    simulated: bool
    device_file: Path | None  # a job that may use the GPU can open this

    @property
    def capabilities(self) -> Capabilities: ...
    @property
    def table(self) -> ClockTable: ...
    @property
    def memory_is_fixed(self) -> bool: ...
    def is_partitioned(self) -> bool: ...
    def sample(self) -> Sample: ...
    def energy_j(self) -> float | None: ...
    def memory_utilisation(self) -> float | None: ...  # from 0 to 1
    def computing_pids(self) -> list[int]: ...
    def application_clocks(self, default: bool = False) -> Clocks | None: ...
    def auto_boost(self) -> bool | None: ...
    def lock_core(self, low_mhz: int, high_mhz: int) -> None: ...
    def unlock_core(self) -> None: ...
    def lock_memory(self, mem_mhz: int) -> None: ...
    def unlock_memory(self) -> None: ...
    def set_application_clocks(self, clocks: Clocks) -> None: ...
    def set_auto_boost(self, enabled: bool) -> None: ...


@dataclass(frozen=True)
class Device:
    """An OpenCL device's identity."""

    name: str
    uuid: str | None = None
    pci: str | None = None
    index: int = 0  # on its platform


def _digits(uuid: str) -> str:
    return uuid.strip().lower().removeprefix("gpu-").replace("-", "")


def match(device: Device, gpus: Sequence[Gpu], forced: str | None = None) -> tuple[Gpu, str]:
    """The device's GPU, and what matched. NVML's order is not OpenCL's, so a real GPU is never matched by index."""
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
    raise ControlError(f"no GPU that NVML lists matches the OpenCL device {device.name}")
