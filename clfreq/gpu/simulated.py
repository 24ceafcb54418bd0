"""The simulated NVML's GPUs: creating them, watching them, and making them misbehave."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import uuid
from ctypes import c_char, c_double, c_float, c_uint
from pathlib import Path
from typing import Any, NamedTuple

from clfreq.core.errors import ControlError, InputError
from clfreq.gpu import catalog
from clfreq.gpu.nvml import ARCHITECTURES

LIBRARY = Path(__file__).with_name("libclfreq-simulated-nvml.so")
MAX_GPUS = 16
LOG_LENGTH = 4096
_LOCKS = ("SetGpuLockedClocks", "ResetGpuLockedClocks", "GetTotalEnergyConsumption")  # from Volta on
_MEMORY_LOCKS = ("SetMemoryLockedClocks", "ResetMemoryLockedClocks")
_AUTO_BOOST = ("GetAutoBoostedClocksEnabled", "SetAutoBoostedClocksEnabled")  # before Pascal


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _LoggedCall(ctypes.Structure):
    _fields_ = (("time_s", c_double), ("call", c_char * 48), *_fields(c_uint, "first second"))


class _Load(ctypes.Structure):
    _fields_ = (("until_s", c_double), ("pid", c_uint), *_fields(c_float, "watts busy memory"))


class Call(NamedTuple):
    name: str
    first: int
    second: int
    time_s: float


class SimulatedGpu(ctypes.Structure):
    """``gpu`` in c_src/simulated_gpu.h. Assigning to a field takes effect in every process."""

    refused: bytes
    graphics_processes: int
    _fields_ = (
        *_fields(c_uint, "core_mhz mem_mhz lock_low_mhz lock_high_mhz lock_mem_mhz"),
        *_fields(c_uint, "application_core_mhz application_mem_mhz auto_boost"),
        *_fields(c_double, "settles_at_s advanced_to_s energy_mj counter_mj"),
        ("name", c_char * 64),
        ("uuid", c_char * 48),
        *_fields(c_uint, "architecture default_core_mhz default_mem_mhz boost_mhz pair_count"),
        ("pairs", c_uint * 2 * 1000),
        ("loads", _Load * 8),
        ("limit_w", c_double),
        *_fields(c_uint, "no_permission lost mig ignores_application_clocks cap_mhz refusal"),
        ("refused", c_char * 424),
        *_fields(c_double, "busy_s busy_j"),
        *_fields(c_uint, "follows_loads mps"),
        *_fields(c_uint, "failure ignores_core_lock ignores_memory_lock anyone_sets_application_clocks"),
        *_fields(c_uint, "boost_is_off p2_mem_mhz counter_is_stuck"),
        *_fields(c_float, "counter_error power_error average_over_s average_w"),
        *_fields(c_uint, "counter_read_us queues_calls minor_shift graphics_processes"),
        ("memory_utilisation_percent", c_uint),
        *_fields(c_double, "blocks_s settles_s draw_w"),
        ("process_count", c_uint),
        ("processes", c_uint * 2 * 8),
        ("log_count", c_uint),
        ("log", _LoggedCall * LOG_LENGTH),
    )

    def refuse(self, *calls: str, status: int = 3) -> None:
        """Make these calls, named without ``nvmlDevice``, answer NotSupported or another status."""
        self.refused = (self.refused or b" ") + "".join(f"{call} " for call in calls).encode()
        self.refusal = status

    def add_process(self, pid: int, utilisation: int, is_graphics: bool = False) -> None:
        self.graphics_processes |= is_graphics << self.process_count
        self.processes[self.process_count][:] = (pid, utilisation)
        self.process_count += 1

    def calls(self) -> list[Call]:
        """The setters that were called, refused ones too, oldest first."""
        entries = (self.log[i % LOG_LENGTH] for i in range(max(0, self.log_count - LOG_LENGTH), self.log_count))
        return [Call(entry.call.decode(), entry.first, entry.second, entry.time_s) for entry in entries]

    def settings(self) -> tuple[int, ...]:
        """All that a setter can change."""
        locks = (self.lock_low_mhz, self.lock_high_mhz, self.lock_mem_mhz)
        return (*locks, self.application_core_mhz, self.application_mem_mhz, self.auto_boost, self.boost_is_off)


def _build(name: str, index: int) -> SimulatedGpu:
    table, default = catalog.named(name), catalog.default_application_clocks(name)
    gpu = SimulatedGpu(name=table.name.encode(), auto_boost=1, blocks_s=0.0045, pair_count=len(table.pairs))
    gpu.uuid = f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, f'clfreq {name} {index}')}".encode()
    gpu.architecture = next(number for number, known in ARCHITECTURES.items() if known == table.architecture)
    gpu.core_mhz, gpu.mem_mhz = gpu.boost_mhz, _ = table.stock
    gpu.application_core_mhz, gpu.application_mem_mhz = gpu.default_core_mhz, gpu.default_mem_mhz = default
    gpu.limit_w = table.power_limit_w or 250
    for slot, pair in zip(gpu.pairs, table.pairs, strict=False):
        slot[:] = pair
    if table.architecture in ("kepler", "maxwell", "pascal"):
        gpu.refuse(*_LOCKS)
    if table.architecture not in ("ampere", "ada", "blackwell"):
        gpu.refuse(*_MEMORY_LOCKS)
    if table.architecture not in ("kepler", "maxwell"):
        gpu.refuse(*_AUTO_BOOST)
    return gpu


class Simulation:
    """The GPUs of ``CLFREQ_NVML=sim:NAME[,NAME…]``, kept in ``folder`` and created by whoever comes first."""

    def __init__(self, names: str, folder: Path) -> None:
        self.path = folder / "simulated-gpus"
        try:
            if not self.path.exists():
                self._create([name.strip().lower() for name in names.split(",")], folder)
            with self.path.open("r+b") as file:
                self.memory = mmap.mmap(file.fileno(), 0)
        except (OSError, ValueError) as error:
            raise ControlError(f"cannot simulate {names}: {error}") from None
        self.gpus: list[SimulatedGpu] = list(
            (SimulatedGpu * (len(self.memory) // ctypes.sizeof(SimulatedGpu))).from_buffer(self.memory)
        )

    def _create(self, names: list[str], folder: Path) -> None:
        if len(names) > MAX_GPUS:
            raise InputError(f"the limit is {MAX_GPUS} GPUs")
        content = b"".join(bytes(_build(name, index)) for index, name in enumerate(names))
        folder.parent.mkdir(0o755, parents=True, exist_ok=True)
        folder.mkdir(0o755, exist_ok=True)
        draft = folder / f".{os.urandom(6).hex()}"
        draft.write_bytes(content)
        for path in (draft, *(folder / f"nvidia{index}" for index in range(len(names)))):
            path.touch()
            path.chmod(0o666)  # like /dev/nvidia0
        with contextlib.suppress(FileExistsError):
            os.link(draft, self.path)
        draft.unlink()
