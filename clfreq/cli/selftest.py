"""``clfreq selftest``: prove control and savings on this machine's GPU."""

from __future__ import annotations

import argparse
import json
import signal

from clfreq.core.errors import say
from clfreq.selftest import steps
from clfreq.selftest.session import Pace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")


def _announce(step: steps.Step) -> None:
    say(f"step {steps.STEPS.index(step) + 1} of {len(steps.STEPS)}: {step.name}")


def run(args: argparse.Namespace) -> int:
    stopped_by = signal.SIGINT.value

    def stop(number: int, _: object) -> None:
        nonlocal stopped_by
        stopped_by = number
        raise KeyboardInterrupt

    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, stop)
    try:
        result = steps.run(_announce, Pace())
    except KeyboardInterrupt:
        return 128 + stopped_by
    print(json.dumps(result.to_dict()) if args.json else result)
    return 1 if result.failed else 0
