"""python benchmarks/cuda_programs [--parts PART…] [--keep FOLDER] [PROGRAM…]

It needs an NVIDIA GPU, nvcc, PyTorch, JAX and CuPy, and only observes.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
import traceback
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])

from cuda_programs import parts  # noqa: E402

PROGRAMS = ("training", "compiled", "decoding", "graph", "jax", "cupy", "streams", "launches", "paced")
PARTS = ("counts", "progress", "cost", "phases", "governor")
COSTED, BUSIEST = ("training", "decoding", "graph", "launches"), ("decoding", "launches", "paced")


def _measure(program: str, args: argparse.Namespace, scratch: Path) -> None:
    kept = args.keep or scratch
    if {"counts", "progress"} & set(args.parts) and program != "paced":
        stream = parts.counts(program, scratch, kept)
        if "progress" in args.parts:
            parts.progress(program, scratch, kept, sum(map(len, stream["streams"])))
    if "cost" in args.parts and program in COSTED:
        parts.cost(program, scratch, args.pairs)
    if "phases" in args.parts and program == "training":
        parts.phases(scratch, kept)
    if "governor" in args.parts and program in BUSIEST:
        parts.governor(program, scratch, (args.seconds / 3,) * 3)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python benchmarks/cuda_programs", description=__doc__.splitlines()[-1])
    parser.add_argument("programs", nargs="*", metavar="PROGRAM", help=f"{', '.join(PROGRAMS)} (default: all)")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--pairs", type=int, default=3, help="of processes, for the cost (default: 3)")
    parser.add_argument("--seconds", type=float, default=30.0, help="for which the governor is watched (default: 30)")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="where to leave traces, reports and streams")
    args, has_failed = parser.parse_args(), False
    if unknown := [name for name in args.programs if name not in PROGRAMS]:
        parser.error(f"there is no program {unknown[0]}: choose from {', '.join(PROGRAMS)}")
    if args.keep:
        args.keep.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        for program in args.programs or PROGRAMS:
            print(program, flush=True)
            try:
                _measure(program, args, Path(scratch))
            except Exception:  # time on a GPU is dear, so the other programs still run
                traceback.print_exc()
                has_failed = True
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
