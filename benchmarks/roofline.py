"""Checks the roofline against sweeps that have each kernel's operation and byte counts, and several memory clocks.

    python benchmarks/roofline.py ../shared/sweeps/gtx-980 ../shared/sweeps/gtx-1080-ti

By its sweep, a kernel is memory-bound if its time near stock follows the memory clock more than the core clock.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from clfreq.core.clocks import Clocks
from clfreq.core.errors import InputError, say
from clfreq.gpu.catalog import read_device
from clfreq.model import roofline
from clfreq.system import terminal
from clfreq.training.sweeps import Measurement, read_measurements, read_workloads

NEAR_STOCK = 0.7  # of each of its clocks


def follows_memory(rows: Sequence[Measurement], stock: Clocks) -> bool:
    near = [row for row in rows if min(np.divide(row.clocks, stock)) >= NEAR_STOCK]
    clocks = np.array([(1, *np.log(row.clocks)) for row in near])
    _, by_core, by_memory = np.linalg.lstsq(clocks, -np.log([row.time_ms for row in near]), rcond=None)[0]
    return bool(by_memory > by_core)


def score(folder: Path) -> list[object]:
    table = read_device(folder / "device.json")
    measured = read_measurements(folder / "sweep.csv", table)
    works = {row.name: row.evidence.work for row in read_workloads(folder / "workloads.csv") if row.evidence.work}
    if not works or len(table.cores) < 2:
        raise InputError(f"{folder} has no operation and byte counts, or only one memory clock")
    missed, errors = [], []
    for name, work in works.items():
        if roofline.memory_bound(work, table) != follows_memory(measured[name], table.stock):
            missed.append(name)
        stock_ms = next(row.time_ms for row in measured[name] if row.clocks == table.stock)
        predicted, reached = (roofline.utilisations(work, table, ms)["dram_util"] for ms in (None, stock_ms))
        errors.append(abs(predicted - reached))
    return [table.name, f"{len(works) - len(missed)} of {len(works)}", f"{np.mean(errors):.3f}", ", ".join(missed)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    try:
        rows = [score(folder) for folder in parser.parse_args().folders]
    except InputError as error:
        say(error)
        return 2
    print(terminal.table(["GPU", ">agree", ">error of the DRAM's utilisation", "missed"], rows))
    return 0


if __name__ == "__main__":
    sys.exit(main())
