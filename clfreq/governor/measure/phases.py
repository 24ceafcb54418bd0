"""Finds phases in a stream of spans: stretches over which the mix of kinds stays the same."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from itertools import repeat
from typing import NamedTuple

import msgspec

from clfreq.governor.measure.clock_space import STOCK
from clfreq.governor.measure.launches import Kind, Launch
from clfreq.governor.measure.profile import Learned
from clfreq.governor.measure.queues import Span
from clfreq.governor.measure.record import GpuState
from clfreq.governor.measure.workload import Mix, Workload, mix_of

SHORTEST_VIEW_S, LONGEST_VIEW_S = 0.06, 2.0  # the recent work that is compared with the phase
WIDEN, NARROW = 1.5, 0.5  # the view, after a phase that was too brief to follow, or a long one
BRIEF_VIEWS, LONG_VIEWS = 2.5, 10
# The shares of time that two mixes do not have in common:
CHANGED = 0.4  # the view is of another phase
ALIKE = 0.3  # it is of a phase that was seen before
DRIFTED = 0.2  # the phase is no longer what was measured
APART = 0.9  # the little that ran before a long kernel is of another phase
MIX_MEMORY_S = 4.0
FORGOTTEN = 1e-4  # of the main kind's time
MAX_PHASES, MAX_HELD = 256, 2000

Shares = Mapping[str, float]  # by the keys of kinds


class Anchor(NamedTuple):
    """The mix that a phase was measured on."""

    shares: Shares
    launches: dict[Kind, float]


def _launches(phase: Workload) -> dict[Kind, float]:
    return mix_of({launch: weight.count for launch, weight in phase.record.speeds.weights.items()})


def _seconds(spans: Iterable[Span]) -> dict[Launch, float]:
    total: dict[Launch, float] = {}
    for span in spans:
        for launch, seconds in span.seconds.items():
            total[launch] = total.get(launch, 0) + seconds
    return total


def _shares(mix: Mix) -> Shares:
    total_s, shares = sum(mix.values()), dict.fromkeys((kind.key for kind in mix), 0.0)
    for kind, seconds in mix.items():
        shares[kind.key] += seconds / total_s
    return shares


def _distance(these: Shares, those: Shares) -> float:
    return 1 - sum(map(min, these.values(), map(those.get, these, repeat(0.0))))


def _length_s(span: Span) -> float:
    return span.end_s - span.start_s


class Phases:
    """Holds the latest spans back until it knows which phase they belong to, then hands them to ``book``."""

    def __init__(self, gpu: GpuState, book: Callable[[Workload, Span], None]) -> None:
        self.known: list[Workload] = []
        self.current: Workload | None = None
        self.view_s = SHORTEST_VIEW_S
        self.held_back_s = 0.0
        self._gpu, self._book = gpu, book
        self._held: deque[Span] = deque()
        self._lasted_s = 0.0  # the current phase
        self._measured_on: dict[Workload, Anchor] = {}
        self._entered = 0
        self._last_view: Shares = {}
        self._view_distance = 0.0

    def goes_on_with(self, kind: Kind) -> bool:
        """Whether a launch of this kind is more of the latest work, and that is in line with the phase."""
        return self._view_distance < DRIFTED and kind.key in self._last_view

    @property
    def is_in_line(self) -> bool:
        """Whether the work that is held back is of the current phase, however little of it there is."""
        if not (self.current and self._held):
            return bool(self.current)
        return _distance(self._view(), _shares(self.current.mix)) < CHANGED

    def add(self, span: Span) -> None:
        held = self._held
        held.append(span)
        if len({stretch.queue for stretch in span.stretches}) > 1:  # the end of one queue's round is no new phase
            self.view_s = min(max(self.view_s, _length_s(span)), LONGEST_VIEW_S)
        self.held_back_s += _length_s(span)
        self._lasted_s += _length_s(span)
        if self.held_back_s >= self.view_s / 2 or len(held) > MAX_HELD:
            self._look()
        while self.current and held and self._is_overfull():
            self._hand_on(self.current)

    def _is_overfull(self) -> bool:
        """Whether most of the oldest span is out of view."""
        return self.held_back_s - _length_s(self._held[0]) / 2 >= self.view_s or len(self._held) > MAX_HELD

    def flush(self, is_interrupted: bool = False) -> None:
        """Before an idle spell, or when a long kernel interrupts: then the little that ran may be another phase."""
        if not self._held:
            return
        shares = self._view()
        if not self.current or (is_interrupted and _distance(shares, _shares(self.current.mix)) > APART):
            self._enter()
        while self._held and self.current:
            self._hand_on(self.current)

    def _view(self) -> Shares:
        return _shares(mix_of(_seconds(self._held)))

    def _hand_on(self, phase: Workload) -> None:
        span = self._held.popleft()
        self.held_back_s = self.held_back_s - _length_s(span) if self._held else 0.0
        for launch, seconds in span.seconds.items():
            phase.mix[launch.kind] = phase.mix.get(launch.kind, 0) + seconds
        if span.stretches:  # a long launch in company makes a long span, and only a whole one tells its speed
            phase.trial_s = max(phase.trial_s, min(_length_s(span), LONGEST_VIEW_S))
        self._book(phase, span)

    def _look(self) -> None:
        phase = self.current
        if not phase:
            return self._enter()
        old, new = self._keep_up(phase), self._view()
        self._last_view, self._view_distance = new, _distance(new, old)
        if self._view_distance < CHANGED:
            return None
        change = self._change_point(old, new)
        for place in range(max(change - 1, 0), change + 1):  # these may hold some of each phase, so they time neither
            self._held[place].stretches = []
        for _ in range(change):
            self._hand_on(phase)
        if self._lasted_s < BRIEF_VIEWS * self.view_s and self._entered > 1:
            self.view_s = min(self.view_s * WIDEN, LONGEST_VIEW_S)
        elif self._lasted_s > LONG_VIEWS * self.view_s:
            self.view_s = max(self.view_s * NARROW, SHORTEST_VIEW_S)
        return self._enter()

    def _keep_up(self, phase: Workload) -> Shares:
        """Lets the phase's mix fade, and starts it again if that has drifted. Returns the mix."""
        if sum(phase.mix.values()) > 2 * max(MIX_MEMORY_S, self.view_s):
            least_s = FORGOTTEN * max(phase.mix.values())
            phase.mix = {kind: seconds / 2 for kind, seconds in phase.mix.items() if seconds > least_s}
        shares = _shares(phase.mix)
        phase.trial_s = max(phase.trial_s, self.view_s)
        if phase not in self._measured_on:
            self._recall(phase, shares)
            if phase.record.has_measured(STOCK, phase.trial_s):
                self._measured_on[phase] = Anchor(shares, _launches(phase))
        elif _distance(shares, self._measured_on[phase].shares) > DRIFTED and self._has_drifted(phase, shares):
            phase.restart()
            phase.trial_s = min(2 * phase.trial_s, LONGEST_VIEW_S)
            del self._measured_on[phase]
        return shares

    def _has_drifted(self, phase: Workload, shares: Shares) -> bool:
        """Time shares of short kernels are noisy, and move with the clocks. So the counts must have changed too."""
        then, now = self._measured_on[phase].launches, _launches(phase)
        as_counted_then = {kind: s * then.get(kind, 0) / now[kind] for kind, s in phase.mix.items() if now.get(kind)}
        if not any(as_counted_then.values()) or _distance(shares, _shares(as_counted_then)) > DRIFTED:
            return True
        self._measured_on[phase] = Anchor(shares, then)
        return False

    def _change_point(self, old: Shares, new: Shares) -> int:
        """The place from which the held spans look most like the new mix and least like the old."""
        newness = {key: (share - old.get(key, 0)) / (share + old.get(key, 0)) for key, share in new.items()}
        score = best_score = 0.0
        best_place = len(self._held) - 1
        for place in reversed(range(len(self._held))):
            score += sum(seconds * newness[launch.kind.key] for launch, seconds in self._held[place].seconds.items())
            if score > best_score:
                best_score, best_place = score, place
        return best_place

    def _enter(self) -> None:
        shares = self._view()
        self._lasted_s = self.held_back_s
        self._entered += 1
        self.current = min(self.known, key=lambda phase: _distance(shares, _shares(phase.mix)), default=None)
        if self.current and _distance(shares, _shares(self.current.mix)) < ALIKE:
            return
        self.current = Workload(self._gpu, _seconds(self._held), is_phase=True)
        self._recall(self.current, shares)
        if len(self.known) >= MAX_PHASES:
            least = min(self.known[: MAX_PHASES // 2], key=lambda phase: phase.busy_s)  # the new have had no chance
            self.known.remove(least)
            self._measured_on.pop(least, None)
        self.known.append(self.current)

    def _recall(self, phase: Workload, shares: Shares) -> None:
        if phase.record.trust or phase.busy_s > phase.record.busy_s:  # or it has been started again
            return
        remembered = [learned for kind in phase.mix if kind.profile for learned in kind.profile.phases]
        closest = min(remembered, key=lambda learned: _distance(shares, learned.mix), default=None)
        if closest and _distance(shares, closest.mix) < DRIFTED:
            phase.record.recall(closest)

    def renamed(self, phase: Workload) -> None:
        """A kind of the phase has been analysed, so it has another key and may have a profile."""
        self._measured_on.pop(phase, None)
        self._recall(phase, _shares(phase.mix))

    @staticmethod
    def learned(phase: Workload) -> Learned | None:
        learned = phase.record.learned()
        return learned and msgspec.structs.replace(learned, mix=dict(_shares(phase.mix)))
