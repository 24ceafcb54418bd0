"""Predicts whether the coming window is memory-bound, with a Count-DCRBM that learns from the launch stream."""

from __future__ import annotations

import math
from collections import deque
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from clfreq.core.features import FEATURES
from clfreq.governor.phases import Mix
from clfreq.governor.rhythm import Rhythm
from clfreq.governor.subject import Subject

if TYPE_CHECKING:
    from clfreq.activity.estimators import CountDCRBM

LOOKAHEADS = ("next", "none", "dcrbm")  # the first is the default
SHORTEST_WINDOW_S = 0.05
HISTORY, KEPT, BATCH = 32, 512, 48  # windows that a prediction sees, that training draws from, and that one step takes
INSTRUCTIONS = 64  # in a window's histogram
LEARNING_RATE, SURE = 0.02, 0.7
PROBE, FOLLOWS, SUFFERS = 0.75, 0.6, 0.15


def is_memory_bound(subject: Subject) -> bool:
    """It follows a lower core clock only in part, or it suffers at the lowest memory clock."""
    stock, table = subject.stock, subject.card.table
    core = table.nearest(round(PROBE * stock.core_mhz), stock.mem_mhz)
    memory = table.nearest(stock.core_mhz, table.pairs[0].mem_mhz)
    follows = 1 / subject.speedup(core) - 1 >= FOLLOWS * (stock.core_mhz / core.core_mhz - 1)
    return not follows or subject.speedup(memory) * (1 + SUFFERS) < memory.core_mhz / stock.core_mhz


class Forecast:
    """A window lasts as long as a switch, so a switch that begins now takes effect in the next one."""

    def __init__(self, rhythm: Rhythm) -> None:
        self._rhythm = rhythm
        self._rows: deque[list[int]] = deque(maxlen=KEPT)
        self._labels: deque[bool] = deque(maxlen=KEPT)
        self._random = np.random.default_rng(0)
        self._due_s = -math.inf
        self._expected: bool | None = None

    @cached_property
    def _model(self) -> CountDCRBM:
        from clfreq.activity.estimators import CountDCRBM

        return CountDCRBM(history=HISTORY, learning_rate=LEARNING_RATE)

    def coming(self, subject: Subject, mix: Mix, now_s: float, switch_s: float) -> Subject | None:
        """The latest subject of the other sort, if that sort is expected. ``mix`` is what runs now."""
        if now_s >= self._due_s:
            window_s = max(SHORTEST_WINDOW_S, switch_s)
            self._due_s = max(self._due_s, now_s - window_s / 2) + window_s
            self._observe(subject, mix)
        if self._expected is None or self._expected == is_memory_bound(subject):
            return None
        return next((one for one in reversed(self._rhythm.recent) if is_memory_bound(one) == self._expected), None)

    def _observe(self, subject: Subject, mix: Mix) -> None:
        known = [(kind.evidence.shares, s / sum(mix.values())) for kind, s in mix.items() if kind.evidence.shares]
        self._rows.append([round(INSTRUCTIONS * sum(s * shares[name] for shares, s in known)) for name in FEATURES])
        self._labels.append(is_memory_bound(subject))
        self._expected = None
        if len(self._rows) > 2 and any(self._labels) and not all(self._labels):
            rows, labels = np.array(self._rows), np.array(self._labels, dtype=int)
            chosen = self._random.integers(len(rows) - 1, size=BATCH)
            self._model.partial_fit(rows, labels[chosen + 1], chosen)
            chance = self._model.predict_proba(rows[-HISTORY - 1 :], [-1])[0, 1]
            self._expected = bool(chance > 0.5) if max(chance, 1 - chance) > SURE else None
