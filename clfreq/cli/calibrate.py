"""``clfreq calibrate``: measure kernels over the GPU's clocks, for ``clfreq train``."""

from __future__ import annotations

import argparse
import json
import re
from dataclasses import replace
from pathlib import Path

from clfreq.cli.predict import parse_argument, parse_global_size
from clfreq.core.errors import InputError, printable, say
from clfreq.system import terminal
from clfreq.training import cases
from clfreq.training.calibration_folder import Folder

FORMAT = 1


def _positive(text: str) -> int:
    if not re.fullmatch(r"\s*[1-9]\d{0,11}\s*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    what = "a FILE.cl, or a folder of applications (default: the micro-benchmarks)"
    add("source", nargs="?", type=Path, metavar="SOURCE", help=what)
    add("--output", type=Path, default="sweep", metavar="FOLDER", help="what it holds is kept (default: %(default)s)")
    add("--quick", action="store_true", help="fewer clocks and micro-benchmarks: under five minutes")
    add("--pairs", type=_positive, metavar="N", help="how many clock pairs to sample (default: 40; 10 with --quick)")
    add("--size", type=_positive, action="append", default=[], metavar="N", help="an input size; repeatable")
    add("--global", dest="sizes", action="append", default=[], metavar="X[,Y[,Z]]", help="for FILE.cl; repeatable")
    add("--arg", action="append", default=[], metavar="NAME=VALUE", help="for FILE.cl: a scalar, or a buffer's length")
    add("--options", default="", help='for FILE.cl: build options, such as "-DN=4"')
    add("--json", action="store_true", help="print JSON")
    # argparse takes the value in --options -DN=4 for a flag, unless it looks like a negative number.
    parser._negative_number_matcher = re.compile(r"-(?!h$)[^-]")


def _cases(args: argparse.Namespace) -> list[cases.Case]:
    if args.source and not args.source.exists():
        raise InputError(f"there is no {args.source}")
    if args.source and not args.source.is_dir():
        if args.size or not args.sizes:
            raise InputError("give a kernel's sizes with --global, as in --global 512,512")
        sizes = list(dict.fromkeys(tuple(parse_global_size(text) or ()) for text in args.sizes))
        return cases.file_cases(args.source, args.options, sizes, dict(map(parse_argument, args.arg)))
    if args.sizes or args.arg or args.options:
        raise InputError("--global, --arg and --options describe a FILE.cl")
    if args.source:
        return cases.application_cases(args.source, args.size)
    return [
        replace(case, name=f"{case.name}@{size}") if args.size else case
        for size in dict.fromkeys(args.size or cases.MICRO_SIZES[:1])
        for case in cases.micro_cases(size, args.quick)
    ]


def run(args: argparse.Namespace) -> int:
    from clfreq.training import calibration  # needs pyopencl, which --help does not

    chosen, effort = _cases(args), calibration.QUICK if args.quick else calibration.FULL
    device, gpu = calibration.find_gpu()
    folder, name = Folder(args.output, gpu.table, gpu.simulated), "simulated " * gpu.simulated + gpu.name
    try:
        with terminal.progress(name) as show:
            calibration.calibrate(device, gpu, chosen, folder, replace(effort, pairs=args.pairs or effort.pairs), show)
    except KeyboardInterrupt:
        say(f"interrupted; the same command goes on from what is in {args.output}")
        raise
    rows, clamped = (sum(map(len, each.values())) for each in (folder.rows, folder.clamped))
    if args.json:
        facts = {"gpu": gpu.name, "simulated": gpu.simulated, "path": str(args.output)}
        print(json.dumps({"format": FORMAT, **facts, "rows": rows, "clamped": clamped}))
    else:
        print(printable(f"{args.output} holds {rows} measurements of {len(folder.rows)} workloads on the {name}."))
        if clamped:
            print(f"{clamped} more were dropped, as the GPU did not hold their clocks.")
        print(printable(f"Next: clfreq train {args.output}"))
    return 0
