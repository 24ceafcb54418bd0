"""``clfreq report FILE.json...``."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

from clfreq.core.errors import InputError
from clfreq.reports import Report
from clfreq.reports.merge import merge


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE.json", help="several are merged into one")
    parser.add_argument("--output", type=Path, metavar="F", help="write a .json or .html file in place of the table")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")


def show(text: str) -> None:
    """Print it, also where the locale lacks some of its characters."""
    print(text.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding), flush=True)


def run(args: argparse.Namespace) -> int:
    if args.output and args.output.suffix.lower() not in (".json", ".html"):
        raise InputError(f"the report {args.output} must be a .json or .html file")
    data = merge(args.files)
    if args.output:
        Report(data).save(args.output)
    if args.json:
        print(json.dumps(data))
    elif not args.output:
        show(str(Report(data)))
    return 0
