"""``clfreq compare -- COMMAND``."""

from __future__ import annotations

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from clfreq.cli.report import show
from clfreq.cli.run import add_settings, command_of, variables_of
from clfreq.core import settings
from clfreq.core.errors import InputError, say
from clfreq.reports import comparison, reader, words
from clfreq.reports.words import Entry

MAX_RUNS = 1000
_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class _Stopped(Exception):
    def __init__(self, cause: str, status: int) -> None:
        super().__init__(cause)
        self.status = status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--runs", type=int, default=5, metavar="N", help="on each side, after one warm-up (default 5)")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    add_settings(parser)


def _environment(args: argparse.Namespace) -> dict[str, str]:
    env = {**os.environ, **variables_of(args)}
    if (mode := settings.parse(*(env.get(name, "") for name in settings.VARIABLES)).mode) != "control":
        raise InputError(f"CLFREQ_MODE={mode} forbids setting clocks, so there is nothing to compare stock with")
    if not 2 <= args.runs <= MAX_RUNS:
        raise InputError(f"--runs is {args.runs}: an interval needs at least 2, and the limit is {MAX_RUNS}")
    return env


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

    def run(self, label: str, mode: str) -> tuple[float, Entry]:
        self._path.unlink(missing_ok=True)
        wrapped = [sys.executable, "-m", "clfreq", "run", "--no-summary", "--", *self._command]
        env = self._env | {"CLFREQ_MODE": mode, "CLFREQ_REPORT": str(self._path).replace("%", "%%")}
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
        report = reader.skim(self._path) if self._path.exists() else None
        if not report or not report["kernels"]:
            raise _Stopped(f"no kernel launch was reported in {label}", 1)
        if mode == "control" and not any(gpu["controlled"] for gpu in report["gpus"]):
            raise _Stopped(f"clocks could not be controlled in {label}", 1)
        say(f"{label}: {words.seconds(took_s)}")
        return took_s, report


def run(args: argparse.Namespace) -> int:
    command, env = command_of(args), _environment(args)
    runs: dict[str, list[tuple[float, Entry]]] = {"observe": [], "control": []}
    status = 0
    with tempfile.TemporaryDirectory(prefix="clfreq-") as folder:
        runner = _Runner(command, env, Path(folder))
        try:
            runner.run("the warm-up", "control")
            for pair in range(1, args.runs + 1):
                for mode in list(runs)[:: 1 if pair % 2 else -1]:  # so that neither side always has the cooler GPU
                    side = "at stock" if mode == "observe" else "under the policy"
                    runs[mode].append(runner.run(f"run {pair} of {args.runs} {side}", mode))
        except _Stopped as stop:
            say(f"{stop}; the comparison ends here")
            status = stop.status
    if (pairs := min(map(len, runs.values()))) >= 2:
        result = comparison.compare(runs["observe"][:pairs], runs["control"][:pairs])
        show(json.dumps(result) if args.json else comparison.render(result))
    return status
