"""NVIDIA's GPUs, behind the interface of ``base``."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from pathlib import Path

from clfreq.core.clocks import ClockTable
from clfreq.gpu import nvml
from clfreq.gpu.base import Capabilities, CoreRange, ErrorKind, GpuError, Sample, SaveSnapshot, Snapshot, Utilisation
from clfreq.gpu.nvidia_counters import Counters
from clfreq.gpu.nvidia_setter import WITHOUT_LOCKS, NvidiaSetter

CORE_STEP_MHZ = 15  # from Turing on
COMPUTED_WITHIN_S = 2.0  # NVML samples each process about once a second
BUSY_GRAPHICS_PERCENT = 10  # a desktop at rest draws with less
# Volta and Turing have no memory lock, and Hopper's needs a driver reload. On others, trying tells.
FIXED_MEMORY = ("volta", "turing", "hopper")


class NvidiaGpu:
    vendor = "nvidia"

    def __init__(self, device: nvml.NvmlDevice, simulation: Path | None) -> None:
        self.nvml = device
        self.uuid, self.name = device.uuid, device.name
        pci, minor = device.query("GetPciInfo"), device.query("GetMinorNumber")
        self.pci = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}" if pci else None
        self.simulated = simulation is not None
        self.device_file = None if minor is None else (simulation or Path("/dev")) / f"nvidia{minor}"

    @cached_property
    def table(self) -> ClockTable:
        """Stock is the top pair here. What a busy GPU really reaches is for the governor to find."""
        query = self.nvml.query
        memories = query("GetSupportedMemoryClocks") or []
        cores = {mem: listed for mem in memories if (listed := query("GetSupportedGraphicsClocks", mem))}
        if not cores and (top := self.nvml.max_clocks()):
            # Such a driver may still take locks, which it rounds to clocks of its own.
            cores = {top.mem_mhz: range(top.core_mhz, top.core_mhz // 4, -CORE_STEP_MHZ)}
        if not cores:
            raise GpuError(ErrorKind.UNSUPPORTED, f"{self.name} lists no clocks that can be set")
        limit_mw = query("GetEnforcedPowerLimit")
        return replace(
            ClockTable.of(self.name, nvml.ARCHITECTURES.get(query("GetArchitecture"), ""), cores),
            fp32_lanes=query("GetNumGpuCores") or None,
            bus_bits=query("GetMemoryBusWidth") or None,
            power_limit_w=limit_mw / 1e3 if limit_mw else None,
        )

    @cached_property
    def capabilities(self) -> Capabilities:
        found, default = self.nvml.application_clocks(), self.nvml.default_application_clocks()
        is_lowered = found and default and (found.core_mhz < default.core_mhz or found.mem_mhz < default.mem_mhz)
        why_unsettable = None
        if not found and self.table.architecture in WITHOUT_LOCKS:
            why_unsettable = f"{self.name} supports neither locked clocks nor application clocks"
        return Capabilities(
            self.table,
            memory_is_fixed=len(self.table.cores) == 1 or self.table.architecture in FIXED_MEMORY,
            ceiling=found if is_lowered else None,
            default_core_mhz=found.core_mhz if found else None,
            why_unsettable=why_unsettable,
            needs_root=not (found and self.nvml.anyone_may_set_application_clocks()),
        )

    def is_partitioned(self) -> bool:
        mig_mode = self.nvml.query("GetMigMode")
        return bool(mig_mode and mig_mode[0])

    def is_asleep(self) -> bool:
        """Starting NVML has woken it."""
        return False

    def sample(self) -> Sample:
        return self.nvml.sample()

    def energy_j(self) -> float | None:
        energy_mj = self.nvml.energy_mj()
        return None if energy_mj is None else energy_mj / 1e3

    def load(self) -> float | None:
        rates = self.nvml.query("GetUtilizationRates")
        return None if rates is None else float(rates.gpu / 100)

    def memory_utilisation(self) -> float | None:
        """The share of the time in which device memory was read or written. It moves in whole percents, and lags."""
        rates = self.nvml.query("GetUtilizationRates")
        return None if rates is None else float(rates.memory / 100)

    @cached_property
    def _counters(self) -> Counters:
        return Counters(self.nvml)

    def utilisation(self) -> Utilisation | None:
        return self._counters.read()

    def _listed_pids(self, query: str) -> list[int]:
        return [process.pid for process in self.nvml.query(query) or []]

    def computing_pids(self) -> list[int]:
        """NVML also lists idle contexts, which do not count."""
        computing = self._listed_pids("GetComputeRunningProcesses")
        drawing = self._listed_pids("GetGraphicsRunningProcesses")
        if not computing and not drawing:
            return []
        if (samples := self.nvml.busy_percents(COMPUTED_WITHIN_S)) is not None:
            busy_from = dict.fromkeys(drawing, BUSY_GRAPHICS_PERCENT) | dict.fromkeys(computing, 1)
            return sorted({pid for pid, percent in samples if pid in busy_from and percent >= busy_from[pid]})
        # It cannot say who is busy, so any that computes may be. A desktop is always there, and is no evidence.
        rates = self.nvml.query("GetUtilizationRates")
        return computing if rates is None or rates.gpu else []

    def service_rights(self) -> list[str]:
        return []

    def setter(self, left_behind: Snapshot | None, save: SaveSnapshot, site_lock: CoreRange | None) -> NvidiaSetter:
        return NvidiaSetter(self, self.nvml, left_behind, save, site_lock)


def open_gpus(library: str, simulation: Path | None = None) -> list[NvidiaGpu]:
    """The GPUs that answer. One that is lost, or that this job may not see, is left out."""
    gpus, failure = [], None
    for index in range(nvml.start(library)):
        try:
            gpus.append(NvidiaGpu(nvml.NvmlDevice(library, index), simulation))
        except GpuError as error:
            failure = error
    if failure and not gpus:
        raise failure
    return gpus
