"""The frequent NVML calls twice over: through the cffi extension, and through pynvml where that is missing."""

from __future__ import annotations

import contextlib
import ctypes
import os
from typing import Any

import pynvml

from clfreq.gpu.base import Sample

POWER_INSTANT = 186


class PlainCalls:
    """Both classes raise pynvml's errors."""

    _SETTERS = {  # noqa: RUF012
        "lock_core": "nvmlDeviceSetGpuLockedClocks",
        "unlock_core": "nvmlDeviceResetGpuLockedClocks",
        "lock_memory": "nvmlDeviceSetMemoryLockedClocks",
        "unlock_memory": "nvmlDeviceResetMemoryLockedClocks",
        "set_application_clocks": "nvmlDeviceSetApplicationsClocks",
        "reset_application_clocks": "nvmlDeviceResetApplicationsClocks",
    }

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    def set(self, setter: str, *mhz: int) -> None:
        if not (function := getattr(pynvml, self._SETTERS[setter], None)):  # deprecated calls will leave pynvml
            raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
        function(self._handle, *mhz)

    def energy_mj(self) -> int:
        return int(pynvml.nvmlDeviceGetTotalEnergyConsumption(self._handle))

    def sample(self) -> Sample:
        return Sample(self._clock(pynvml.NVML_CLOCK_GRAPHICS), self._clock(pynvml.NVML_CLOCK_MEM), self._power_w())

    def _clock(self, kind: int) -> int | None:
        try:
            return int(pynvml.nvmlDeviceGetClockInfo(self._handle, kind))
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
                raise
            return None

    def _power_w(self) -> float | None:
        with contextlib.suppress(pynvml.NVMLError):
            field = pynvml.nvmlDeviceGetFieldValues(self._handle, [POWER_INSTANT])[0]
            if not field.nvmlReturn:
                return float(field.value.uiVal / 1e3)
        with contextlib.suppress(pynvml.NVMLError):
            return float(pynvml.nvmlDeviceGetPowerUsage(self._handle) / 1e3)
        return None


class FastCalls:
    """Raises ImportError where the extension was not built."""

    def __init__(self, handle: Any, library: str) -> None:
        from clfreq.gpu._fast import ffi, lib

        _check(lib.clfreq_bind(os.fsencode(library)))
        self._lib = lib
        self._device = ctypes.cast(handle, ctypes.c_void_p).value or 0
        self._sample = ffi.new("clfreq_sample *")
        self._energy = ffi.new("unsigned long long *")

    def set(self, setter: str, *mhz: int) -> None:
        _check(getattr(self._lib, f"clfreq_{setter}")(self._device, *mhz))

    def energy_mj(self) -> int:
        _check(self._lib.clfreq_read_energy(self._device, self._energy))
        return int(self._energy[0])

    def sample(self) -> Sample:
        _check(self._lib.clfreq_read_sample(self._device, self._sample))
        core, mem, power = self._sample.core_mhz, self._sample.mem_mhz, self._sample.power_mw
        return Sample(core if core >= 0 else None, mem if mem >= 0 else None, power / 1e3 if power >= 0 else None)


def _check(status: int) -> None:
    if status:
        raise pynvml.NVMLError(status)
