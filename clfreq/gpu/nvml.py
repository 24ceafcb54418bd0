"""NVIDIA GPUs, through NVML. Its errors are translated here and nowhere else."""

from __future__ import annotations

import contextlib
import ctypes
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import pynvml

from clfreq.core.clocks import Clocks, ClockTable
from clfreq.core.errors import ControlError
from clfreq.gpu.base import Capabilities, GpuError, Sample
from clfreq.gpu.calls import FastCalls, PlainCalls

T = TypeVar("T")

ARCHITECTURES = dict(enumerate("kepler maxwell pascal volta turing ampere ada hopper blackwell".split(), start=2))
CORE_STEP_MHZ = 15  # from Turing on
_ERRORS = {
    2: ("invalid", "invalid argument"),
    3: ("unsupported", "not supported"),
    4: ("permission", "no permission"),
    9: ("failed", "the driver is not loaded"),
    13: ("unsupported", "not in this library"),
    15: ("lost", "the GPU is lost"),
    18: ("failed", "the library does not match the driver"),
    26: ("unsupported", "deprecated"),
}


def _call(what: str, function: Callable[..., T], *arguments: object) -> T:
    try:
        return function(*arguments)
    except pynvml.NVMLError as error:
        kind, cause = _ERRORS.get(error.value, ("failed", f"NVML error {error.value}"))
        raise GpuError(kind, f"cannot {what}: {cause}") from None
    except pynvml.NVMLLibraryMismatchError:  # an older driver lacks the call's newest version
        raise GpuError("unsupported", f"cannot {what}: not in this library") from None


class NvmlGpu:
    def __init__(self, handle: Any, library: str, simulation: Path | None) -> None:
        self._handle = handle
        self.uuid: str = _call("identify a GPU", pynvml.nvmlDeviceGetUUID, handle)
        self.name: str = self._query("GetName") or "NVIDIA GPU"
        pci, minor = self._query("GetPciInfo"), self._query("GetMinorNumber")
        self.pci = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}" if pci else None
        self.simulated = simulation is not None
        self.device_file = None if minor is None else (simulation or Path("/dev")) / f"nvidia{minor}"
        self.calls: FastCalls | PlainCalls = PlainCalls(handle)
        with contextlib.suppress(ImportError, pynvml.NVMLError):
            self.calls = FastCalls(handle, library)

    def _optional(self, function: Callable[..., T], *arguments: object) -> T | None:
        try:
            return _call(f"read {self.uuid}", function, *arguments)
        except GpuError as error:
            if error.kind == "lost":
                raise
            return None

    def _query(self, name: str, *arguments: object) -> Any:
        function = getattr(pynvml, f"nvmlDevice{name}", None)  # deprecated calls will leave pynvml too
        return self._optional(function, self._handle, *arguments) if function else None

    def _pair(self, query: str) -> Clocks | None:
        core, mem = self._query(query, pynvml.NVML_CLOCK_GRAPHICS), self._query(query, pynvml.NVML_CLOCK_MEM)
        return Clocks(core, mem) if core and mem else None

    @cached_property
    def table(self) -> ClockTable:
        """Stock is the top pair here. What a busy GPU really reaches is for the governor to find."""
        memories = self._query("GetSupportedMemoryClocks") or []
        cores = {mem: listed for mem in memories if (listed := self._query("GetSupportedGraphicsClocks", mem))}
        if not cores and (top := self._pair("GetMaxClockInfo")):
            # Such a driver may still take locks, which it rounds to clocks of its own.
            cores = {top.mem_mhz: range(top.core_mhz, top.core_mhz // 4, -CORE_STEP_MHZ)}
        if not cores:
            raise GpuError("unsupported", f"{self.name} lists no clocks that can be set")
        limit_mw = self._query("GetEnforcedPowerLimit")
        return replace(
            ClockTable.of(self.name, ARCHITECTURES.get(self._query("GetArchitecture"), ""), cores),
            fp32_lanes=self._query("GetNumGpuCores") or None,
            bus_bits=self._query("GetMemoryBusWidth") or None,
            power_limit_w=limit_mw / 1e3 if limit_mw else None,
        )

    @property
    def memory_is_fixed(self) -> bool:
        """Volta and Turing have no memory lock, and Hopper's needs a driver reload. On others, trying tells."""
        return len(self.table.cores) == 1 or self.table.architecture in ("volta", "turing", "hopper")

    @cached_property
    def capabilities(self) -> Capabilities:
        found, default = self.application_clocks(), self.application_clocks(default=True)
        is_lowered = found and default and (found.core_mhz < default.core_mhz or found.mem_mhz < default.mem_mhz)
        return Capabilities(
            self.table,
            self.memory_is_fixed,
            ceiling=found if is_lowered else None,
            default_core_mhz=found.core_mhz if found else None,
        )

    def is_partitioned(self) -> bool:
        return bool((self._query("GetMigMode") or [0])[0])

    def sample(self) -> Sample:
        return _call(f"read {self.name}", self.calls.sample)

    def energy_j(self) -> float | None:
        energy_mj = self._optional(self.calls.energy_mj)
        return None if energy_mj is None else energy_mj / 1e3

    def memory_utilisation(self) -> float | None:
        """The share of the time in which device memory was read or written. It moves in whole percents, and lags."""
        rates = self._query("GetUtilizationRates")
        return None if rates is None else float(rates.memory / 100)

    def computing_pids(self) -> list[int]:
        """Processes that computed in the last two seconds, by the host's PIDs. NVML also lists idle contexts."""
        listed = [process.pid for process in self._query("GetComputeRunningProcesses") or []]
        if not listed:
            return []
        try:
            samples = pynvml.nvmlDeviceGetProcessUtilization(self._handle, int((time.time() - 2) * 1e6))
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_NOT_FOUND:
                return []
            whole = self._query("GetUtilizationRates")  # it cannot say who is busy, so any of them may be
            return listed if whole is None or whole.gpu else []
        return sorted({sample.pid for sample in samples if sample.smUtil}.intersection(listed))

    def application_clocks(self, default: bool = False) -> Clocks | None:
        return self._pair("GetDefaultApplicationsClock" if default else "GetApplicationsClock")

    def auto_boost(self) -> bool | None:
        state = self._query("GetAutoBoostedClocksEnabled")
        return None if state is None else bool(state[0])

    def _set(self, setter: str, *mhz: int) -> None:
        _call(f"set the clocks of {self.name}", self.calls.set, setter, *mhz)

    def lock_core(self, low_mhz: int, high_mhz: int) -> None:
        self._set("lock_core", low_mhz, high_mhz)

    def unlock_core(self) -> None:
        self._set("unlock_core")

    def lock_memory(self, mem_mhz: int) -> None:
        self._set("lock_memory", mem_mhz, mem_mhz)

    def unlock_memory(self) -> None:
        self._set("unlock_memory")

    def set_application_clocks(self, clocks: Clocks) -> None:
        self._set("set_application_clocks", clocks.mem_mhz, clocks.core_mhz)

    def set_auto_boost(self, enabled: bool) -> None:
        _call(f"set auto-boost of {self.name}", pynvml.nvmlDeviceSetAutoBoostedClocksEnabled, self._handle, enabled)


def open_library(library: str, simulation: Path | None = None) -> list[NvmlGpu]:
    """The GPUs that answer. One that is lost, or that this job may not see, is left out."""
    warnings.filterwarnings("ignore", message="nvmlDevice.* is deprecated")
    try:
        pynvml.nvmlLib = ctypes.CDLL(library)
    except OSError as error:
        raise ControlError(f"cannot load NVML ({error})") from None
    pynvml._nvmlGetFunctionPointer_cache.clear()
    _call("start NVML", pynvml.nvmlInit)
    gpus, lost = [], None
    for index in range(_call("count the GPUs", pynvml.nvmlDeviceGetCount)):
        try:
            gpus.append(NvmlGpu(_call("open a GPU", pynvml.nvmlDeviceGetHandleByIndex, index), library, simulation))
        except GpuError as error:
            lost = error
    if lost and not gpus:
        raise lost
    return gpus
