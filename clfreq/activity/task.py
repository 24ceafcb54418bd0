"""What a model is asked of a trace: its inputs, its labels, and which rows it may learn from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from clfreq.activity.machine import Array
from clfreq.activity.trace import Trace, column_name
from clfreq.core.errors import InputError, say

WINDOW = 128
MAX_WINDOW = 1_000_000
PAST_MISS_INPUTS = 3
NOT_COUNTS = {"", "cycle", "cycles", "kernel", "launch", "time", "timestamp", "step", "index", "row", "t"}

Spans = list[tuple[int, int]]


def _any_within(events: Array, first: int, last: int) -> Array:
    """Whether an event falls in [t + first, t + last]."""
    before, now = np.concatenate(([0], np.cumsum(events))), np.arange(len(events))
    result: Array = before[np.clip(now + last + 1, 0, len(events))] > before[np.clip(now + first, 0, len(events))]
    return result


@dataclass(frozen=True)
class Task:
    target: str
    columns: tuple[str, ...]
    window: int = WINDOW
    above: float | None = None
    past_misses: bool = False

    def labels(self, events: Array) -> Array:
        """The last ``window`` of them are not known, since their windows run past the end."""
        return _any_within(events, 0, self.window)

    def persistence(self, events: Array) -> Array:
        return _any_within(events, -max(self.window, 1), -1)

    def inputs(self, counts: Array, events: Array) -> Array:
        """Past misses are three flags: in the step before, in the last eighth of a window, and in the last window."""
        if not self.past_misses:
            return counts
        flags = [_any_within(events, -max(reach, 1), -1) for reach in (1, self.window // 8, self.window)]
        return np.column_stack((counts, *flags))


def make_tasks(
    trace: Trace, targets: Sequence[str], inputs: Sequence[str], window: int, above: float | None
) -> list[Task]:
    """Without names, the targets are the ``miss_*`` columns, and the inputs the ``op_*`` ones or else the rest."""
    misses = [name for name in trace.columns if name.startswith("miss_")]
    targets = list(dict.fromkeys(map(column_name, targets))) or misses
    if not targets:
        raise InputError(f"{trace.path} has no target: no column is named miss_*, so name one with --target")
    rest = [
        name
        for name in trace.columns
        if name not in {*NOT_COUNTS, *misses, *targets} and not name.startswith(("time_", "timestamp_", "unnamed_"))
    ]
    inputs = list(dict.fromkeys(map(column_name, inputs))) or [n for n in rest if n.startswith("op_")] or rest
    for name in (*targets, *inputs):
        trace.index(name)
    if both := [name for name in targets if name in inputs]:
        raise InputError(f"{both[0]} cannot be both the target and an input: --past-misses adds its past")
    if not inputs:
        raise InputError(f"{trace.path} has no column of counts beside the target: name some with --inputs")
    if len(trace) <= window:
        raise InputError(f"{trace.path} has {len(trace)} rows, too short for a window of {window}")
    columns = tuple(sorted(inputs))  # so that their order in the file does not change the result
    return [Task(target, columns, window, above) for target in targets]


def read_counts(trace: Trace, columns: Sequence[str], units: str) -> Array:
    if "cycle" in trace.columns:
        cycles = trace.numbers(["cycle"])
        strides = np.diff(cycles, axis=0, prepend=-1)
        trace.refuse(cycles, strides < 0, ["cycle"], "less than in the row before: rows must be in order of time")
        if (strides[2:] != strides[1:2]).any():
            say(f"the cycles of {trace.path} are not evenly spaced; the window and the history count rows")
    values = trace.numbers(columns)
    if units != "real":
        why = "a fractional count: use --units real, or choose columns with --inputs"
        trace.refuse(values, values != np.rint(values), columns, why)
    if units == "binary":
        trace.refuse(values, values > 1, columns, "but binary units are 0 or 1")
    return values.astype(np.float32)


def read_events(trace: Trace, task: Task) -> Array:
    values = trace.numbers([task.target])
    if task.above is None:
        why = "a fractional count: --above X turns a number into an event"
        trace.refuse(values, values != np.rint(values), [task.target], why)
    return values[:, 0] > (task.above or 0)


def launches(trace: Trace) -> Spans:
    names = trace.texts("kernel")
    if "" in names:
        raise trace.error(names.index(""), "kernel is empty")
    starts = [row for row in range(1, len(names)) if names[row] != names[row - 1]]
    return list(pairwise([0, *starts, len(names)]))


def split(spans: Spans, percent: int, gap: int) -> tuple[Spans, Spans]:
    """The first part of each span, and what follows a gap that keeps their windows apart."""
    cuts = [(start, start + (end - start) * percent // 100, end) for start, end in spans]
    return [(start, cut) for start, cut, _ in cuts], [(cut + gap, end) for _, cut, end in cuts]


def rows_of(spans: Spans, known: int) -> Array:
    """The rows in the spans, among the first ``known`` of the trace."""
    return np.concatenate([np.arange(start, min(end, known)) for start, end in spans])
