"""``clfreq explain TRACE``."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from clfreq import __version__
from clfreq.core.clocks import Clocks
from clfreq.core.errors import InputError, printable, say
from clfreq.governor import trace
from clfreq.governor.control.decision import NO_LEASE, Reason
from clfreq.governor.measure.clock_space import STOCK
from clfreq.governor.measure.comparison import Signal
from clfreq.governor.measure.rates import Ratio
from clfreq.governor.rerun import Rerun
from clfreq.model.curve import INTERVAL_90
from clfreq.reports import words

FORMAT = 1
_SOURCES = {
    None: "predicted",
    Signal.LAUNCHES: "timed by its launches",
    Signal.PROGRESS: "by the program's progress",
    Signal.MEMORY: "by memory utilisation",
    Signal.PROFILE: "remembered",
}


class Step(NamedTuple):
    gpu: int
    at_s: float  # since the trace began
    decided: trace.Decided


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trace", type=Path, metavar="TRACE", help="a file that CLFREQ_TRACE named")
    parser.add_argument("--check", action="store_true", help="decide again, and exit 1 if a decision differs")
    parser.add_argument("--json", action="store_true", help="print JSON")


def _steps(lines: list[trace.Line]) -> Iterator[Step]:
    turns = [line for line in lines if isinstance(line, trace.Turn)]
    return (Step(turn.gpu, turn.at_s - turns[0].at_s, turn.decided) for turn in turns if turn.decided)


def _change(name: str, ratio: Ratio | None) -> list[str]:
    return [f"{name} {ratio.value - 1:+.1%} ± {INTERVAL_90 * ratio.value * ratio.error:.1%}"] if ratio else []


def _outline(decided: trace.Decided) -> str:
    advice = f", would choose {trace.wish_in_words(decided.advice)}" if decided.advice else ""
    return f"{trace.wish_in_words(decided.wish)}: {decided.reason.words(decided.policy)}{advice}"


def _sentence(step: Step, gpus: int) -> str:
    decided, grounds = step.decided, step.decided.grounds
    evidence = []
    if changes := _change("time", grounds.time) + _change("energy", grounds.energy):
        evidence.append(f"{', '.join(changes)}, {_SOURCES[grounds.signal]}")
    if grounds.launches_per_s:
        evidence.append(f"{grounds.launches_per_s:,.{0 if grounds.launches_per_s > 100 else 2}f} launches/s at stock")
    if grounds.in_hand_s is not None:
        evidence.append(f"{1e3 * grounds.in_hand_s:,.0f} ms of the limit in hand")
    whose = f"GPU {step.gpu}  " if gpus > 1 else ""
    served = words.shorten(", ".join(decided.workloads), 80)
    why = f" ({'; '.join(evidence)})" if evidence else ""
    return f"{step.at_s:9.3f} s  {whose}{f'[{served}] ' if served else ''}{_outline(decided)}{why}"


def _clocks(wish: object) -> dict[str, int] | str | None:
    return "stock" if wish == STOCK else wish._asdict() if isinstance(wish, Clocks) else None


def _entry(step: Step) -> dict[str, Any]:
    decided, grounds = step.decided, step.decided.grounds
    ratios = {"time": grounds.time, "energy": grounds.energy}
    return {
        "gpu": step.gpu,
        "at_s": step.at_s,
        "clocks": _clocks(decided.wish),
        "would_choose": _clocks(decided.advice),
        "reason": decided.reason.words(decided.policy),
        "for": decided.workloads,
        **{name: ratio._asdict() if ratio else None for name, ratio in ratios.items()},
        "signal": grounds.signal.value if grounds.signal else None,
        "launches_per_s": grounds.launches_per_s,
        "in_hand_s": grounds.in_hand_s,
    }


def _check(lines: list[trace.Line], path: Path) -> tuple[int, str | None]:
    """The number of turns that were played, and the first decision that differs."""
    reruns: list[Rerun] = []
    recorded: dict[int, trace.Decided] = {}
    played, began_s = 0, None
    for line in lines:
        if isinstance(line, trace.Cut):
            break
        try:
            if isinstance(line, trace.Loop):
                reruns.append(Rerun(line))
            elif isinstance(line, trace.Turn):
                reruns[line.gpu].play(line)
        except InputError:
            raise
        except Exception as error:  # events that no job could have sent
            raise InputError(f"{path} is damaged after {words.count(played, 'turn')}: {error!r}") from None
        if isinstance(line, trace.Turn):
            played, began_s = played + 1, line.at_s if began_s is None else began_s
            then = recorded[line.gpu] = line.decided or recorded.get(line.gpu, trace.Decided(NO_LEASE, Reason.IDLE, ""))
            if not then.is_like(reruns[line.gpu].loop.decision):
                now = trace.describe(reruns[line.gpu].loop)
                when = f"at {line.at_s - began_s:.3f} s on GPU {line.gpu}"
                return played, f'{when} the trace has "{_outline(then)}", and this clfreq decides "{_outline(now)}"'
    return played, None


def run(args: argparse.Namespace) -> int:
    lines = list(trace.read(args.trace))
    names = [line.name for line in lines if isinstance(line, trace.Loop)]
    result: dict[str, Any] = {"format": FORMAT, "gpus": names}
    if cuts := [line for line in lines if isinstance(line, trace.Cut)]:
        say(f"the trace reached its size limit, so it lacks the later {'decisions' if cuts[-1].is_last else 'inputs'}")
    if not args.check:
        if args.json:
            print(json.dumps(result | {"decisions": [_entry(step) for step in _steps(lines)]}))
            return 0
        for number, name in enumerate(names):
            print(f"GPU {number}: {printable(name)}")
        for step in _steps(lines):
            print(_sentence(step, len(names)))
        return 0
    turns, difference = _check(lines, args.trace)
    if args.json:
        print(json.dumps(result | {"turns": turns, "difference": difference}))
    elif not difference:
        print(f"The same decisions in all {words.count(turns, 'turn')}.")
    else:
        print(f"A decision differs: {printable(difference)}.")
    if difference and isinstance(lines[0], trace.Head) and lines[0].clfreq != __version__:
        say(f"the trace was written by clfreq {lines[0].clfreq}, and this is {__version__}")
    return int(bool(difference))
