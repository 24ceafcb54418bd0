"""The values of a plan's steps in one launch, for a sample of work-items that is fine enough for its guards."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from clfreq.analysis import sample
from clfreq.analysis.formulas import DATA
from clfreq.analysis.sample import Grid, Sample, Sampled
from clfreq.analysis.types import DEFAULT_TRIPS

MAX_TRIPS = 2.0**40
FEW_SAMPLES = 32  # if fewer run some block, the even sample says too little of how many work-items do
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_WRAPS = 2.0**32  # a remainder by this or more is how an unsigned comparison is written

Plan = dict[str, Any]
Argument = Callable[[int, int, str], float]  # by index, offset and struct format


class Evaluated(NamedTuple):
    sample: Sample
    values: list[Sampled]  # of each step

    def mean(self, step: int) -> float:
        return self.sample.mean(self.values[step])


def _trips(steps: Sampled) -> Sampled:
    if isinstance(steps, float):
        return max(steps, 0.0) + 1 if steps < MAX_TRIPS else float(DEFAULT_TRIPS)
    return np.where(steps < MAX_TRIPS, np.maximum(steps, 0.0) + 1, DEFAULT_TRIPS)


def _bitwise(op: Callable[[Any, Any], Any]) -> Callable[[Sampled, Sampled], Sampled]:
    return lambda a, b: op(np.asarray(a).astype(np.int64), np.asarray(b).astype(np.int64)) * 1.0


def _comparison(op: Callable[[Any, Any], Any]) -> Callable[[Sampled, Sampled], Sampled]:
    return lambda a, b: op(a, b) * 1.0


_OPERATIONS: dict[str, Callable[..., Sampled]] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": np.divide,
    "quotient": lambda a, b: np.trunc(np.divide(a, b)),
    "rem": lambda a, b: a - np.floor(np.divide(a, b)) * b,
    "min": np.minimum,
    "max": np.maximum,
    "trips_to": lambda distance, step: _trips(np.ceil(np.divide(distance, step))),
    "trips_past": lambda distance, step: _trips(np.floor(np.divide(distance, step)) + 1),
    **{name: getattr(np, name) for name in ("abs", "floor", "ceil", "sqrt", "exp2", "log2")},
    **{name: _bitwise(getattr(np, f"bitwise_{name}")) for name in ("and", "or", "xor")},
    **{name: _comparison(getattr(operator, name)) for name in COMPARISONS},
}


def _run(plan: Plan, at: Sample, argument: Argument) -> Evaluated:
    values: list[Sampled] = []
    for step in plan["steps"]:
        op = step[0]
        if function := _OPERATIONS.get(op):
            value = function(values[step[1]], values[step[2]]) if len(step) == 3 else function(values[step[1]])
        elif op == "number":
            value = float(step[1])
        elif op == "argument":
            value = argument(*step[1:])
        elif op == "progress":
            value = at.progress[(step[1] - 1) % len(at.progress)]
        elif op in (DATA, "buffer", "bytes"):
            value = at.data if op == DATA else 0.0
        else:
            value = at.dimensions[step[1]][op]
        values.append(value)
    return Evaluated(at, values)


def _has_rare_work(plan: Plan, values: list[Sampled]) -> bool:
    weights = {step for step, _ in plan["counts"]}
    weights.update(access["weight"] for stream in plan["streams"] for access in stream["accesses"])
    return any(not isinstance(values[step], float) and np.count_nonzero(values[step]) < FEW_SAMPLES for step in weights)


def _guards(plan: Plan) -> Iterator[list[int]]:
    return (step[1:] for step in plan["steps"] if step[0] in COMPARISONS)


def _modulus(step: list[Any], values: list[Sampled]) -> float:
    """After how many a remainder, or a mask of low bits, repeats; zero for any other step."""
    if step[0] not in ("rem", "and") or not isinstance(by := values[step[2]], float):
        return 0
    return by if step[0] == "rem" else (by + 1) * (math.frexp(by + 1)[0] == 0.5)


def _regrouped(plan: Plan, values: list[Sampled], grid: Grid) -> Grid:
    """Under ``id % 4096 == 0`` the first of each 4096 pass. Where nothing repeats, groups would only add cells."""
    steps = plan["steps"]
    if any(step[0] in ("local_id", "group_id") for step in steps):
        return grid
    periodic = [(step, period) for step in steps if 1 < (period := _modulus(step, values)) < _WRAPS]
    sizes = list(grid.group_size) if periodic else [1, 1, 1]
    guarded = [steps[place] for guard in _guards(plan) for place in guard]
    for step, period in periodic:
        if step in guarded and steps[step[1]][0] == "global_id":
            dimension = steps[step[1]][1]
            sizes[dimension] = min(math.ceil(period), grid.global_size[dimension])
    return replace(grid, group_size=tuple(sizes))


def _gaps_to(limit: Sampled, place: int, plan: Plan, values: list[Sampled]) -> list[Sampled]:
    """Between a limit and a step. Where the step wraps or rounds, a range of its input passes, which has two ends."""
    step = plan["steps"][place]
    step = plan["steps"][step[1]] if step[0] == "floor" else step
    if _modulus(step, values) >= _WRAPS:
        return [values[step[1]] - limit, values[step[1]]]
    if step[0] in ("div", "quotient"):
        return [values[step[1]] - (limit + end) * values[step[2]] for end in (0, 1)]
    if step[0] == "and" and isinstance(mask := values[step[2]], float) and mask % 2 == 0:
        return [values[step[1]] - limit - end for end in (0, int(mask) & -int(mask))]
    return [values[place] - limit]


def _gaps(plan: Plan, values: list[Sampled]) -> Iterator[Sampled]:
    """What changes its sign where a guard changes."""
    for guard in _guards(plan):
        moving, limit = reversed(guard) if isinstance(values[guard[0]], float) else guard
        yield from (gap for gap in _gaps_to(values[limit], moving, plan, values) if not isinstance(gap, float))


def evaluate(plan: Plan, grid: Grid, argument: Argument) -> Evaluated:
    with np.errstate(all="ignore"):
        evenly = _run(plan, sample.even(grid), argument)
        if not _has_rare_work(plan, evenly.values):
            return evenly
        grid = _regrouped(plan, evenly.values, grid)
        probed = _run(plan, sample.probes(grid), argument)
        return _run(plan, sample.cut(grid, _gaps(plan, probed.values)), argument)
