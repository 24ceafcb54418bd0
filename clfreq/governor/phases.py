"""Finds phases in a stream of short launches: stretches over which the mix of kinds stays the same."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from clfreq.core.clocks import Clocks
from clfreq.governor.card import STOCK, Card
from clfreq.governor.kinds import Kind
from clfreq.governor.subject import Subject

SHORTEST_VIEW_S, LONGEST_VIEW_S = 0.06, 2.0
CHANGED, ALIKE, DRIFTED, APART = 0.45, 0.3, 0.2, 0.9  # the shares of time that two mixes do not have in common
MIX_MEMORY_S = 4.0
MAX_PHASES, MAX_HELD = 256, 2000

Mix = dict[Kind, float]


@dataclass
class Piece:
    """A stretch of the GPU's time in which known launches ran."""

    parts: list[tuple[Clocks, float, float]]  # setting, start and end
    mix: Mix  # seconds at stock
    stock_s: float
    is_timed: bool  # whether its length, against ``stock_s``, is a measurement
    is_alone: bool  # whether no other job used the GPU


def _sum(pieces: Iterable[Piece]) -> Mix:
    mix: Mix = {}
    for piece in pieces:
        for kind, seconds in piece.mix.items():
            mix[kind] = mix.get(kind, 0) + seconds
    return mix


def _shares(mix: Mix) -> dict[str, float]:
    total = sum(mix.values())
    return {kind.key: seconds / total for kind, seconds in mix.items()}


def _distance(these: dict[str, float], those: dict[str, float]) -> float:
    return 1 - sum(min(share, those.get(key, 0)) for key, share in these.items())


class Phases:
    """Holds the latest pieces back until it knows which phase they belong to, then hands them to ``learn``."""

    def __init__(self, card: Card, learn: Callable[[Subject, Piece], None]) -> None:
        self.known: list[Subject] = []
        self.current: Subject | None = None
        self.lasted_s = 0.0
        self._card, self._learn = card, learn
        self._recent: deque[Piece] = deque()
        self.held_back_s = self._unchecked_s = 0.0
        self.view_s = SHORTEST_VIEW_S  # widens while phases are too brief to follow
        self._anchor: dict[Subject, dict[str, float]] = {}  # the mix that each phase was measured on

    @property
    def held_back_from_s(self) -> float:
        return self._recent[0].parts[0][1] if self._recent else math.inf

    def add(self, piece: Piece) -> None:
        view_s, recent = self.view_s, self._recent
        recent.append(piece)
        self.held_back_s += piece.stock_s
        self._unchecked_s += piece.stock_s
        self.lasted_s += piece.stock_s
        if (self._unchecked_s >= view_s / 4 and (self.current or self.held_back_s >= view_s / 2)) or len(
            recent
        ) > MAX_HELD:
            self._unchecked_s = 0
            self._check(view_s)
        keep = MAX_HELD // 2 if len(recent) > MAX_HELD else MAX_HELD
        while self.current and (self.held_back_s - recent[0].stock_s >= view_s or len(recent) > keep):
            self._hand_on(self.current)

    def flush(self, is_interrupted: bool = False) -> None:
        """Before an idle spell, or when a long kernel interrupts: then the little that ran may be another phase."""
        if self._recent:
            mix = _sum(self._recent)
            if not self.current or (is_interrupted and _distance(_shares(mix), _shares(self.current.mix)) > APART):
                self._enter(mix)
        while self._recent and self.current:
            self._hand_on(self.current)

    def _hand_on(self, phase: Subject) -> None:
        piece = self._recent.popleft()
        self.held_back_s -= piece.stock_s
        for kind, seconds in piece.mix.items():
            phase.mix[kind] = phase.mix.get(kind, 0) + seconds
        self._learn(phase, piece)

    def _check(self, view_s: float) -> None:
        phase, mix = self.current, _sum(self._recent)
        if not phase:
            return self._enter(mix)
        if sum(phase.mix.values()) > 2 * max(MIX_MEMORY_S, view_s):
            least_s = 1e-4 * max(phase.mix.values())
            phase.mix = {kind: seconds / 2 for kind, seconds in phase.mix.items() if seconds > least_s}
        old, new = _shares(phase.mix), _shares(mix)
        phase.trial_s = max(phase.trial_s, view_s)
        if not phase.has_measured(STOCK):
            self._recall(phase, old)
        elif _distance(old, self._anchor.setdefault(phase, old)) > DRIFTED:
            phase.restart()
            phase.trial_s = min(2 * phase.trial_s, LONGEST_VIEW_S)
            del self._anchor[phase]
        if self.held_back_s < view_s / 2 or _distance(new, old) < CHANGED:
            return None
        # The change came where the pieces from there on look most like the new mix and least like the old.
        likeness = {key: (share - old.get(key, 0)) / (share + old.get(key, 0)) for key, share in new.items()}
        score = best = 0.0
        first = len(self._recent) - 1
        for place in reversed(range(len(self._recent))):
            score += sum(seconds * likeness[kind.key] for kind, seconds in self._recent[place].mix.items())
            if score > best:
                best, first = score, place
        for _ in range(first):
            self._hand_on(phase)
        if self.lasted_s < 2.5 * view_s and sum(phase.spent.values()) + len(self.known) > 1.5:
            self.view_s = min(view_s * 1.5, LONGEST_VIEW_S)
        elif self.lasted_s > 10 * view_s:
            self.view_s = max(view_s / 2, SHORTEST_VIEW_S)
        return self._enter(_sum(self._recent))

    def _enter(self, mix: Mix) -> None:
        shares = _shares(mix)
        self.lasted_s = self.held_back_s
        self.current = min(self.known, key=lambda phase: _distance(shares, _shares(phase.mix)), default=None)
        if self.current and _distance(shares, _shares(self.current.mix)) < ALIKE:
            return
        self.current = Subject(self._card, mix, is_phase=True)
        self._recall(self.current, shares)
        if len(self.known) >= MAX_PHASES:
            self.known.remove(least := min(self.known, key=lambda phase: sum(phase.spent.values())))
            self._anchor.pop(least, None)
        self.known.append(self.current)

    def _recall(self, phase: Subject, shares: dict[str, float]) -> None:
        remembered = [profile for kind in phase.mix if not kind.era for profile in kind.profile.get("phases", ())]
        profile = min(remembered, key=lambda profile: _distance(shares, profile["mix"]), default=None)
        if profile and not phase.remembered and _distance(shares, profile["mix"]) < DRIFTED:
            phase.recall(profile)
            self._anchor[phase] = profile["mix"]

    def profiles(self) -> Iterable[tuple[Kind, dict[str, object]]]:
        """Each is stored with the kind that takes most of its time."""
        for phase in sorted(self.known, key=lambda phase: -sum(phase.spent.values())):
            if (profile := phase.to_profile())["cells"]:
                yield max(phase.mix, key=phase.mix.__getitem__), {**profile, "mix": _shares(phase.mix)}
