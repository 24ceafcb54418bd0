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
from clfreq.reports import symbols, words

FORMAT = 1
_AT_FIRST = trace.Decided(NO_LEASE, Reason.IDLE, "")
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


class Reading:
    """One pass through a trace, which keeps none of its turns. Raises InputError."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.release = __version__  # that wrote it
        self.gpus: list[trace.Loop] = []
        self.cut: trace.Cut | None = None  # the latest

    def turns(self) -> Iterator[tuple[float, trace.Turn]]:
        """Each with the seconds since the first."""
        began_s = None
        for line in trace.read(self.path):
            match line:
                case trace.Turn():
                    began_s = line.at_s if began_s is None else began_s
                    yield line.at_s - began_s, line
                case trace.Loop():
                    self.gpus.append(line)
                case trace.Head():
                    self.release = line.clfreq
                case trace.Cut():
                    self.cut = line

    @property
    def heading(self) -> dict[str, Any]:
        return {"format": FORMAT, "gpus": [gpu.name for gpu in self.gpus]}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trace", type=Path, metavar="TRACE", help="a file that CLFREQ_TRACE named")
    parser.add_argument("--check", action="store_true", help="decide again, and exit 1 if a decision differs")
    parser.add_argument("--json", action="store_true", help="print JSON")


def _change(name: str, ratio: Ratio | None) -> list[str]:
    return [f"{name} {ratio.value - 1:+.1%} ± {INTERVAL_90 * ratio.value * ratio.error:.1%}"] if ratio else []


def _outline(decided: trace.Decided) -> str:
    advice = f", would choose {trace.wish_in_words(decided.advice)}" if decided.advice else ""
    return f"{trace.wish_in_words(decided.wish)}: {printable(decided.reason.words(decided.policy))}{advice}"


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
    served = words.shorten(symbols.readable(", ".join(decided.workloads)), 80)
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


def _explain(reading: Reading, as_json: bool) -> int:
    steps = [Step(turn.gpu, at_s, turn.decided) for at_s, turn in reading.turns() if turn.decided]
    if reading.cut and reading.cut.is_last:
        say("the trace reached its size limit, so it lacks the later decisions")
    if as_json:
        print(json.dumps(reading.heading | {"decisions": [_entry(step) for step in steps]}))
        return 0
    for number, gpu in enumerate(reading.gpus):
        print(f"GPU {number}: {words.shorten(gpu.name)}")
    for step in steps:
        print(_sentence(step, len(reading.gpus)))
    return 0


def _first_difference(reading: Reading) -> tuple[int, str | None]:
    """The number of turns that were played, and the first decision that differs."""
    reruns: dict[int, Rerun] = {}
    recorded: dict[int, trace.Decided] = {}
    played = 0
    for at_s, turn in reading.turns():
        if reading.cut:
            break
        then = recorded[turn.gpu] = turn.decided or recorded.get(turn.gpu, _AT_FIRST)
        try:
            rerun = reruns[turn.gpu] = reruns.get(turn.gpu) or Rerun(reading.gpus[turn.gpu])
            rerun.play(turn)
        except InputError:
            raise
        except Exception as error:  # events that no job could have sent
            raise InputError(f"{reading.path} is damaged after {words.count(played, 'turn')}: {error!r}") from None
        played += 1
        if not then.is_like(rerun.loop.decision):
            now, when = trace.describe(rerun.loop), f"at {at_s:.3f} s on GPU {turn.gpu}"
            return played, f'{when} the trace has "{_outline(then)}", and this clfreq decides "{_outline(now)}"'
    return played, None


def _check(reading: Reading, as_json: bool) -> int:
    turns, difference = _first_difference(reading)
    if reading.cut:
        say("the trace reached its size limit, so the later decisions cannot be checked")
    if as_json:
        print(json.dumps(reading.heading | {"turns": turns, "difference": difference}))
    elif difference:
        print(f"A decision differs: {difference}.")
    else:
        print(f"The same decisions in all {words.count(turns, 'turn')}.")
    if difference and reading.release != __version__:
        say(f"the trace was written by clfreq {words.shorten(reading.release, 40)}, and this is {__version__}")
    return int(bool(difference))


def run(args: argparse.Namespace) -> int:
    """Nothing is printed until the trace has been read, so that an error stands alone."""
    return (_check if args.check else _explain)(Reading(args.trace), args.json)
