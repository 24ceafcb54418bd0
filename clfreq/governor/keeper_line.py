"""One GPU's connection to the keeper. Its calls wait, so only that GPU's keeper errands make them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from clfreq.core.clocks import Clocks
from clfreq.core.errors import ControlError
from clfreq.governor.lease import LASTS_S
from clfreq.governor.machine import Keeper
from clfreq.gpu import Gpu
from clfreq.keeper.client import Grant, KeeperGone, is_in_journal


class KeeperLine:
    """Connects at the first request. Requests raise ControlError."""

    def __init__(self, gpu: Gpu, connect: Callable[[], Keeper]) -> None:
        self.pids: Sequence[int] = ()  # of the job
        self._gpu, self._connect = gpu, connect
        self._connected: Keeper | None = None
        self._has_leased = False

    def _keeper(self) -> Keeper:
        self._connected = self._connected or self._connect()
        self._connected.pids = self.pids
        return self._connected

    def open(self, proof: Clocks | None) -> Grant:
        """Sets nothing, unless there are clocks with which to prove that it can."""
        grant = self._keeper().open(self._gpu)
        if proof:
            self.lease(self._gpu.table.nearest(*map(min, proof, grant.high)))
            grant = self.release()
        return grant

    def lease(self, clocks: Clocks | None) -> Grant:
        self._has_leased = True
        return self._keeper().lease(self._gpu, clocks, lasts_s=LASTS_S)

    def release(self) -> Grant:
        return self._keeper().release(self._gpu)

    def end(self) -> str | None:
        """Ends any lease. Returns why the GPU is not restored, and then stays connected: a keeper keeps trying."""
        try:
            if self._has_leased:
                self._release_through_any_keeper()
        except ControlError as error:
            if is_in_journal(self._gpu):
                return str(error)
        self.hang_up()
        return None

    def _release_through_any_keeper(self) -> None:
        try:
            self.release()
        except KeeperGone:  # the next one undoes what the journal holds as it starts
            self.hang_up()
            self.release()

    def hang_up(self) -> None:
        """Which ends the lease."""
        keeper, self._connected = self._connected, None
        if keeper:
            keeper.close()
