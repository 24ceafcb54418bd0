"""``clfreq doctor``."""

from __future__ import annotations

import argparse
import json

from clfreq.cli.checks import examine
from clfreq.core.errors import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    checks = list(examine())
    if args.json:
        print(json.dumps({"format": 1, "checks": [check._asdict() for check in checks]}))
    else:
        for name, status, detail, mend in checks:
            print(f"{status.upper() if status == 'fail' else status:5} {name:12} {printable(detail)}")
            if mend:
                print(f"{'':18} $ {printable(mend)}")
    return int(any(check.status == "fail" for check in checks))
