"""On a real NVIDIA GPU, in observe mode: are the durations and the energy right, and does watching slow a program?

Each of the twelve applications runs in turn bare and under clfreq, on a queue without profiling.
"""

from __future__ import annotations

import contextlib
import runpy
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pynvml
import pyopencl as cl

import clfreq

APPLICATIONS = Path(__file__).with_name("applications")
ROUNDS, ROUND_S, BATCH_S = 6, 1.0, 0.05


def launcher(context: cl.Context, name: str) -> Callable[[cl.CommandQueue], cl.Event]:
    application = runpy.run_path(str(APPLICATIONS / f"{name}.py"))
    size, arguments = application["prepare"](application["SIZES"][1])
    kernel = cl.Kernel(cl.Program(context, (APPLICATIONS / f"{name}.cl").read_text()).build(), name)
    flags = cl.mem_flags.COPY_HOST_PTR
    values = [cl.Buffer(context, flags, hostbuf=a) if isinstance(a, np.ndarray) else a for a in arguments]
    return lambda queue: kernel(queue, size, None, *values)


def profiled_ms(launch: Callable[[cl.CommandQueue], cl.Event], queue: cl.CommandQueue, count: int) -> float:
    events = [launch(queue) for _ in range(count)]
    queue.finish()
    return statistics.mean(event.profile.end - event.profile.start for event in events) / 1e6


def seconds(launch: Callable[[cl.CommandQueue], cl.Event], queue: cl.CommandQueue, batch: int) -> float:
    began = time.perf_counter()
    for _ in range(round(ROUND_S / BATCH_S)):
        for _ in range(batch):
            launch(queue)
        queue.finish()
    return time.perf_counter() - began


def main() -> None:
    context = cl.create_some_context(interactive=False)
    plain = cl.CommandQueue(context)
    profiling = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
    pynvml.nvmlInit()
    began_mj: dict[str, Any] = {}
    print(f"{'application':20} {'profiled ms':>12} {'clfreq ms':>10} {'error':>7} {'run time':>9}")
    for name in sorted(path.stem for path in APPLICATIONS.glob("*.cl")):
        launch = launcher(context, name)
        profiled_ms(launch, profiling, 2)
        batch = max(1, round(1e3 * BATCH_S / profiled_ms(launch, profiling, 3)))
        for handle in map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())):
            began_mj.setdefault(pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetTotalEnergyConsumption(handle))
        times: tuple[list[float], list[float]] = [], []
        truth_ms = []
        for turn in range(2 * ROUNDS):
            is_governed = turn % 4 in (1, 2)  # each goes first as often, since a GPU at its power cap swings
            with clfreq.managed(mode="observe") if is_governed else contextlib.nullcontext():
                times[is_governed].append(seconds(launch, plain, batch))
            truth_ms.append(profiled_ms(launch, profiling, batch))
        ratio = statistics.mean(times[True]) / statistics.mean(times[False])
        report = clfreq.report().to_dict()
        found_ms = next(kernel for kernel in report["kernels"] if kernel["name"] == name)["measured"]["time_ms"]
        true_ms = statistics.mean(truth_ms)
        print(f"{name:20} {true_ms:12.3f} {found_ms:10.3f} {found_ms / true_ms - 1:+7.1%} {ratio:8.3f}×", flush=True)
    (gpu,) = report["gpus"]
    counter_mj = pynvml.nvmlDeviceGetTotalEnergyConsumption(pynvml.nvmlDeviceGetHandleByUUID(gpu["uuid"]))
    counted_j = (counter_mj - began_mj[gpu["uuid"]]) / 1e3
    print(f"{gpu['name']}: {gpu['energy_j']:.0f} J reported, {counted_j:.0f} J by the counter")


if __name__ == "__main__":
    main()
