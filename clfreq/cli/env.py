"""``clfreq env``."""

import argparse
import json
import shlex

from clfreq.taps import routes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON in place of shell commands")
    parser.epilog = 'After eval "$(clfreq env)", CLFREQ_POLICY or CLFREQ_MODE=observe takes effect in any program.'


def run(args: argparse.Namespace) -> int:
    variables = routes.variables()
    if args.json:
        print(json.dumps({"format": 1, "variables": variables}))
    else:
        print(*(f"export {name}={shlex.quote(value)}" for name, value in variables.items()), sep="\n")
    return 0
