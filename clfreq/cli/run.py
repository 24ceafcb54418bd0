"""``clfreq run -- COMMAND``."""

from __future__ import annotations

import argparse
import os
import sys

from clfreq.core import settings
from clfreq.core.errors import ControlError, InputError, say
from clfreq.system import limits
from clfreq.taps import routes, wrapper


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--policy", metavar="P", help="fastest, greenest, balanced (the default), edp or ed2p")
    parser.add_argument("--max-slowdown", metavar="S", help="a limit on the slowdown, like 0.03 or 3%%")
    parser.add_argument(
        "--limit-on", metavar="T", help="wall (the default): short gaps count as time; gpu: the GPU's work alone does"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND")


def variables_of(args: argparse.Namespace) -> dict[str, str]:
    """The variables that stand for the flags of ``add_settings``. Raises InputError."""
    values = settings.resolve(args.policy, args.max_slowdown)
    if args.limit_on is not None:
        values["CLFREQ_LIMIT_ON"] = settings.parse_word("--limit-on", args.limit_on, settings.LIMITS_ON)
    return {name: value for name, value in values.items() if value}


def command_of(args: argparse.Namespace) -> list[str]:
    command: list[str] = args.command[args.command[:1] == ["--"] :]
    if not command:
        raise InputError("name a command after --, as in: clfreq run -- python app.py")
    return command


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--mode", metavar="M", help="control (the default); observe: set nothing, and forecast; off")
    parser.add_argument("--report", metavar="F", help="a .json or .html file; %%r, %%h, %%p, %%j: rank, host, PID, job")
    parser.add_argument(
        "--summary",
        action=argparse.BooleanOptionalAction,
        help="print the report on standard error at the end (default: if that is a terminal)",
    )
    add_settings(parser)


def _report_path(name: str) -> str:
    """Checked before the job starts, and not after it has run."""
    folder = os.path.dirname(path := os.path.abspath(name))
    if not name.lower().endswith((".json", ".html")):
        raise InputError(f"the report {name} must be a .json or .html file")
    if "%" not in folder and not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"cannot write the report {name}: {folder} is missing or read-only")
    return path


def _why_no_launch(command: list[str], used_an_api: bool) -> str:
    import shutil

    if used_an_api:
        return "the program used OpenCL or CUDA but launched no kernel"
    if (path := shutil.which(command[0])) and os.stat(path).st_mode & 0o6000:
        return f"{command[0]} is set-user-ID, so it ignores LD_PRELOAD"
    return "it made no OpenCL or CUDA call, or it clears its environment, enters a container or links OpenCL statically"


def run(args: argparse.Namespace) -> int:
    command = command_of(args)
    env = {**os.environ, **variables_of(args)}
    if args.mode is not None:
        mode = settings.parse_word("--mode", args.mode, settings.MODES)
        env["CLFREQ_MODE"] = settings.resolve(mode=mode)["CLFREQ_MODE"]
    if args.report:
        env["CLFREQ_REPORT"] = _report_path(args.report)
    try:
        if settings.parse(*(env.get(name, "") for name in settings.VARIABLES)).mode == "off":
            wrapper.become(command, {**os.environ, "CLFREQ_MODE": "off"})
        if wrapper.is_wrapped_already(env):
            wrapper.become(command, env)
        if cause := limits.too_low():
            raise ControlError(cause)
        job = wrapper.Wrapper(command, {**env, **routes.variables()})
    except (InputError, ControlError) as error:
        if settings.is_strict(env.get("CLFREQ_STRICT", "")):
            raise
        say(f"{error}; running on at stock clocks")
        wrapper.become(command, {**os.environ, "CLFREQ_MODE": "off"})
    status = job.wait()
    last = job.finish() if status not in (126, 127) or job.governor else None
    for line in last.untold if last else ():
        say(line)
    if last and last.report["kernels"]:
        if sys.stderr and (args.summary or (args.summary is None and os.isatty(2))):
            from clfreq.reports import Report

            print(Report(last.report), file=sys.stderr)
    elif job.governor and not last:
        if env.get("CLFREQ_REPORT"):
            say("no report was written, since the governor did not live to the end")
    elif status == 0 and not (last and last.report["notes"]):
        say(f"no kernel launch was seen: {_why_no_launch(command, bool(last and last.report['ranks'][0]['pid']))}")
    has_failed = last and last.failed and settings.is_strict(env.get("CLFREQ_STRICT", ""))
    return wrapper.end_like(status or int(bool(has_failed)))
