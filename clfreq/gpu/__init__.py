"""One interface to GPUs, and a back end for each vendor.

``base`` is the interface: a ``Gpu``, which anyone may read, and its ``Setter``, with which the keeper applies clocks
and restores a snapshot. NVIDIA's back end is ``nvidia``, ``nvidia_setter`` and ``nvidia_counters``, over the binding in
``nvml``; ``simulated`` stands in for the library under that binding. ``readback`` notices a driver that ignores a
setting. ``opencl``, ``cuda`` and ``matching`` find the GPU behind an application's device, and ``catalog`` describes
GPUs that are not in this machine.
"""

from __future__ import annotations

import os

from clfreq.core.clocks import ClockTable
from clfreq.core.errors import ControlError, InputError
from clfreq.gpu.base import Capabilities, ErrorKind, Gpu, GpuError, Sample, Setter, Snapshot, Utilisation
from clfreq.gpu.matching import Device, match
from clfreq.gpu.opencl import identify
from clfreq.system.folders import simulated_gpus, state_dir

__all__ = [
    "Capabilities",
    "Device",
    "ErrorKind",
    "Gpu",
    "GpuError",
    "Sample",
    "Setter",
    "Snapshot",
    "Utilisation",
    "close_gpus",
    "identify",
    "local_table",
    "match",
    "open_gpus",
]


def open_gpus() -> list[Gpu]:
    """The GPUs of the library that ``CLFREQ_NVML`` names. Raises ControlError where there is none to be had."""
    from clfreq.gpu.nvidia import open_gpus as open_nvidia

    if names := simulated_gpus():
        from clfreq.gpu.simulated import LIBRARY, Simulation

        os.environ["_CLFREQ_SIMULATION"] = str(Simulation(names, state_dir()).path)
        return [*open_nvidia(str(LIBRARY), state_dir())]
    return [*open_nvidia(os.environ.get("CLFREQ_NVML", "").strip() or "libnvidia-ml.so.1")]


def close_gpus() -> None:
    """Lets go of the driver after ``open_gpus``, even one that failed. Its GPUs must not be used again."""
    from clfreq.gpu import nvml

    nvml.stop()


def local_table() -> ClockTable:
    """The clocks of the GPU in this machine: the one that ``CLFREQ_GPU`` names, else the first."""
    try:
        gpus = open_gpus()
        if not gpus:
            raise ControlError("NVML lists no GPU")
        return match(Device("", gpus[0].uuid), gpus, os.environ.get("CLFREQ_GPU"))[0].table
    except ControlError as error:
        raise InputError(f"name a GPU with --gpu, since none was found here: {error}") from None
