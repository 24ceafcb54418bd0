"""The simulated CUDA driver: putting it in a program's way, and giving its kernels their curves."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from clfreq.gpu.simulated import SimulatedGpu, Simulation

LIBRARY = Path(__file__).with_name("libclfreq-simulated-cuda.so")
BLOCK_S = 1e-6  # what each block of a launch's grid takes at stock


class Point(NamedTuple):
    """A kernel at one pair of clocks. The driver takes the nearest point to the GPU's clocks."""

    core_mhz: int
    mem_mhz: int
    time: float  # as a multiple of that at stock
    power_w: float
    memory_utilisation: float = 0.0


Curve = Sequence[Point]


def made_up_curve(gpu: SimulatedGpu, slows_below: float) -> list[Point]:
    """Its time follows the core clock below this share of the stock one, and the memory's speed above it."""

    def time(core: float) -> float:
        return float((1 + (slows_below / core) ** 24) ** (1 / 24))

    points = []
    for core_mhz, mem_mhz in gpu.pairs[: gpu.pair_count]:
        core = core_mhz / gpu.boost_mhz
        volts, speed = 0.75 + 0.25 * max(core - 0.7, 0) / 0.3, time(1) / time(core)
        power_w = gpu.limit_w * (0.2 + volts**2 * (0.3 * core + 0.4 * speed))
        points.append(Point(core_mhz, mem_mhz, 1 / speed, power_w, 0.8 / time(core) ** 4))
    return points


def variables(simulation: Simulation, curves: Mapping[str, Curve], library: Path = LIBRARY) -> dict[str, str]:
    """The environment in which a program finds ``library`` as libcuda.so.1, on these GPUs.

    ``curves`` are by the kernels' names. Any other kernel's time follows the core clock.
    """
    folder = simulation.path.with_name("simulated-cuda")
    folder.mkdir(exist_ok=True)
    (folder / "libcuda.so.1").unlink(missing_ok=True)
    (folder / "libcuda.so.1").symlink_to(library)
    with (folder / "curves").open("w") as file:
        for name, curve in curves.items():
            print(name, len(curve), file=file)
            for point in curve:
                print(*point, file=file)
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, (str(folder), os.environ.get("LD_LIBRARY_PATH")))),
        "_CLFREQ_SIMULATION": str(simulation.path),
        "_CLFREQ_SIMULATED_CURVES": str(folder / "curves"),
    }
