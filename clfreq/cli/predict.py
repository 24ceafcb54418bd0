"""``clfreq predict``: a kernel's features, its Pareto set and each policy's choice."""

from __future__ import annotations

import argparse
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from clfreq.analysis import analyse_file
from clfreq.core.clocks import Clocks, ClockTable
from clfreq.core.errors import InputError, printable, say
from clfreq.core.policy import parse_slowdown
from clfreq.model import library
from clfreq.model.evidence import Evidence, Observation
from clfreq.model.paper import PaperModel
from clfreq.prediction import Interval, Prediction, Subject, predict_one, subjects, table_of
from clfreq.reports import names, plots, words
from clfreq.system import terminal
from clfreq.training.sweeps import match_rows, read_observations, read_workloads

FORMAT = 1
PARETO_ROWS = 10
NAME_WIDTH = 60  # characters of a C++ kernel's name
BASES = {
    "trained": "from sweeps of this GPU",
    "sparse": "from sweeps of fewer than five programs on this GPU, and from other GPUs",
    "extrapolated": "extrapolated from other GPUs",
    "measured": "refined by measurements",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", nargs="?", type=Path, metavar="FILE", help="OpenCL C, .clcpp, or a build's .ll, .bc, .ptx or .spv")
    add("--workloads", type=Path, metavar="CSV", help="rows of features, in place of FILE")
    add("--gpu", help="a known GPU's name or a device.json (default: the GPU in this machine)")
    add("--options", default="", help='build options, such as "-DN=4"')
    add("--global", dest="global_size", metavar="X[,Y[,Z]]", help="the launch's global size")
    add("--arg", action="append", default=[], metavar="NAME=VALUE", help="a scalar argument, or a member: p.steps=8")
    add("--observed", type=Path, metavar="CSV", help="measured rows, as in a sweep.csv, that refine the predictions")
    add("--model", default="default", help="default, paper, or a file that clfreq train wrote")
    add("--max-slowdown", metavar="S", help="caps every policy: a fraction or a percentage")
    add("--plot", type=Path, metavar="FILE", help="draw the Pareto fronts into a .png, .svg or .pdf")
    add("--json", action="store_true", help="print JSON, with every clock pair")
    # argparse takes the value in --options -DN=4 for a flag, unless it looks like a negative number.
    parser._negative_number_matcher = re.compile(r"-(?!h$)[^-]")


def parse_global_size(text: str | None) -> list[int] | None:
    if text is None:
        return None
    if not re.fullmatch(r"\s*[1-9]\d{0,17}(\s*[,x×]\s*[1-9]\d{0,17}){0,2}\s*", text):
        raise InputError(f"--global {text!r} is not one to three positive whole numbers, like 512,512")
    return [int(size) for size in re.findall(r"\d+", text)]


def parse_argument(text: str) -> tuple[str, float]:
    name, _, value = (part.strip() for part in text.partition("="))
    try:
        number = int(value, 16) if value.lower().startswith("0x") else float(re.sub(r"(?<=[\d.])[fFuUlL]+$", "", value))
    except ValueError:
        raise InputError(f"--arg {text!r} is not NAME=NUMBER, like n=512") from None
    return name, number


def _subjects(args: argparse.Namespace) -> list[Subject]:
    if (args.file is None) == (args.workloads is None):
        raise InputError("give either a kernel's FILE or --workloads")
    if args.file:
        size, scalars = parse_global_size(args.global_size), dict(map(parse_argument, args.arg))
        kernels = analyse_file(args.file, args.options)
        if (size or scalars) and not any(kernel.plan for kernel in kernels):
            say(f"the loops in {args.file} cannot be followed: each counts once, whatever the arguments")
        return subjects(kernels, size, scalars)
    if args.options or args.global_size or args.arg:
        raise InputError("--options, --global and --arg describe a kernel's FILE, not --workloads")
    return [Subject(row.name, row.evidence.shares or {}, row.evidence) for row in read_workloads(args.workloads)]


def _observed(found: list[Subject], path: Path, table: ClockTable) -> list[Subject]:
    """A C++ kernel's rows may have its name or its symbol."""
    known = [name for subject in found for name in (subject.name, subject.symbol) if name]
    rows = match_rows(read_observations(path, table), known, path)
    own = [[*rows.get(s.name, ()), *rows.get(s.symbol or "", ())] for s in found]
    return [replace(s, evidence=replace(s.evidence, observations=seen)) for s, seen in zip(found, own, strict=True)]


def _label(prediction: Prediction) -> str:
    return names.brief(prediction.name, NAME_WIDTH) if prediction.symbol else prediction.name


def _panel(prediction: Prediction, observations: Sequence[Observation], table: ClockTable) -> plots.Panel:
    at = {o.clocks: (o.time_ms, o.time_ms * o.power_w) for o in observations if o.time_ms and o.power_w}
    time, energy = np.array([at.get(pair, (np.nan, np.nan)) for pair in table.pairs]).T
    stock = table.pairs.index(table.stock)
    predicted = np.array([(point.speedup, point.energy) for point in prediction.points])
    front = np.array([point.pareto for point in prediction.points])
    return plots.Panel(
        _label(prediction), predicted, front, np.column_stack((time[stock] / time, energy / energy[stock]))
    )


def _with_interval(value: float, interval: Interval | None) -> str:
    return f"{value:.3f} ({interval[0]:.2f} to {interval[1]:.2f})" if interval else f"{value:.3f}"


def _text(prediction: Prediction, table: ClockTable) -> str:
    """The policies' choices, among an even sample of the rest of the Pareto set."""
    front = {Clocks(point.core_mhz, point.mem_mhz): point for point in prediction.points if point.pareto}
    order = sorted(front, key=lambda clocks: -front[clocks].speedup)
    shown = {order[round(i)] for i in np.linspace(0, len(order) - 1, PARETO_ROWS)} | {*prediction.choices.values()}
    rows = [
        (
            *clocks,
            _with_interval(front[clocks].speedup, front[clocks].speedup_interval),
            _with_interval(front[clocks].energy, front[clocks].energy_interval),
            ", ".join(policy for policy, choice in prediction.choices.items() if choice == clocks),
        )
        for clocks in order
        if clocks in shown
    ]
    spread = " (90% interval)" if prediction.points[0].speedup_interval else ""
    features = ", ".join(f"{name} {share:.1%}" for name, share in prediction.features.items() if share)
    lines = [
        f"{_label(prediction)} on {table.name}: predicted, {BASES[prediction.basis]}",
        *[f"Features: {features}"] * bool(features),
        *[words.guessed_bounds(prediction.guessed_bounds)] * bool(prediction.guessed_bounds),
        f"Pareto set ({len(rows)} of its {len(front)} clock pairs), relative to stock at {table.stock} MHz:",
    ]
    grid = terminal.table((">core MHz", ">memory MHz", f">speedup{spread}", f">energy{spread}", "chosen by"), rows)
    return "\n".join([*map(printable, lines), grid])


def run(args: argparse.Namespace) -> int:
    cap = None if args.max_slowdown is None else parse_slowdown(args.max_slowdown)
    if args.plot:
        plots.check(args.plot)
    found, table = _subjects(args), table_of(args.gpu)
    model = library.find(table, args.model)
    if args.observed:
        found = _observed(found, args.observed, table)
    if isinstance(model, PaperModel):
        if lacking := [subject.name for subject in found if not subject.features]:
            raise InputError(f"the paper's model needs the ten shares, which {lacking[0]} lacks")
        if args.observed or args.global_size or args.arg:
            say("the paper's model uses the ten shares alone, not the launch or measurements")
        predictions = [predict_one(replace(s, evidence=Evidence(s.features)), table, model, cap) for s in found]
    else:
        predictions = [predict_one(subject, table, model, cap) for subject in found]
    if args.plot:
        pairs = zip(predictions, found, strict=True)
        plots.save([_panel(prediction, s.evidence.observations, table) for prediction, s in pairs], args.plot)
    if args.json:
        print(json.dumps({"format": FORMAT, "gpu": table.name, "kernels": [p.to_dict() for p in predictions]}))
    else:
        print("\n\n".join(_text(prediction, table) for prediction in predictions))
    return 0
