"""``clfreq activity``: train, score and run the predictor of events from counts over time."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import math
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # on matrices this small, threads only wait for each other

import numpy as np
from rich.console import Console
from rich.progress import Progress

from clfreq.activity import plot
from clfreq.activity.estimators import DCRBM, EPOCHS, MAX_HIDDEN, MAX_WINDOW_VALUES, OBJECTIVES, check_settings
from clfreq.activity.evaluation import Evaluation, Result, Run, model_name, one_class
from clfreq.activity.machine import UNITS
from clfreq.activity.predictor import load_predictor, train_predictor
from clfreq.activity.task import (
    MAX_WINDOW,
    PAST_MISS_INPUTS,
    WINDOW,
    Task,
    launches,
    make_tasks,
    read_counts,
    read_events,
)
from clfreq.activity.trace import read_trace
from clfreq.core.errors import InputError, say
from clfreq.reports import plots
from clfreq.system import terminal
from clfreq.system.extras import MissingExtra, need

FORMAT = 1
MAX_EPOCHS = 10_000
MAX_TARGETS = 16
SCORES = {"mcc": ">MCC", "f1": ">F1", "accuracy": ">accuracy"}


def _whole(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")
        return int(text)

    return parse


def _finite(text: str) -> float:
    with contextlib.suppress(ValueError):
        if math.isfinite(value := float(text)):
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is not a number")


def _objective(text: str) -> str:
    if text.lower() not in OBJECTIVES:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(OBJECTIVES)}")
    return text.lower()


def _listed(parse: Callable[[str], object]) -> Callable[[str], list[object]]:
    return lambda text: list(dict.fromkeys(parse(part.strip()) for part in text.split(",")))


def _add_training(parser: argparse.ArgumentParser, histories: str, objectives: str) -> None:
    add, names = parser.add_argument, _listed(str)
    add("--target", type=names, action="extend", default=[], metavar="COLUMN", help="default: the miss_* columns")
    add("--above", type=_finite, metavar="X", help="the event is a target above X (default: a count above 0)")
    add("--inputs", type=names, default=[], metavar="A,B", help="default: the op_* columns, or else all other counts")
    add("--past-misses", action="store_true", help="let the model see the target's past too")
    add("--window", type=_whole(0, MAX_WINDOW), default=WINDOW, metavar="N", help="rows to look ahead (%(default)s)")
    lengths = _listed(_whole(0, MAX_WINDOW_VALUES))
    add("--history", type=lengths, default=histories, metavar="N", help="rows to look back (%(default)s)")
    add("--objective", type=_listed(_objective), default=objectives, help=f"{', '.join(OBJECTIVES)} (%(default)s)")
    add("--units", choices=UNITS, default="count", type=str.lower, help="the kind of visible units (%(default)s)")
    add("--hidden", type=_whole(1, MAX_HIDDEN), default=15, metavar="N", help="hidden units (%(default)s)")
    add("--epochs", type=_whole(1, MAX_EPOCHS), default=EPOCHS, metavar="N", help="at most (%(default)s)")
    add("--seed", type=_whole(0, 2**32 - 1), default=0, metavar="N", help="for all that is random (%(default)s)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)

    def action(name: str, function: Callable[[argparse.Namespace], None], summary: str) -> argparse.ArgumentParser:
        command = actions.add_parser(name, help=summary, description=summary[0].upper() + summary[1:] + ".")
        command.add_argument("trace", type=Path, metavar="TRACE", help="a .csv or .csv.gz with a row for each step")
        command.add_argument("--json", action="store_true", help="print JSON")
        command.set_defaults(action=function)
        return command

    train = action("train", _train, "fit a model for one target to a whole trace")
    train.add_argument("--output", type=Path, required=True, metavar="FILE", help="the model, an .npz")
    _add_training(train, "10", "discriminative")
    evaluate = action("evaluate", _evaluate, "train on the early part of a trace, and score on the late part")
    add = evaluate.add_argument
    add("--split", choices=("time", "kernel"), default="time", type=str.lower, help="the whole trace, or each launch")
    add("--plot", type=Path, metavar="FILE", help="draw learning curves and predictions into a .png, .svg or .pdf")
    _add_training(evaluate, "1,5,10", "discriminative,cd")
    predict = action("predict", _predict, "print, as CSV, the probability of an event in each row's window")
    predict.add_argument("--model", type=Path, required=True, metavar="FILE", help="from clfreq activity train")


@contextlib.contextmanager
def _progress(total: int) -> Iterator[Callable[[float], None]]:
    """A bar on a terminal; elsewhere a line for each fifth."""
    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        job, done = bar.add_task("training", total=total), 0.0

        def advance(share: float) -> None:
            nonlocal done
            before, done = done, done + share
            bar.advance(job, share)
            if bar.disable and (fifths := int(5 * done / total + 1e-9)) > int(5 * before / total + 1e-9):
                say(f"training: {20 * fifths}%")

        yield advance


def _models(args: argparse.Namespace, inputs: int) -> list[DCRBM]:
    models = [
        DCRBM(args.hidden, history, args.units, objective, args.epochs, seed=args.seed)
        for objective in args.objective
        for history in args.history
    ]
    for model in models:
        check_settings(model, inputs + PAST_MISS_INPUTS * args.past_misses)
    return models


def _check_folder(path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"cannot write {path}: {'it is a folder' if path.is_dir() else 'there is no such folder'}")


def _train(args: argparse.Namespace) -> None:
    if len(args.history) > 1 or len(args.objective) > 1:
        raise InputError("a model has one history and one objective")
    _check_folder(args.output)
    trace = read_trace(args.trace)
    tasks = make_tasks(trace, args.target, args.inputs, args.window, args.above)
    if len(tasks) > 1:
        raise InputError(f"a model has one target: choose with --target from {', '.join(t.target for t in tasks)}")
    if args.output.exists() and args.output.samefile(args.trace):
        raise InputError(f"cannot write {args.output}: it is the trace")
    task = dataclasses.replace(tasks[0], past_misses=args.past_misses)
    (model,) = _models(args, len(task.columns))
    counts, events = read_counts(trace, task.columns, args.units), read_events(trace, task)
    labels = task.labels(events)
    if reason := one_class(labels[: len(trace) - task.window], task.target):
        raise InputError(f"{reason} (see --above and --window)")
    with _progress(1) as advance:
        fitted, curve = train_predictor(task, model, task.inputs(counts, events), labels, [(0, len(trace))], advance)
    fitted.save(args.output)
    epochs = fitted.model.epochs
    row = {"model": model_name(model), "target": task.target, "epochs": epochs, "threshold": fitted.threshold}
    row |= {"validation_mcc": curve[epochs - 1]["mcc"] if curve else None, "path": str(args.output)}
    if args.json:
        print(json.dumps({"format": FORMAT, "inputs": task.columns, **row}))
    else:
        titles = ("model", "target", ">epochs", ">threshold", ">validation MCC", "written to")
        print(terminal.table(titles, [list(map(_cell, row.values()))]), _inputs(task), sep="\n\n")


def _inputs(task: Task) -> str:
    more = len(task.columns) - 6
    return f"Inputs: {', '.join(task.columns[:6])}" + f" and {more} more" * (more > 0)


def _cell(value: object) -> object:
    return f"{value:.2f}" if isinstance(value, float) else "" if value is None else value


def _text(results: list[Result]) -> str:
    keys, parts = ("target", "model", "objective", "history", *SCORES), []
    for past, heading in ((False, "From the counts alone"), (True, "With the target's past")):
        rows = [row for row in results if row["past_misses"] == past and not row["not_scorable"]]
        if rows:
            cells = ([_cell(row[key]) for key in keys] for row in rows)
            parts.append(f"{heading}\n{terminal.table((*keys[:3], '>history', *SCORES.values()), cells)}")
    reasons = {row["target"]: row["not_scorable"] for row in results if row["not_scorable"]}
    notes = "\n".join(f"{target} is not scorable, since {reason}" for target, reason in reasons.items())
    return "\n\n".join(filter(None, (*parts, notes)))


def _evaluate(args: argparse.Namespace) -> None:
    if args.plot:
        plots.check(args.plot)
        _check_folder(args.plot)
    trace = read_trace(args.trace)
    tasks = make_tasks(trace, args.target, args.inputs, args.window, args.above)
    if len(tasks) > MAX_TARGETS:
        raise InputError(f"{len(tasks)} targets are more than the limit of {MAX_TARGETS}: choose with --target")
    spans = launches(trace) if args.split == "kernel" else [(0, len(trace))]
    evaluation = Evaluation(_models(args, len(tasks[0].columns)), spans, True, bool(args.plot))
    counts = read_counts(trace, tasks[0].columns, args.units)
    events = {task.target: read_events(trace, task) for task in tasks}
    _, train, test = evaluation.parts(tasks[0])
    try:
        need("sklearn.svm")
    except MissingExtra as error:
        say(f"leaving out the SVMs and logistic regression; {error}")
        evaluation = dataclasses.replace(evaluation, with_scikit_learn=False)
    if args.past_misses:
        tasks += [dataclasses.replace(task, past_misses=True) for task in tasks]
    results: list[Result] = []
    drawn: list[Run] = []
    with _progress(len(tasks)) as advance:
        for task in tasks:
            rows, runs = evaluation.run(task, counts, events[task.target], advance)
            results += rows
            drawn += [run for run in runs if run.predictor.model.history == max(args.history)]
    if args.json:
        sizes = {"train_rows": len(train), "test_rows": len(test)}
        print(json.dumps({"format": FORMAT, "inputs": tasks[0].columns, **sizes, "results": results}))
    else:
        print(f"Trained on {len(train):,} rows, scored on {len(test):,} later ones. {_inputs(tasks[0])}\n")
        print(_text(results))
    if drawn:
        plot.save(drawn, args.plot)
    elif args.plot:
        say(f"{args.plot} is not written, since no target is scorable")


def _predict(args: argparse.Namespace) -> None:
    fitted, trace = load_predictor(args.model), read_trace(args.trace)
    task = fitted.task
    inputs = read_counts(trace, task.columns, fitted.model.units)
    if task.past_misses:
        inputs = task.inputs(inputs, read_events(trace, task))
    probability = fitted.probability(inputs)
    rounded, event = np.round(probability, 4).tolist(), (probability > fitted.threshold).astype(int).tolist()
    if args.json:
        head = {"format": FORMAT, "target": task.target, "window": task.window, "threshold": fitted.threshold}
        print(json.dumps({**head, "probability": rounded, "event": event}))
    else:
        print("row,probability,event")
        sys.stdout.writelines(f"{row},{rounded[row]:.4f},{event[row]}\n" for row in range(len(event)))


def run(args: argparse.Namespace) -> int:
    args.action(args)
    return 0
