"""Predicts whether the coming window is memory-bound, with a Count-DCRBM that learns from the launch stream."""

from __future__ import annotations

import math
from collections import deque
from enum import Enum
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from clfreq.core.features import FEATURES
from clfreq.governor.measure.turn_history import TurnHistory
from clfreq.governor.measure.workload import Workload

if TYPE_CHECKING:
    from clfreq.activity.estimators import CountDCRBM

SHORTEST_WINDOW_S = 0.05
HISTORY, KEPT, BATCH = 32, 512, 48  # windows that a prediction sees, that training draws from, and that one step takes
INSTRUCTIONS = 64  # in a window's histogram
LEARNING_RATE = 0.02
SURE = 0.7  # the least chance that a forecast is acted on
PROBE = 0.75  # of the stock core clock
FOLLOWS = 0.6  # a core-bound workload loses at least this share of what the clock does there
SUFFERS = 0.15  # and no more than this at the lowest memory clock


class Lookahead(Enum):
    NEXT = "next"  # the default
    NONE = "none"
    DCRBM = "dcrbm"


def is_memory_bound(workload: Workload) -> bool:
    record = workload.record
    stock, table = record.stock, record.estimate.space.table
    core = table.nearest(round(PROBE * stock.core_mhz), stock.mem_mhz)
    memory = table.nearest(stock.core_mhz, table.pairs[0].mem_mhz)
    follows = 1 / record.speedup(core) - 1 >= FOLLOWS * (stock.core_mhz / core.core_mhz - 1)
    return not follows or record.speedup(memory) * (1 + SUFFERS) < memory.core_mhz / stock.core_mhz


class Forecast:
    """A window lasts as long as a switch, so a switch that begins now takes effect in the next one."""

    def __init__(self, history: TurnHistory) -> None:
        self._history = history
        self._rows: deque[list[int]] = deque(maxlen=KEPT)
        self._labels: deque[bool] = deque(maxlen=KEPT)
        self._random = np.random.default_rng(0)
        self._due_s = -math.inf
        self._expected: bool | None = None

    @cached_property
    def _model(self) -> CountDCRBM:
        from clfreq.activity.estimators import CountDCRBM

        return CountDCRBM(history=HISTORY, learning_rate=LEARNING_RATE)

    def coming(self, workload: Workload, now_s: float, switch_s: float) -> Workload | None:
        """The latest workload of the other sort, if that sort is expected."""
        if now_s >= self._due_s:
            window_s = max(SHORTEST_WINDOW_S, switch_s)
            self._due_s = max(self._due_s, now_s - window_s / 2) + window_s
            self._observe(workload)
        if self._expected is None or self._expected == is_memory_bound(workload):
            return None
        return next((one for one in reversed(self._history.recent) if is_memory_bound(one) == self._expected), None)

    def _observe(self, workload: Workload) -> None:
        mix = workload.mix
        known = [(kind.evidence.shares, s / sum(mix.values())) for kind, s in mix.items() if kind.evidence.shares]
        self._rows.append([round(INSTRUCTIONS * sum(s * shares[name] for shares, s in known)) for name in FEATURES])
        self._labels.append(is_memory_bound(workload))
        self._expected = None
        if len(self._rows) > 2 and any(self._labels) and not all(self._labels):
            rows, labels = np.array(self._rows), np.array(self._labels, dtype=int)
            chosen = self._random.integers(len(rows) - 1, size=BATCH)
            self._model.partial_fit(rows, labels[chosen + 1], chosen)
            chance = self._model.predict_proba(rows[-HISTORY - 1 :], [-1])[0, 1]
            self._expected = bool(chance > 0.5) if max(chance, 1 - chance) > SURE else None
