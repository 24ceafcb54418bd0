"""The closed loop, live: PoCL kernels last and draw what measured sweeps say for the simulated GPU's clock.

Each pair of applications runs twice under `greenest`, from pyopencl and from C, with a model that was fitted without
them. The kernels' source says nothing of the curves that they follow, so the governor has only its measurements.
"""

from __future__ import annotations

import argparse
import os
import random
import tempfile
from dataclasses import replace
from pathlib import Path

import loop
import numpy as np

from clfreq.model import default, library
from clfreq.training.default import family, fit
from clfreq.training.sweeps import Sweep, read_sweep

GPUS = ("a100-sxm4", "v100-pcie", "quadro-rtx-8000")
SHAPES = {"phases of 10 ms kernels": (0.01, 250), "alternating 200 ms kernels": (0.2, 1)}  # a launch, and a run of them


def kernel(sweep: Sweep, name: str, stock_s: float) -> loop.Kernel:
    rows = sorted(sweep.measurements[name], key=lambda row: row.clocks)
    stock_ms = next(row.time_ms for row in rows if row.clocks == sweep.table.stock)
    times = [stock_s * row.time_ms / stock_ms for row in rows]
    return loop.Kernel([row.clocks.core_mhz for row in rows], times, [row.energy_mj / row.time_ms for row in rows])


def save_model_without(names: list[str], sweep: Sweep, sweeps: list[Sweep]) -> None:
    """Where the governor looks first. It replaces every embedded GPU that knows one of these applications."""
    unseen = set(map(family, names))
    chips = [fit(replace(s, workloads=[w for w in s.workloads if family(w.name) not in unseen])) for s in sweeps]
    default.DefaultModel(tuple(chips)).save(library.fitted_path(sweep.table.name, default.KIND, simulated=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", type=Path, nargs="?", default=Path("../shared/sweeps"))
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if not args.sweeps.is_dir():
        parser.exit(0, f"skipped: there are no sweeps in {args.sweeps}\n")
    sweeps = {name: read_sweep(args.sweeps / name) for name in (*GPUS, "v100-sxm2", "gtx-titan-x")}
    chance, totals = random.Random(args.seed), {"pyopencl": np.zeros(3), "C": np.zeros(3)}
    for place, gpu in enumerate(GPUS):
        sweep, shape = sweeps[gpu], list(SHAPES)[place % len(SHAPES)]
        names = chance.sample([w.name for w in sweep.workloads if w.role == "app"], 2)
        launch_s, length = SHAPES[shape]
        schedule = ("0" * length + "1" * length) * round(args.seconds / launch_s / length / 2)
        kernels = [kernel(sweep, name, launch_s) for name in names]
        for language, total in totals.items():
            with tempfile.TemporaryDirectory() as scratch:
                os.environ.update(CLFREQ_NVML=f"sim:{gpu}", CLFREQ_STATE_DIR=scratch, CLFREQ_CACHE_DIR=scratch)
                save_model_without(names, sweep, list(sweeps.values()))
                command = loop.host(language, Path(scratch))
                runs = [loop.run(command, kernels, schedule, "greenest", Path(scratch)) for _ in range(2)]
            total += (runs[0].saving, runs[1].saving, runs[0].best_saving)
            saved = ", then ".join(f"{run.saving:.1%} ({run.switches} switches)" for run in runs)
            print(f"{gpu}, {' + '.join(names)}, {shape}, {language}: {saved} of {runs[0].best_saving:.1%}", flush=True)
    for language, (first, second, best) in totals.items():
        print(f"simulated, from {language}: {first / best:.0%} of the best saving, then {second / best:.0%}")


if __name__ == "__main__":
    main()
