"""One interface to GPUs, and a back end for each vendor.

``base`` is the interface: a ``Gpu``, which anyone may read, and its ``Setter``, with which the keeper applies clocks
and restores a snapshot. NVIDIA's back end is ``nvidia``, ``nvidia_setter`` and ``nvidia_counters``, over the binding in
``nvml``; ``simulated`` stands in for the library under that binding. ``amd`` and ``intel`` share ``sysfs``,
``sysfs_gpu``, ``sysfs_setter`` and ``drm_clients``. ``readback`` notices a driver that ignores a setting. ``opencl``,
``cuda`` and ``matching`` find the GPU behind an application's device, and ``catalog`` describes GPUs that are not in
this machine.
"""

from __future__ import annotations

import os

from clfreq.core.clocks import ClockTable
from clfreq.core.errors import ControlError, InputError
from clfreq.gpu.base import (
    Capabilities,
    ErrorKind,
    Gpu,
    GpuError,
    Overruled,
    ReadSnapshot,
    Sample,
    Setter,
    Snapshot,
    Utilisation,
)
from clfreq.gpu.matching import Device, is_named, match
from clfreq.gpu.opencl import identify
from clfreq.system.folders import simulated_cards, simulated_gpus, state_dir

__all__ = [
    "Capabilities",
    "Device",
    "ErrorKind",
    "Gpu",
    "GpuError",
    "Overruled",
    "Sample",
    "Setter",
    "Snapshot",
    "Utilisation",
    "close_gpus",
    "identify",
    "is_named",
    "local_table",
    "match",
    "open_gpus",
    "open_nvidia_gpus",
]


def open_gpus(journal: ReadSnapshot = lambda uuid: None) -> list[Gpu]:
    """Of every vendor, NVIDIA's first. Raises ControlError where NVML fails and there is no other GPU.

    ``journal`` tells a card's own settings from those that a keeper has made.
    """
    cards = _open_cards(journal)
    try:
        return [*open_nvidia_gpus(), *cards]
    except ControlError:
        if not cards:
            raise
        return cards


def _open_cards(journal: ReadSnapshot) -> list[Gpu]:
    """A simulation of either kind hides every real GPU."""
    from clfreq.gpu import sysfs

    stand_in = simulated_cards()
    if not (cards := sysfs.cards(stand_in) if stand_in or not simulated_gpus() else []):
        return []
    from clfreq.gpu.amd import AmdGpu
    from clfreq.gpu.intel import IntelGpu

    back_ends: dict[str, type[AmdGpu | IntelGpu]] = {
        "amdgpu": AmdGpu,
        "radeon": AmdGpu,
        "i915": IntelGpu,
        "xe": IntelGpu,
    }
    return [back_ends[card.driver](card, journal) for card in cards if card.driver in back_ends]


def open_nvidia_gpus() -> list[Gpu]:
    """Those of the library that ``CLFREQ_NVML`` names. Raises ControlError."""
    from clfreq.gpu.nvidia import open_gpus as open_nvidia

    if names := simulated_gpus():
        from clfreq.gpu.simulated import LIBRARY, Simulation

        os.environ["_CLFREQ_SIMULATION"] = str(Simulation(names, state_dir()).path)
        return [*open_nvidia(str(LIBRARY), state_dir())]
    library = os.environ.get("CLFREQ_NVML", "").strip()
    if not library and (cards := simulated_cards()):
        raise ControlError(f"CLFREQ_SYSFS names {cards}, which holds no card of amdgpu, i915 or xe")
    return [*open_nvidia(library or "libnvidia-ml.so.1")]


def close_gpus() -> None:
    """Lets go of the driver after ``open_gpus``, even one that failed. Its GPUs must not be used again."""
    from clfreq.gpu import nvml

    nvml.stop()


def local_table() -> ClockTable:
    """The clocks of the GPU in this machine: the one that ``CLFREQ_GPU`` names, else the first."""
    try:
        gpus = open_gpus()
        if not gpus:
            raise ControlError("no driver lists a GPU")
        return match(Device("", gpus[0].uuid), gpus, os.environ.get("CLFREQ_GPU"))[0].table
    except ControlError as error:
        raise InputError(f"name a GPU with --gpu, since none was found here: {error}") from None
