"""python benchmarks/replay [SWEEPS] [--quick] [--json] [--plot FILE]"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

from rich.console import Console
from rich.progress import track

from clfreq.core.errors import InputError
from clfreq.reports import plots
from clfreq.training.sweeps import read_sweeps

FOLDER = Path(__file__).resolve().parent
sys.path[0] = str(FOLDER.parent)

from replay import show, suite, world  # noqa: E402


def run(args: argparse.Namespace) -> None:
    if args.plot:
        plots.check(args.plot)
    sweeps = read_sweeps([args.sweeps / "sweeps" if (args.sweeps / "sweeps").is_dir() else args.sweeps])
    folds = (world.TUNING_FOLD,) if args.tuning else world.REPORTED_FOLDS[: 1 if args.quick else None]
    worlds = [one for fold in folds for one in world.worlds(sweeps, fold, args.raw)]
    if not worlds:
        raise InputError(f"{args.sweeps} has too few applications that were swept at every clock")
    results: dict[str, list[suite.Result]] = {}
    for part, jobs in suite.jobs(worlds, args.seed, args.quick).items():
        shown = track(jobs, part, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())
        results[part] = [result for job in shown for result in job()]
    figures = {"format": 1, **suite.figures(results), "quick_kernels": suite.quick_kernels(worlds, args.seed)}
    if args.json:
        print(json.dumps(figures, indent=1))
    else:
        show.tables(figures)
    if args.plot:
        show.plot(figures, args.plot)


def main() -> int:
    parser = argparse.ArgumentParser(prog="replay", description="Replay the governor over measured sweeps.")
    parser.add_argument("sweeps", nargs="?", type=Path, default=FOLDER.parents[2] / "shared", help="default: ../shared")
    parser.add_argument("--quick", action="store_true", help="one stream of each shape")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--plot", type=Path, metavar="FILE")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tuning", action="store_true", help="use the applications that the governor was tuned on")
    parser.add_argument("--raw", action="store_true", help="do not smooth a sweep of over 100 clocks")
    try:
        run(parser.parse_args())
    except InputError as error:
        print(f"replay: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
