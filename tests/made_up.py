"""Sweeps of a made-up GPU, from formulas that are not the model's own."""

import json
from pathlib import Path

import numpy as np

from clfreq.core.features import FEATURES

CLOCKS = {"1000": list(range(600, 1501, 100)), "3000": list(range(600, 1501, 100))}


def time_and_power(memory_part: float, core_mhz: float, mem_mhz: float) -> tuple[float, float]:
    """``memory_part`` runs from 0, for a kernel that only computes, to 1, for a stream."""
    time = max((1 - 0.5 * memory_part) * 1500 / core_mhz, memory_part * 3000 / mem_mhz)
    volts = 0.7 + 0.3 * max(0, (core_mhz - 900) / 600) ** 1.3
    return time, 25 + mem_mhz / 150 + 90 * volts**2 * core_mhz / 1500 + 30 * memory_part / time


def write_sweep(folder: Path, micro: int = 12, apps: int = 6, clocks=CLOCKS, name: str = "Made-up 9000") -> Path:
    """A kernel's share of global accesses gives its memory part away."""
    folder.mkdir(parents=True)
    (folder / "device.json").write_text(json.dumps({"name": name, "architecture": "ampere", "clocks": clocks}))
    rng = np.random.RandomState(0)
    workloads, rows = [f"workload,role,{','.join(FEATURES)}"], ["workload,core_mhz,mem_mhz,time_ms,power_w"]
    for role, count in (("micro", micro), ("app", apps)):
        for letter, part in zip("abcdefghijklmnopqrstuvwxyz", np.linspace(0, 1, count), strict=False):
            shares = {"gl_access": part / 2, "float_add": 1 - part / 2}
            workloads.append(f"{role}-{letter},{role}," + ",".join(f"{shares.get(f, 0):.4g}" for f in FEATURES))
            for mem, cores in clocks.items():
                for core in cores:
                    time, power = np.array(time_and_power(part, core, int(mem))) * (1 + 0.002 * rng.randn(2))
                    rows.append(f"{role}-{letter},{core},{mem},{time:.5g},{power:.5g}")
    (folder / "workloads.csv").write_text("\n".join(workloads) + "\n")
    (folder / "sweep.csv").write_text("\n".join(rows) + "\n")
    return folder


def write_programs(folder: Path, apps: int) -> Path:
    """The same applications as whole programs, which have no features."""
    write_sweep(folder, micro=0, apps=apps)
    names = [line.split(",")[0] for line in (folder / "workloads.csv").read_text().splitlines()]
    (folder / "workloads.csv").write_text("\n".join(names) + "\n")
    return folder
