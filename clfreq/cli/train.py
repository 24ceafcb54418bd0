"""``clfreq train``: fit a model to measured sweeps."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from clfreq.core.errors import InputError, say
from clfreq.model import library
from clfreq.model.default import DefaultModel
from clfreq.reports import words
from clfreq.system import terminal
from clfreq.training import default, goodness, paper
from clfreq.training.goodness import Fit
from clfreq.training.sweeps import Sweep, read_sweeps

FORMAT = 1
COLUMNS = ("GPU", "model", ">held out", ">speed error", ">energy error", ">saving found", "written to")
HELD_OUT = (
    "Each held-out workload was predicted from its features alone, by a fit that had not seen its family.\n"
    "Errors are means over its clocks. The saving is greenest's, as a share of the most that was to be had."
)
NONE_HELD_OUT = "With none held out, the fit is unknown: that takes two kinds of kernel, each measured at stock too."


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


def _train_paper(sweeps: Sequence[Sweep], paths: Sequence[Path], smote: bool) -> list[Fit | None]:
    models = [paper.fit(sweep, smote) for sweep in sweeps]
    for model, path in zip(models, paths, strict=True):
        model.save(path)
    return [goodness.of_paper(sweep, model, smote) for sweep, model in zip(sweeps, models, strict=True)]


def _train_default(sweeps: Sequence[Sweep], paths: Sequence[Path]) -> list[Fit | None]:
    chips = [default.fit(sweep) for sweep in sweeps]
    for path in dict.fromkeys(paths):
        DefaultModel(tuple(chip for chip, own in zip(chips, paths, strict=True) if own == path)).save(path)
    return [goodness.of_default(sweep) for sweep in sweeps]


def _cells(fit: Fit | None) -> list[object]:
    if not fit:
        return [0, *[words.NONE] * 3]
    errors = (words.percent(error, ".1f") for error in (fit.speedup_error, fit.energy_error))
    return [fit.workloads, *errors, words.percent(fit.captured)]


def run(args: argparse.Namespace) -> int:
    sweeps = read_sweeps(args.folders)
    paths = [args.output or library.fitted_path(sweep.table.name, args.model, sweep.simulated) for sweep in sweeps]
    if args.model == "paper" and args.output and len(sweeps) > 1:
        raise InputError(f"a file of the paper's model is for one GPU, and these folders hold {len(sweeps)}")
    fits = _train_paper(sweeps, paths, args.smote) if args.model == "paper" else _train_default(sweeps, paths)
    if not args.output and any(sweep.simulated for sweep in sweeps):
        say("a model fitted to a simulated sweep is used only for simulated GPUs, or as --model PATH")
    trained = [(sweep.table.name, str(path), fit) for sweep, path, fit in zip(sweeps, paths, fits, strict=True)]
    if args.json:
        models = [
            {"gpu": gpu, "model": args.model, "path": path, "fit": asdict(fit) if fit else None}
            for gpu, path, fit in trained
        ]
        print(json.dumps({"format": FORMAT, "models": models}))
    else:
        print(terminal.table(COLUMNS, ([gpu, args.model, *_cells(fit), path] for gpu, path, fit in trained)))
        print("", *[HELD_OUT] * any(fits), *[NONE_HELD_OUT] * (not all(fits)), sep="\n")
    return 0
