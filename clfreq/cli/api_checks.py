"""Whether programs can reach the GPUs through OpenCL and through CUDA. One of the two is enough."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import TypeVar

import msgspec

from clfreq.cli.check import PIP, Check
from clfreq.core.errors import ControlError
from clfreq.gpu import Device, Gpu, cuda, match, opencl
from clfreq.system import spawn
from clfreq.taps import routes

DRIVERS_S = 60
_GET_A_DRIVER = {
    "nvidia": "sudo mkdir -p /etc/OpenCL/vendors"
    " && echo libnvidia-opencl.so.1 | sudo tee /etc/OpenCL/vendors/nvidia.icd",
    "amd": "sudo apt install rocm-opencl-icd  # or mesa-opencl-icd, with RUSTICL_ENABLE=radeonsi",
    "intel": "sudo apt install intel-opencl-icd",
}
_MPS = "MPS is on: its clients share a GPU's one clock, and what is measured of one includes the others' work"
Answer = TypeVar("Answer")


class _Crashed(Exception):
    pass


class _Loader(msgspec.Struct):
    path: str | None
    devices: list[Device]


class _Cuda(msgspec.Struct):
    driver: cuda.Driver | None


def _loader() -> _Loader:
    found: list[Device] = []
    if loader := routes.system_loader():
        found = opencl.devices(ctypes.CDLL(loader))
    if not found:
        with contextlib.suppress(ImportError):  # its wheel brings a loader
            found = opencl.devices(ctypes.CDLL(importlib.import_module("pyopencl._cl").__file__))
            loader = "the one in pyopencl" if found or not loader else loader
    return _Loader(loader, found)


def main() -> None:
    """In a process of its own, since a broken driver can crash or hang. Its last line is the answer."""
    answer = _Cuda(cuda.driver()) if sys.argv[1] == "cuda" else _loader()
    print("\n" + msgspec.json.encode(answer).decode())


def _ask(api: str, kind: type[Answer]) -> Answer:
    try:
        done = subprocess.run([*spawn.command(__name__), api], capture_output=True, timeout=DRIVERS_S)
        return msgspec.json.decode(done.stdout.splitlines()[-1], type=kind)
    except (subprocess.TimeoutExpired, ValueError, IndexError):
        raise _Crashed from None


def _matches(name: str, devices: Sequence[Device], gpus: list[Gpu], mend: str) -> list[Check]:
    forced, matches, cause = os.environ.get("CLFREQ_GPU", "").strip(), [], ""
    for device in devices if gpus else ():
        try:
            gpu, by = match(device, gpus, forced)
            mig = " (a MIG instance)" * (gpu.vendor == "nvidia" and gpu.is_partitioned())
            matches.append(Check(name, "ok", f"{device.name}{mig} is {gpu.uuid}, by {by}"))
        except ControlError as error:  # a CPU device beside the GPUs is no fault
            cause = str(error)
    return matches or [Check(name, "fail", cause, "unset CLFREQ_GPU" if forced else mend)] * bool(gpus)


def _opencl(gpus: list[Gpu], is_needed: bool) -> Iterator[Check]:
    def lack(check: Check) -> Check:
        return check if is_needed else check._replace(status="note", detail=f"{check.detail}; CUDA does without")

    try:
        loader = _ask("opencl", _Loader)
    except _Crashed:
        mend = "grep . /etc/OpenCL/vendors/*.icd  # then remove the broken driver's file"
        yield Check("devices", "fail", "an OpenCL driver crashed or hung as its devices were listed", mend)
        return
    if not loader.path:
        yield lack(Check("loader", "fail", f"there is no {routes.LOADER}", "sudo apt install ocl-icd-libopencl1"))
        return
    yield Check("loader", "ok", loader.path)
    mend = _GET_A_DRIVER[gpus[0].vendor] if gpus and not gpus[0].simulated else f"{PIP} 'pyopencl[pocl]'"
    if not loader.devices:
        yield lack(Check("devices", "fail", "OpenCL lists no device", mend))
        return
    yield Check("devices", "ok", "OpenCL lists " + ", ".join(device.name for device in loader.devices))
    for check in _matches("match", loader.devices, gpus, mend):
        yield lack(check) if check.status == "fail" else check


def _cuda(gpus: list[Gpu]) -> Iterator[Check]:
    """Where it is absent, it is OpenCL's checks that fail if that is absent too."""
    try:
        driver = _ask("cuda", _Cuda).driver
    except _Crashed:
        yield Check("cuda", "fail", "CUDA's driver crashed or hung as its devices were listed", "nvidia-smi")
        return
    if not driver:
        yield Check("cuda", "note", f"there is no driver ({cuda.LIBRARY}), so CUDA programs cannot run")
    elif driver.error:
        mend = "sudo modprobe nvidia-uvm || sudo reboot"
        if "MPS" in driver.error:
            mend = "echo get_server_list | nvidia-cuda-mps-control"
        yield Check("cuda", "fail", f"the driver for CUDA {driver.version} does not start: {driver.error}", mend)
    elif not driver.devices:
        unhide = "unset CUDA_VISIBLE_DEVICES" if "CUDA_VISIBLE_DEVICES" in os.environ else None
        yield Check("cuda", "note", f"the driver for CUDA {driver.version} lists no device", unhide)
    else:
        names = ", ".join(device.name for device in driver.devices)
        yield Check("cuda", "ok", f"the driver for CUDA {driver.version} lists {names}")
        yield from _matches("cuda match", driver.devices, gpus, "nvidia-smi -L")
        if driver.is_under_mps:
            yield Check("mps", "note", _MPS)


def examine(gpus: list[Gpu]) -> list[Check]:
    of_cuda = list(_cuda(gpus))
    has_cuda = of_cuda[0].status == "ok"
    return [*of_cuda, *_opencl(gpus, is_needed=not has_cuda)]
