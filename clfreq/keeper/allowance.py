"""How often a connection may ask."""

import time


class Allowance:
    """The requests that a connection may make: ``rate`` a second, saved up for about a second.

    The keeper has more slack than its client, so that a client which keeps to its own count is never dropped.
    """

    def __init__(self, rate: int, slack: int) -> None:
        self._rate, self._most = rate, rate + slack
        self._left: float = self._most
        self._used_s = time.monotonic()

    def take(self) -> float:
        """How many seconds too early this request is."""
        now_s = time.monotonic()
        self._left = min(self._most, self._left + (now_s - self._used_s) * self._rate) - 1
        self._used_s = now_s
        return max(0, -self._left / self._rate)
