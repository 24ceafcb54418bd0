"""A thin binding of NVIDIA's NVML. Its errors are translated here and nowhere else."""

from __future__ import annotations

import contextlib
import ctypes
import time
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import pynvml

from clfreq.core.clocks import Clocks
from clfreq.core.errors import ControlError
from clfreq.gpu.base import ErrorKind, GpuError, Sample
from clfreq.gpu.nvml_calls import FastCalls, PlainCalls

T = TypeVar("T")

ARCHITECTURES = dict(enumerate("kepler maxwell pascal volta turing ampere ada hopper blackwell".split(), start=2))
_ERRORS = {
    2: (ErrorKind.INVALID, "invalid argument"),
    3: (ErrorKind.UNSUPPORTED, "not supported"),
    4: (ErrorKind.PERMISSION, "no permission"),
    9: (ErrorKind.FAILED, "the driver is not loaded"),
    13: (ErrorKind.UNSUPPORTED, "not in this library"),
    15: (ErrorKind.LOST, "the GPU is lost"),
    17: (ErrorKind.FAILED, "the operating system blocks access to the GPU"),
    18: (ErrorKind.FAILED, "the library does not match the driver"),
    26: (ErrorKind.UNSUPPORTED, "deprecated"),
    999: (ErrorKind.FAILED, "the driver's unknown error"),
}


def _call(what: str, function: Callable[..., T], *arguments: object) -> T:
    try:
        return function(*arguments)
    except pynvml.NVMLError as error:
        kind, cause = _ERRORS.get(error.value, (ErrorKind.FAILED, f"NVML error {error.value}"))
        raise GpuError(kind, f"cannot {what}: {cause}") from None
    except pynvml.NVMLLibraryMismatchError:  # an older driver lacks the call's newest version
        raise GpuError(ErrorKind.UNSUPPORTED, f"cannot {what}: not in this library") from None


def start(library: str) -> int:
    """Loads the library, and returns how many GPUs it lists."""
    warnings.filterwarnings("ignore", message="nvmlDevice.* is deprecated")
    try:
        pynvml.nvmlLib = ctypes.CDLL(library)
    except OSError as error:
        raise ControlError(f"cannot load NVML ({error})") from None
    pynvml._nvmlGetFunctionPointer_cache.clear()
    _call("start NVML", pynvml.nvmlInit)
    return int(_call("count the GPUs", pynvml.nvmlDeviceGetCount))


def stop() -> None:
    """Undoes one ``start``, if there was one. After the last, every device is void and the driver can be unloaded."""
    with contextlib.suppress(pynvml.NVMLError):
        if pynvml.nvmlLib:
            pynvml.nvmlShutdown()


class NvmlDevice:
    """Queries answer None unless the GPU answers them or is lost. Setters raise GpuError for any failure."""

    def __init__(self, library: str, index: int) -> None:
        self.handle = _call("open a GPU", pynvml.nvmlDeviceGetHandleByIndex, index)
        self.uuid: str = _call("identify a GPU", pynvml.nvmlDeviceGetUUID, self.handle)
        self.name: str = self.query("GetName") or "NVIDIA GPU"
        self.calls: FastCalls | PlainCalls = PlainCalls(self.handle)
        with contextlib.suppress(ImportError, pynvml.NVMLError):
            self.calls = FastCalls(self.handle, library)

    def _optional(self, function: Callable[..., T], *arguments: object) -> T | None:
        try:
            return _call(f"read {self.uuid}", function, *arguments)
        except GpuError as error:
            if error.kind is ErrorKind.LOST:
                raise
            return None

    def query(self, name: str, *arguments: object) -> Any:
        """``name`` is NVML's, without ``nvmlDevice``."""
        function = getattr(pynvml, f"nvmlDevice{name}", None)  # deprecated calls will leave pynvml too
        return self._optional(function, self.handle, *arguments) if function else None

    def _clocks(self, query: str) -> Clocks | None:
        core, mem = self.query(query, pynvml.NVML_CLOCK_GRAPHICS), self.query(query, pynvml.NVML_CLOCK_MEM)
        return Clocks(core, mem) if core and mem else None

    def max_clocks(self) -> Clocks | None:
        return self._clocks("GetMaxClockInfo")

    def application_clocks(self) -> Clocks | None:
        return self._clocks("GetApplicationsClock")

    def default_application_clocks(self) -> Clocks | None:
        return self._clocks("GetDefaultApplicationsClock")

    def anyone_may_set_application_clocks(self) -> bool:
        is_restricted = self.query("GetAPIRestriction", pynvml.NVML_RESTRICTED_API_SET_APPLICATION_CLOCKS)
        return is_restricted is not None and not is_restricted

    def auto_boost(self) -> bool | None:
        state = self.query("GetAutoBoostedClocksEnabled")
        return None if state is None else bool(state[0])

    def sample(self) -> Sample:
        return _call(f"read {self.name}", self.calls.sample)

    def energy_mj(self) -> int | None:
        return self._optional(self.calls.energy_mj)

    def busy_percents(self, within_s: float) -> list[tuple[int, int]] | None:
        """Samples of a PID and its use of the cores. None where the GPU cannot say."""
        try:
            samples = pynvml.nvmlDeviceGetProcessUtilization(self.handle, int((time.time() - within_s) * 1e6))
        except pynvml.NVMLError as error:
            return [] if error.value == pynvml.NVML_ERROR_NOT_FOUND else None
        return [(sample.pid, sample.smUtil) for sample in samples]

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

    def reset_application_clocks(self) -> None:
        self._set("reset_application_clocks")

    def set_auto_boost(self, enabled: bool) -> None:
        _call(f"set auto-boost of {self.name}", pynvml.nvmlDeviceSetAutoBoostedClocksEnabled, self.handle, enabled)
