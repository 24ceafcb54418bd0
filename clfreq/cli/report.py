"""``clfreq report FILE.json...``, or of folders."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

from clfreq.core.errors import InputError
from clfreq.reports import Report, spreadsheet
from clfreq.reports.merge import merge


def add_arguments(parser: argparse.ArgumentParser) -> None:
    files = "several are merged into one; a folder stands for the reports in and below it"
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE.json", help=files)
    output = "write a .json or .html file in place of the table, or a .csv file with a row for each rank and GPU"
    parser.add_argument("--output", type=Path, metavar="F", help=output)
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")


def show(text: str) -> None:
    """Print it, also where the locale lacks some of its characters."""
    print(text.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding), flush=True)


def run(args: argparse.Namespace) -> int:
    suffix = args.output.suffix.lower() if args.output else None
    if suffix not in (None, ".csv", ".json", ".html"):
        raise InputError(f"the report {args.output} must be a .csv, .json or .html file")
    if suffix == ".csv":
        if args.json:
            raise InputError("--json prints a merged report, which does not go with a .csv file")
        spreadsheet.save(args.files, args.output)
        return 0
    data = merge(args.files, is_whole=args.json or suffix == ".json", output=args.output)
    if args.output:
        Report(data).save(args.output)
    if args.json:
        print(json.dumps(data))
    elif not args.output:
        show(str(Report(data)))
    return 0
