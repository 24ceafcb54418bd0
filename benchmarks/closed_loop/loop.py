"""Runs kernels that follow the simulated clock through the real shim, governor and keeper."""

from __future__ import annotations

import functools
import json
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyopencl as cl

from clfreq.gpu.simulated import SimulatedGpu, Simulation
from clfreq.system.folders import simulated_gpus, state_dir

HERE = Path(__file__).parent
CLOCKS = np.arange(4096)


@dataclass(frozen=True)
class Kernel:
    """At ascending core clocks."""

    core_mhz: Sequence[int]
    time_s: Sequence[float]
    power_w: Sequence[float]


@dataclass(frozen=True)
class Outcome:
    """Of the kernels themselves, by their own accounts, against the same launches at stock."""

    saving: float
    best_saving: float  # with every launch at its clock of least energy, and switches free
    slowdown: float
    switches: int


@functools.cache
def cycles_per_second() -> float:
    context = cl.create_some_context(interactive=False)
    queue, now = cl.CommandQueue(context), np.zeros(1, np.uint64)
    kernel = cl.Program(context, (HERE / "kernels.cl").read_text()).build().cycles
    buffer, readings = cl.Buffer(context, cl.mem_flags.READ_WRITE, 8), []
    for pause_s in (0, 0.5, 0):
        kernel(queue, (1,), None, buffer)
        cl.enqueue_copy(queue, now, buffer)
        readings.append((int(now[0]), time.monotonic()))
        time.sleep(pause_s)
    return (readings[2][0] - readings[1][0]) / (readings[2][1] - readings[1][1])


def host(language: str, scratch: Path) -> list[str]:
    if language == "pyopencl":
        return [sys.executable, str(HERE / "host.py")]
    subprocess.run(
        ["cc", "-Wall", "-Wextra", "-Werror", HERE / "host.c", "-o", scratch / "host", "-lOpenCL"], check=True
    )
    return [str(scratch / "host")]


def run(command: list[str], kernels: Sequence[Kernel], schedule: str, policy: str, scratch: Path) -> Outcome:
    """On the GPU that CLFREQ_NVML simulates. The whole schedule is queued at once."""
    simulation = Simulation(simulated_gpus() or "", state_dir())
    times = np.array([np.interp(CLOCKS, k.core_mhz, k.time_s) for k in kernels])
    powers = np.array([np.interp(CLOCKS, k.core_mhz, k.power_w) for k in kernels])
    np.stack((times * cycles_per_second(), powers), axis=1).tofile(scratch / "tables")
    arguments = [HERE / "kernels.cl", simulation.path, SimulatedGpu.draw_w.offset // 4, scratch / "tables", schedule]
    wrapper = [
        sys.executable,
        "-m",
        "clfreq",
        "run",
        "--no-summary",
        "--policy",
        policy,
        "--report",
        f"{scratch}/r.json",
    ]
    printed = subprocess.check_output([*wrapper, "--", *command, *map(str, arguments)])
    energy_j, time_s = np.array(printed.split(), dtype=float) / cycles_per_second()
    counts, stock = np.array([schedule.count("0"), schedule.count("1")]), simulation.gpus[0].boost_mhz
    stock_j = counts @ (times * powers)[:, stock]
    best_j = counts @ [min(np.multiply(k.time_s, k.power_w)) for k in kernels]
    switches = json.loads((scratch / "r.json").read_text())["switches"]
    return Outcome(1 - energy_j / stock_j, 1 - best_j / stock_j, time_s / (counts @ times[:, stock]) - 1, switches)
