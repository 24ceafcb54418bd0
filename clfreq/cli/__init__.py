"""The ``clfreq`` command. Each subcommand is a module with ``add_arguments(parser)`` and ``run(args)``."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
from typing import NoReturn

from clfreq import __version__
from clfreq.core.errors import ControlError, InputError, say

COMMANDS = {
    "run": "run an unmodified program with its GPU's clocks chosen, set and restored",
    "env": "print the variables to export in place of the wrapper",
    "predict": "show a kernel's features, its Pareto set and each policy's choice; needs no GPU",
    "report": "show the report of a run, or merge those of its ranks",
    "compare": "measure a program's time and energy at stock and under the policy",
    "explain": "say why each clock was chosen, from a job's CLFREQ_TRACE",
    "profiles": "list or clear what earlier runs have learned",
    "doctor": "say what works here, what does not, and how to mend it",
    "selftest": "prove, in about a minute, that this GPU's clocks are set and restored and that energy is saved",
    "status": "show each GPU's clocks and leases",
    "serve": "run the keeper as a system service, or install it as one",
    "reset": "undo what the journal says was left behind",
    "calibrate": "measure kernels over the GPU's clocks, for clfreq train",
    "train": "fit a model to measured sweeps",
    "evaluate": "score the models on measured sweeps, each application with its family left out",
    "activity": "predict cache misses or other events from counts over time",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def _dispatch(argv: list[str]) -> int:
    parser = Parser(prog="clfreq", description="Saves GPU energy for unmodified OpenCL and CUDA programs.")
    parser.add_argument("--version", action="version", version=f"clfreq {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary[0].upper() + summary[1:] + ".")
        if argv[:1] == [name]:  # the others' imports would slow the start
            module = importlib.import_module(f"clfreq.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    status: int = args.run(args)
    if sys.stdout:
        sys.stdout.flush()
    return status


def main(argv: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # for a user's names in an ASCII locale
    try:
        return _dispatch(sys.argv[1:] if argv is None else argv)
    except (InputError, ControlError) as error:
        say(error)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
