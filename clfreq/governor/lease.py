"""Keeps one GPU's lease in line with the controller's wish, one request at a time, without waiting for the answers."""

from __future__ import annotations

import math
from collections.abc import Callable
from enum import Enum

from clfreq.governor.control.decision import NO_LEASE, Wish
from clfreq.governor.measure.events import Event, Granted, Refused

RENEW_S = 0.5  # which is also how soon a keeper's death, or another job's arrival, is noticed
LASTS_S = 10.0  # a governor that is stopped loses its lease


class State(Enum):
    CLOSED = 1  # the keeper has not admitted the job
    ANSWERED = 2
    ASKING = 3
    REFUSED = 4


class Lease:
    def __init__(self, ask: Callable[[Wish], None]) -> None:
        """``ask`` returns at once. Its answer comes as an event."""
        self.state = State.CLOSED
        self.asked: Wish = NO_LEASE
        self._ask = ask
        self._asked_s = -math.inf
        self._is_renewal = False

    def hear(self, event: Event) -> None:
        if isinstance(event, Refused):
            self.state, self.asked = State.REFUSED, NO_LEASE
        elif isinstance(event, Granted) and self.state is not State.REFUSED and event.asked_s >= self._asked_s:
            self.state = State.ANSWERED

    def follow(self, wish: Wish, now_s: float) -> None:
        is_stale = wish is not NO_LEASE and now_s - self._asked_s >= RENEW_S
        if self.state is State.ANSWERED and (wish != self.asked or is_stale):
            self._is_renewal = wish == self.asked
            self.state, self.asked, self._asked_s = State.ASKING, wish, now_s
            self._ask(wish)

    def meets(self, wish: Wish) -> bool:
        """Whether the keeper has done all that it is going to about this wish.

        A renewal is not waited for: with a slow keeper, one is always under way.
        """
        is_answered = self.state is not State.ASKING or self._is_renewal
        return self.state is State.REFUSED or (is_answered and wish == self.asked)
