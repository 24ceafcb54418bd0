"""python benchmarks/replay [SWEEPS] [--quick] [--jobs N] [--json] [--plot FILE]"""

from __future__ import annotations

import argparse
import contextlib
import json
import multiprocessing
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TextIO

from rich.console import Console
from rich.progress import track

from clfreq.core.errors import InputError
from clfreq.reports import plots
from clfreq.training.sweeps import read_sweeps

FOLDER = Path(__file__).resolve().parent
sys.path[0] = str(FOLDER.parent)

from virtual import cuda, shapes, world  # noqa: E402

from replay import show, suite  # noqa: E402
from replay.figures import figures  # noqa: E402
from replay.results import Result  # noqa: E402

_jobs: list[suite.Job] = []  # forked workers inherit them, with their worlds, which are slow to build and to send


def _results_of(place: int) -> list[Result]:
    return _jobs[place].results()


def _results(jobs: Sequence[suite.Job], processes: int) -> Iterator[list[Result]]:
    """For each job, in their order."""
    _jobs[:] = jobs
    if processes == 1:
        yield from map(_results_of, range(len(jobs)))
        return
    with multiprocessing.get_context("fork").Pool(processes) as pool:
        yield from pool.imap(_results_of, range(len(jobs)))


def _results_by_part(jobs: Sequence[suite.Job], processes: int, runs_file: TextIO | None) -> dict[str, list[Result]]:
    found: dict[str, list[Result]] = {}
    done = zip(jobs, _results(jobs, processes), strict=True)
    for job, results in track(
        done, "replaying", len(jobs), console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
    ):
        found.setdefault(job.part, []).extend(results)
        if runs_file:
            for record in (record for result in results for record in result.records()):
                print(json.dumps({"part": job.part, **record}), file=runs_file, flush=True)
    return found


def _worlds(args: argparse.Namespace) -> list[world.World]:
    sweeps = read_sweeps([args.sweeps / "sweeps" if (args.sweeps / "sweeps").is_dir() else args.sweeps])
    folds = (world.TUNING_FOLD,) if args.tuning else world.REPORTED_FOLDS[: 1 if args.quick else None]
    programs = read_sweeps([args.sweeps / "programs"]) if (args.sweeps / "programs").is_dir() else []
    if not (worlds := [one for fold in folds for one in world.worlds(sweeps, fold, args.raw, programs)]):
        raise InputError(f"{args.sweeps} has too few applications that were swept at every clock")
    return worlds


def _cuda_worlds(args: argparse.Namespace) -> list[world.World]:
    programs, kernels = (read_sweeps([args.sweeps / name]) for name in ("programs", "sweeps"))
    return cuda.worlds(programs, kernels, (world.TUNING_FOLD,) if args.tuning else world.REPORTED_FOLDS)


def run(args: argparse.Namespace) -> None:
    if args.jobs < 1 or not args.seconds >= 1:
        raise InputError("--jobs and --seconds must be 1 or more")
    if args.plot:
        plots.check(args.plot)
        if "streams" not in args.parts:
            raise InputError("--plot needs the part `streams`")
    with args.runs.open("w") if args.runs else contextlib.nullcontext() as runs_file:
        worlds = _worlds(args)
        jobs = suite.jobs(worlds, args.seed, args.quick, args.seconds, args.parts, args.shapes)
        if "cuda" in args.parts and (args.sweeps / "programs").is_dir():
            jobs += suite.cuda_jobs(_cuda_worlds(args), args.seed, args.quick, args.seconds)
        elif list(args.parts) == ["cuda"]:
            raise InputError(f"the part `cuda` needs the sweeps of whole programs in {args.sweeps / 'programs'}")
        jobs = [replace(job, traces=args.traces) for job in jobs if not args.only or job.seed in args.only]
        if args.only and not jobs:
            raise InputError("--only names no stream of this --seed")
        if args.traces:
            args.traces.mkdir(parents=True, exist_ok=True)
        found = {"format": 1, "seconds": args.seconds, **figures(_results_by_part(jobs, args.jobs, runs_file))}
    if "cost" in args.parts:
        found["quick_kernels"] = suite.cost(worlds, args.seed)
    if args.json:
        print(json.dumps(found, indent=1))
    else:
        show.tables(found)
    if args.plot:
        show.plot(found, args.plot)


def main() -> int:
    parser = argparse.ArgumentParser(prog="replay", description="Replay the governor over measured sweeps.")
    parser.add_argument("sweeps", nargs="?", type=Path, default=FOLDER.parents[2] / "shared", help="default: ../shared")
    parser.add_argument("--quick", action="store_true", help="one stream of each shape")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="processes to run on")
    parser.add_argument("--shapes", nargs="+", choices=shapes.SHAPES, default=tuple(shapes.SHAPES), metavar="NAME")
    parser.add_argument("--parts", nargs="+", choices=suite.PARTS, default=suite.PARTS)
    parser.add_argument("--seconds", type=float, default=suite.SECONDS, help="of each stream at stock")
    parser.add_argument("--runs", type=Path, metavar="FILE", help="write a line of JSON for each run")
    parser.add_argument("--only", nargs="+", type=int, metavar="SEED", help="only these streams, as --runs names them")
    parser.add_argument("--traces", type=Path, metavar="FOLDER", help="keep first runs' traces for `clfreq explain`")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--plot", type=Path, metavar="FILE")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tuning", action="store_true", help="use the applications that the governor was tuned on")
    parser.add_argument("--raw", action="store_true", help="do not smooth a sweep of over 100 clocks")
    try:
        run(parser.parse_args())
    except (InputError, OSError) as error:
        print(f"replay: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
