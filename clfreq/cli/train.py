"""``clfreq train``: fit a model to measured sweeps."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from clfreq.core.errors import InputError, say
from clfreq.model import library
from clfreq.model.default import DefaultModel
from clfreq.system import terminal
from clfreq.training import default, paper
from clfreq.training.sweeps import read_sweeps

FORMAT = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "folders",
        nargs="+",
        type=Path,
        metavar="FOLDER",
        help="a sweep, as clfreq calibrate writes it, or a folder of them",
    )
    add("--model", choices=library.KINDS, default="default", type=str.lower, help="which model to fit")
    add(
        "--smote",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="for the paper's model: oversample a lowest memory clock that has few core clocks",
    )
    add("--output", type=Path, metavar="FILE", help="default: where every later job on the same kind of GPU finds it")
    add("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    sweeps = read_sweeps(args.folders)
    paths = [args.output or library.fitted_path(sweep.table.name, args.model, sweep.simulated) for sweep in sweeps]
    if args.model == "paper":
        if args.output and len(sweeps) > 1:
            raise InputError(f"a file of the paper's model is for one GPU, and these folders hold {len(sweeps)}")
        for model, path in zip([paper.fit(sweep, args.smote) for sweep in sweeps], paths, strict=True):
            model.save(path)
    else:
        chips = [default.fit(sweep) for sweep in sweeps]
        for path in dict.fromkeys(paths):
            DefaultModel(tuple(chip for chip, own in zip(chips, paths, strict=True) if own == path)).save(path)
    if not args.output and any(sweep.simulated for sweep in sweeps):
        say("a model fitted to a simulated sweep is used only for simulated GPUs, or as --model PATH")
    rows = [
        {"gpu": sweep.table.name, "model": args.model, "path": str(path)}
        for sweep, path in zip(sweeps, paths, strict=True)
    ]
    if args.json:
        print(json.dumps({"format": FORMAT, "models": rows}))
    else:
        print(terminal.table(("GPU", "model", "written to"), (list(row.values()) for row in rows)))
    return 0
