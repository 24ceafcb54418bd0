"""``clfreq evaluate``: score the models on measured sweeps."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import numpy as np

from clfreq.model import library
from clfreq.reports import plots
from clfreq.system import terminal
from clfreq.training import evaluation
from clfreq.training.scoring import Trial
from clfreq.training.studies import Row
from clfreq.training.sweeps import read_sweeps
from clfreq.training.validation import PROBED

FORMAT = 1
HEADINGS = {
    "results": "Predicted against measured, each application with its family left out",
    "at_stock": "The first guess from what can be read at stock, for the applications that have counters",
    "by_gpu": "By GPU",
    "by_memory_clock": "Error by memory clock",
    "fronts": "Pareto sets: coverage difference D, sizes, and distance at the fastest and the greenest end",
    "lowest_memory_clock": "The paper's model, lowest memory clock thinned to six pairs; errors on the rows removed",
    "alternatives": "The paper's SVRs and the regressors that it rejected, fitted to the micro-benchmarks",
}
TITLES = {
    "applications": "apps",
    "coverage_difference": "D",
    "mem_mhz": "memory MHz",
    "speedup_held": "speedup in 90%",
    "energy_held": "energy in 90%",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", nargs="+", type=Path, metavar="FOLDER", help="a sweep of kernels or programs, or a folder of them")
    add(
        "--model",
        default="default",
        help="default, paper, or a file, which is scored on the families that it has not seen",
    )
    add("--plot", type=Path, metavar="FILE", help="draw predicted against measured fronts into a .png, .svg or .pdf")
    add("--json", action="store_true", help="print JSON")


def _cell(key: str, value: object) -> object:
    if isinstance(value, bool):
        return "on" if value else "off"
    if not isinstance(value, float):
        return "" if value is None else value
    if key.endswith(("_distance", "_difference")):
        return f"{value:.3f}"
    return f"{value:.1f}" if key.endswith("_size") else f"{value:.1%}"


def _text(heading: str, rows: list[Row]) -> str:
    titles = [
        ("" if isinstance(value, str) else ">") + TITLES.get(key, key.removesuffix("_distance").replace("_", " "))
        for key, value in rows[0].items()
    ]
    return f"{heading}\n{terminal.table(titles, ([_cell(*item) for item in row.items()] for row in rows))}"


def _panel(trial: Trial) -> plots.Panel:
    case, curve = trial.case, trial.curve
    predicted, measured = (np.column_stack((values.speedup, values.energy)) for values in (curve, case))
    return plots.Panel(f"{case.name}, {case.sweep.name}", predicted, trial.fronts()[0], measured)


def run(args: argparse.Namespace) -> int:
    if args.plot:
        plots.check(args.plot)
    sweeps = read_sweeps(args.folders)
    runs = evaluation.runs(sweeps, args.model)
    tables = evaluation.tables(runs, sweeps, with_studies=args.model.strip().lower() in library.KINDS)
    if args.plot:
        drawn = [run for run in runs if run.given == PROBED] or runs[:1]
        plots.save([_panel(trial) for run in drawn for trial in run.trials], args.plot)
    if args.json:
        print(json.dumps({"format": FORMAT, **tables}))
    else:
        print("\n\n".join(_text(HEADINGS[name], rows) for name, rows in tables.items() if rows))
    return 0
