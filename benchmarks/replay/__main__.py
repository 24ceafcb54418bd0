"""python benchmarks/replay [SWEEPS] [--quick] [--jobs N] [--seed N,N] [--json | --markdown] [--plot FILE]"""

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

from replay import page, show, suite  # noqa: E402
from replay.figures import Figures, figures, over_seeds  # noqa: E402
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


def _figures_by_seed(jobs: Sequence[tuple[int, suite.Job]], processes: int, runs: TextIO | None) -> dict[str, Figures]:
    """Each job comes with the ``--seed`` that drew it."""
    found: dict[int, dict[str, list[Result]]] = {}
    done = zip(jobs, _results([job for _, job in jobs], processes), strict=True)
    for (seed, job), results in track(
        done, "replaying", len(jobs), console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
    ):
        found.setdefault(seed, {}).setdefault(job.part, []).extend(results)
        if runs:
            for record in (record for result in results for record in result.records()):
                print(json.dumps({"part": job.part, "drawn_by": seed, **record}), file=runs, flush=True)
    return {str(seed): figures(by_part) for seed, by_part in found.items()}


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


def _chosen_jobs(args: argparse.Namespace, worlds: list[world.World], seeds: list[int]) -> list[tuple[int, suite.Job]]:
    names = [shape for name in args.shapes for shape in suite.GROUPS.get(name, [name])]
    cuda_worlds = (
        _cuda_worlds(args) if {"cuda", "forecast"} & set(args.parts) and (args.sweeps / "programs").is_dir() else []
    )
    if not cuda_worlds and list(args.parts) == ["cuda"]:
        raise InputError(f"the part `cuda` needs the sweeps of whole programs in {args.sweeps / 'programs'}")
    found = []
    for seed in seeds:
        jobs = suite.jobs(worlds, seed, args.quick, args.seconds, args.parts, names) if worlds else []
        of_cuda = suite.cuda_jobs(cuda_worlds, seed, args.quick, args.seconds or suite.SECONDS)
        jobs += of_cuda if "cuda" in args.parts else []
        if "forecast" in args.parts:
            streams = suite.jobs(worlds, seed, args.quick, args.seconds, ["streams"], names)
            jobs += suite.forecast_jobs([*streams, *of_cuda])
        if "unlike" in args.parts:
            jobs += suite.unlike_jobs(seed, args.quick, args.seconds or suite.SECONDS)
        found += [(seed, replace(job, traces=args.traces)) for job in jobs if not args.only or job.seed in args.only]
    if args.only and not found:
        raise InputError("--only names no stream of this --seed")
    if not found and "cost" not in args.parts:
        raise InputError("these --parts have none of these --shapes")
    return found


def _replayed(args: argparse.Namespace) -> Figures:
    if args.jobs < 1 or not (args.seconds is None or args.seconds >= 1):
        raise InputError("--jobs and --seconds must be 1 or more")
    if args.plot and "streams" not in args.parts:
        raise InputError("--plot needs the part `streams`")
    seeds = list(dict.fromkeys(args.seed or [0]))
    with args.runs.open("w") if args.runs else contextlib.nullcontext() as runs_file:
        worlds = _worlds(args) if set(args.parts) - {"cuda", "unlike"} else []
        jobs = _chosen_jobs(args, worlds, seeds)
        if args.traces:
            args.traces.mkdir(parents=True, exist_ok=True)
        by_seed = _figures_by_seed(jobs, args.jobs, runs_file)
    found = {"format": 1, "seconds": args.seconds or suite.SECONDS, **over_seeds(by_seed)}
    if "cost" in args.parts:
        found["quick_kernels"] = suite.cost(worlds, seeds[0])
    return found


def _loaded(paths: Sequence[Path]) -> Figures:
    """The files may be of other seeds, or of other parts. Where they overlap, the later one counts."""
    found: Figures = {}
    by_seed: dict[str, Figures] = {}
    for path in paths:
        try:
            one = json.loads(path.read_text())
            for seed, some in one["by_seed"].items():
                by_seed.setdefault(seed, {}).update(some)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"{path} is not what --json prints") from None
        found.update(one)
    return {**found, **over_seeds(by_seed)}


def run(args: argparse.Namespace) -> None:
    if args.plot:
        plots.check(args.plot)
    found = _loaded(args.load) if args.load else _replayed(args)
    if args.plot and "all" not in found:
        raise InputError("--plot needs the part `streams`")
    if args.json:
        print(json.dumps(found, indent=1))
    elif args.markdown:
        print(page.markdown(found))
    else:
        show.tables(found)
    if args.plot:
        show.plot(found, args.plot)


def _seeds(text: str) -> list[int]:
    try:
        return [int(one) for one in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is neither a whole number nor a list like 1,2,3") from None


def main() -> int:
    parser = argparse.ArgumentParser(prog="replay", description="Replay the governor over measured sweeps.")
    parser.add_argument("sweeps", nargs="?", type=Path, default=FOLDER.parents[2] / "shared", help="default: ../shared")
    parser.add_argument("--quick", action="store_true", help="one stream of each shape")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="processes to run on")
    names, groups = [*suite.GROUPS, *shapes.SHAPES], f"shapes, or groups of them: {', '.join(suite.GROUPS)}"
    parser.add_argument("--shapes", nargs="+", choices=names, default=["all"], metavar="NAME", help=groups)
    parser.add_argument("--parts", nargs="+", choices=suite.PARTS, default=suite.PARTS)
    parser.add_argument("--seconds", type=float, help="of each stream at stock; default: 60, and 25 in `peer`")
    parser.add_argument("--runs", type=Path, metavar="FILE", help="write a line of JSON for each run")
    parser.add_argument("--only", nargs="+", type=int, metavar="SEED", help="only these streams, as --runs names them")
    parser.add_argument("--traces", type=Path, metavar="FOLDER", help="keep first runs' traces for `clfreq explain`")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true")
    output.add_argument("--markdown", action="store_true", help="print the tables of docs/replay.md")
    parser.add_argument("--load", nargs="+", type=Path, metavar="FILE", help="run nothing: show what --json printed")
    parser.add_argument("--plot", type=Path, metavar="FILE")
    parser.add_argument("--seed", type=_seeds, action="extend", help="repeat it, or give 1,2,3, for their mean")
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
