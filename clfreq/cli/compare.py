"""``clfreq compare -- COMMAND``."""

from __future__ import annotations

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from clfreq.cli.report import show
from clfreq.cli.run import add_settings, command_of, variables_of
from clfreq.core import settings
from clfreq.core.errors import InputError, say
from clfreq.core.policy import Policy
from clfreq.reports import comparison, fixed_clock, reader, words
from clfreq.reports.comparison import FixedArm, Run
from clfreq.reports.words import Entry

MAX_RUNS = 1000
BEST = "best"
_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class _Stopped(Exception):
    def __init__(self, cause: str, status: int) -> None:
        super().__init__(cause)
        self.status = status


@dataclass
class _Arm:
    where: str  # as in "run 1 of 5 at stock"
    variables: Mapping[str, str]
    runs: list[Run] = field(default_factory=list)


def _fixed_clocks(text: str) -> list[str]:
    """Each is BEST, or a number of MHz."""
    clocks = re.sub(r"(?<=\d)\s*mhz", "", text.lower()).replace(",", " ").replace(";", " ").split()
    if not clocks or not all(re.fullmatch(rf"{BEST}|[1-9][0-9]{{1,4}}", clock) for clock in clocks):
        raise argparse.ArgumentTypeError(f"{text!r} is not {BEST}, or core clocks in MHz like 1200,1005")
    return clocks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--runs", type=int, default=5, metavar="N", help="on each side, after one warm-up (default 5)")
    parser.add_argument(
        "--fixed",
        type=_fixed_clocks,
        action="extend",
        default=[],
        metavar="MHZ,...",
        help=f"also run at each of these core clocks; {BEST} is the one that the warm-up predicts for the whole job",
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    add_settings(parser)


def _checked_policy(args: argparse.Namespace, env: Mapping[str, str]) -> Policy:
    asked = settings.parse(*(env.get(name, "") for name in settings.VARIABLES))
    if asked.mode != "control":
        raise InputError(f"CLFREQ_MODE={asked.mode} forbids setting clocks, so there is nothing to compare stock with")
    if not 2 <= args.runs <= MAX_RUNS:
        raise InputError(f"--runs is {args.runs}: an interval needs at least 2, and the limit is {MAX_RUNS}")
    return asked.policy


class _Runner:
    """Runs the command under the wrapper. A signal goes on to it, and the comparison ends once it has."""

    def __init__(self, command: list[str], env: dict[str, str], folder: Path) -> None:
        self._command, self._env, self._path = command, env, folder / "report.json"
        self._child: subprocess.Popen[bytes] | None = None
        self._signal = 0
        for number in _STOPS:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._stop)

    def _stop(self, number: int, _: object) -> None:
        self._signal = number
        if self._child:
            self._child.send_signal(number)

    def run(self, label: str, variables: Mapping[str, str]) -> Run:
        self._path.unlink(missing_ok=True)
        wrapped = [sys.executable, "-m", "clfreq", "run", "--no-summary", "--", *self._command]
        env = {**self._env, **variables, "CLFREQ_REPORT": str(self._path).replace("%", "%%")}
        began_s, status = time.monotonic(), 0
        if not self._signal:
            self._child = subprocess.Popen(wrapped, env=env, stdin=subprocess.DEVNULL, stdout=2)
            status = self._child.wait()
        took_s = time.monotonic() - began_s
        if self._signal:
            raise _Stopped("interrupted", 128 + self._signal)
        if status:
            how = f"exited with status {status}" if status > 0 else f"was ended by signal {-status}"
            raise _Stopped(f"the command {how} in {label}", status if status > 0 else 128 - status)
        report = reader.read(self._path) if self._path.exists() else None
        if not report or not report["kernels"]:
            raise _Stopped(f"no kernel launch was reported in {label}", 1)
        if env["CLFREQ_MODE"] == "control" and not any(gpu["controlled"] for gpu in report["gpus"]):
            cause = next((f" ({gpu['why_not']})" for gpu in report["gpus"] if gpu.get("why_not")), "")
            raise _Stopped(f"clocks could not be controlled in {label}{cause}", 1)
        say(f"{label}: {words.seconds(took_s)}")
        return Run(took_s, report)


def _fixed_arms(clocks: Sequence[str], best_mhz: int | None) -> dict[int, _Arm]:
    """By core clock, so that one which is named twice runs once."""
    cores_mhz = filter(None, (best_mhz if clock == BEST else int(clock) for clock in clocks))
    held = {"CLFREQ_MODE": "control", "CLFREQ_SWITCH": "auto"}  # "launch" would restore after each kernel
    return {mhz: _Arm(f"at {mhz} MHz", held | {"CLFREQ_CLOCKS": str(mhz)}) for mhz in cores_mhz}


def _best_mhz(warm_up: Entry, policy: Policy) -> int:
    if not (core_mhz := fixed_clock.best_mhz(warm_up, policy)):
        raise _Stopped("the warm-up timed no kernel, so it predicts no best clock", 1)
    say(f"the best fixed clock is predicted to be {core_mhz} MHz")
    return core_mhz


def run(args: argparse.Namespace) -> int:
    command, env = command_of(args), {**os.environ, **variables_of(args)}
    policy = _checked_policy(args, env)
    stock, governed = _Arm("at stock", {"CLFREQ_MODE": "observe"}), _Arm("under the policy", {"CLFREQ_MODE": "control"})
    fixed: dict[int, _Arm] = {}
    best_mhz, rounds, status = None, 0, 0
    with tempfile.TemporaryDirectory(prefix="clfreq-") as folder:
        runner = _Runner(command, env, Path(folder))
        try:
            warm_up = runner.run("the warm-up", governed.variables)
            best_mhz = _best_mhz(warm_up.report, policy) if BEST in args.fixed else None
            fixed = _fixed_arms(args.fixed, best_mhz)
            arms = [stock, governed, *fixed.values()]
            while rounds < args.runs:
                for arm in arms:
                    arm.runs.append(runner.run(f"run {rounds + 1} of {args.runs} {arm.where}", arm.variables))
                arms.reverse()  # so that none always has the cooler GPU
                rounds += 1
        except _Stopped as stop:
            say(f"{stop}; the comparison ends here")
            status = stop.status
    if rounds >= 2:
        rivals = [FixedArm(mhz, mhz == best_mhz, arm.runs[:rounds]) for mhz, arm in fixed.items()]
        result = comparison.compare(stock.runs[:rounds], governed.runs[:rounds], rivals)
        show(json.dumps(result) if args.json else comparison.render(result))
    return status
