"""The time of each NVML call through cffi and through pynvml.

python benchmarks/nvml.py                                     a real GPU, on which no setter is called
CLFREQ_NVML=sim:a100-sxm4-80gb python benchmarks/nvml.py      the simulated one, setters included
"""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

import pynvml

from clfreq.core.errors import ControlError
from clfreq.gpu import open_gpus
from clfreq.gpu.nvidia import NvidiaGpu
from clfreq.gpu.nvml_calls import FastCalls, PlainCalls
from clfreq.gpu.simulated import Simulation
from clfreq.system.folders import simulated_gpus, state_dir

SECONDS = 1.0


def medians_us(*calls: Callable[[], object]) -> list[float]:
    """They take turns, so that a change in the machine's load falls on all alike."""
    times: list[list[int]] = [[] for _ in calls]
    end_s = time.monotonic() + SECONDS
    while time.monotonic() < end_s:
        for call, taken in zip(calls, times, strict=True):
            began = time.perf_counter_ns()
            call()
            taken.append(time.perf_counter_ns() - began)
    return [statistics.median(taken) / 1e3 for taken in times]


def main() -> None:
    if names := simulated_gpus():
        Simulation(names, state_dir()).gpus[0].blocks_s = 0
    gpu = open_gpus()[0]
    assert isinstance(gpu, NvidiaGpu)
    fast, plain = gpu.nvml.calls, PlainCalls(gpu.nvml.handle)
    if not isinstance(fast, FastCalls):
        raise ControlError("the cffi extension was not built")
    cases: dict[str, list[Callable[[], object]]] = {
        "clocks and power": [fast.sample, plain.sample],
        "energy": [fast.energy_mj, plain.energy_mj],
    }
    if gpu.simulated:
        cases["lock the core clock"] = [
            lambda: fast.set("lock_core", 900, 900),
            lambda: plain.set("lock_core", 900, 900),
        ]
    print(f"{gpu.name}, {'simulated' if gpu.simulated else 'real'} NVML; measured medians")
    for name, calls in cases.items():
        try:
            fast_us, plain_us = medians_us(*calls)
            print(f"{name:20} cffi {fast_us:8.2f} µs   pynvml {plain_us:8.2f} µs   {plain_us / fast_us:.2f}×")
        except pynvml.NVMLError:
            print(f"{name:20} not supported")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CLFREQ_STATE_DIR"] = scratch
        try:
            main()
        except ControlError as error:
            sys.exit(str(error))
