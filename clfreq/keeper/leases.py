"""Who wants which clocks. The fastest wish wins, and the last one out restores."""

from __future__ import annotations

import logging
import math
import time
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from clfreq.core.clocks import Clocks
from clfreq.core.errors import ControlError
from clfreq.gpu import ErrorKind, Gpu, GpuError, Overruled
from clfreq.keeper.callers import Caller, Proof, first_stranger
from clfreq.keeper.control import ClockControl
from clfreq.keeper.journal import Journal
from clfreq.keeper.site import SiteRules
from clfreq.keeper.tally import State, Tally
from clfreq.wire import keeper as wire

CHECK_EVERY_S = 1.0  # for strangers and lapsed leases, while there is a lease
RESTORE_TRIES = 3
LEASES_SHOWN, PIDS_SHOWN = 64, 4  # so that the status of 16 GPUs fits a socket's buffer

logger = logging.getLogger("clfreq")


@dataclass(frozen=True)
class HeldLease:
    clocks: Clocks | None  # None asks for stock, which is faster than any clocks
    auto_boost: bool
    lapses_at_s: float


@dataclass(eq=False)
class Client:
    caller: Caller
    pids: Sequence[int] = ()  # of the processes that it governs; replaced whole, since the GPUs' threads read it


class Leases:
    """Of one GPU, and for that GPU's thread alone, except that any thread may read ``status``."""

    def __init__(self, gpu: Gpu, journal: Journal, rules: SiteRules, tally: Tally) -> None:
        self.gpu, self._tally = gpu, tally
        self.status = wire.GpuStatus()
        self._control = ClockControl(gpu, journal, rules)
        self._rules = rules
        self._admitted: set[Client] = set()
        self._held: dict[Client, HeldLease] = {}
        self._overruled: dict[Client, str] = {}  # why each gets no further lease
        self._standing_down: str | None = None
        self._looked_for_strangers_s = -math.inf
        self._why_stuck: str | None = None  # the cause, while restoring fails

    @property
    def needs_checks(self) -> bool:
        return bool(self._held) or not self._control.is_as_found

    def recover(self) -> None:
        if not self._control.is_as_found:
            logger.info("undoing what was left behind on %s", self.gpu.uuid)
            self.check()

    def answer(self, client: Client, request: wire.GpuRequest, proof: Proof | None) -> wire.Reply:
        """``proof`` is of the descriptor that came with the request."""
        try:
            if client not in self._admitted:
                self._admit(client, proof)
            if isinstance(request, wire.Lease):
                self._take(client, request)
            elif isinstance(request, wire.Release):
                self._give_back(client)
            elif isinstance(request, wire.Reset):
                self.check()
                return wire.ResetOutcome(self._control.is_as_found, len(self._held), self._why_stuck)
            low, high = self._control.bounds()
            return wire.Grant(self._control.clocks, low, high, len(self._held) > 1, self.status.standing_down)
        except ControlError as error:
            self._tally.count_refusal()
            kind = error.kind if isinstance(error, GpuError) else ErrorKind.REFUSED
            return wire.Refusal(str(error), kind.value)

    def dismiss(self, client: Client) -> None:
        """Its connection has ended."""
        self._admitted.discard(client)
        self._overruled.pop(client, None)
        self._give_back(client)

    def check(self) -> None:
        """Take in lapsed leases, strangers and the site's own changes, and try a failed restore again."""
        for client, lease in list(self._held.items()):
            if lease.lapses_at_s <= time.monotonic():
                logger.debug("the lease of process %d on %s has lapsed", client.caller.pid, self.gpu.uuid)
                del self._held[client]
        self._look_again()
        self._settle_or_restore()

    def end_all(self) -> None:
        self._held.clear()
        self._settle_or_restore()

    def _admit(self, client: Client, proof: Proof | None) -> None:
        """Raises unless this client may lease the GPU."""
        gpu, rules, caller = self.gpu, self._rules, client.caller
        if not rules.serves(gpu):
            raise ControlError(f"this site does not let clfreq control {gpu.uuid}")
        if caller.uid != 0 and rules.group is not None and rules.group not in caller.groups:
            raise ControlError(f"user {caller.uid} is not in the group that may set clocks here")
        node = gpu.device_file
        if node and node.exists() and (proof is None or not proof.shows_access_to(node)):
            raise ControlError(f"{gpu.uuid} is not this job's GPU: it cannot open {node}")
        if gpu.is_partitioned():
            raise ControlError(f"{gpu.name} is split into instances (MIG or the like), which all share one clock")
        self._admitted.add(client)
        self._look_again()

    def _look_again(self) -> None:
        self._control.forget_bounds()
        self._looked_for_strangers_s = -math.inf

    def _allows(self, clocks: Clocks) -> bool:
        low, high = self._control.bounds()
        return low.core_mhz <= clocks.core_mhz <= high.core_mhz and low.mem_mhz <= clocks.mem_mhz <= high.mem_mhz

    def _check_wish(self, clocks: Clocks) -> None:
        if not self._control.clocks:
            self._control.forget_bounds()
        if clocks.core_mhz not in self.gpu.table.cores.get(clocks.mem_mhz, ()):
            raise ControlError(f"{self.gpu.name} does not list the clocks {clocks} MHz")
        if not self._allows(clocks):
            low, high = self._control.bounds()
            raise ControlError(f"the clocks {clocks} MHz are outside this GPU's bounds, {low} to {high}")

    def _take(self, client: Client, request: wire.Lease) -> None:
        if why := self._overruled.get(client):
            raise Overruled(why)
        if request.clocks:
            self._check_wish(request.clocks)
        before = self._held.get(client)
        lapses_at_s = time.monotonic() + (request.lasts_s or math.inf)
        self._held[client] = HeldLease(request.clocks, request.auto_boost, lapses_at_s)
        if not before or before.clocks != request.clocks:
            logger.debug("process %d leases %s on %s", client.caller.pid, request.clocks or "stock", self.gpu.uuid)
            self._publish()  # or, while a setter blocks, its entry in the journal would look left behind
        try:
            self._settle()
        except ControlError:
            self._give_back(client)
            raise
        self._publish()

    def _give_back(self, client: Client) -> None:
        if self._held.pop(client, None):
            logger.debug("the lease of process %d on %s has ended", client.caller.pid, self.gpu.uuid)
            self._settle_or_restore()

    def _settle_or_restore(self) -> None:
        """If the GPU cannot be brought in line with the leases, nobody keeps one."""
        try:
            self._settle()
            self._why_stuck = None
        except ControlError as error:
            self._held.clear()
            self._restore_after(error)
        self._publish()

    def _restore_after(self, error: ControlError) -> None:
        is_news = not self._why_stuck
        for _ in range(RESTORE_TRIES):
            try:
                self._control.restore()
            except ControlError as failure:
                self._why_stuck = str(failure)
            else:
                self._why_stuck = None
                logger.warning("%s; its leases have ended", error)
                return
        if is_news:
            logger.error("%s is not as it was found (%s); the journal keeps what to undo", self.gpu.uuid, error)

    def _settle(self) -> None:
        if self._held and time.monotonic() - self._looked_for_strangers_s >= CHECK_EVERY_S:
            self._look_for_strangers()
        if fastest := self._fastest():
            self._apply(fastest)
        elif not self._control.is_as_found:
            self._control.restore()

    def _apply(self, clocks: Clocks) -> None:
        try:
            self._control.apply(clocks, all(lease.auto_boost for lease in self._held.values()))
        except Overruled as error:  # or the next renewal would lower the GPU again, under its owner's hands
            self._overruled |= dict.fromkeys(self._admitted, str(error))
            raise

    def _look_for_strangers(self) -> None:
        gpu = self.gpu
        governed = {(client.caller.uid, pid) for client in self._admitted for pid in client.pids}
        stranger = first_stranger(gpu.computing_pids(), governed, gpu.device_file)
        why = f"process {stranger}, which clfreq does not govern, is computing" if stranger else None
        if why and not self._standing_down:
            logger.info("standing down on %s: %s", gpu.uuid, why)
        self._standing_down, self._looked_for_strangers_s = why, time.monotonic()

    def _fastest(self) -> Clocks | None:
        """Listed clocks that are no slower than any wish. None is stock, which serves where the bounds hold none."""
        wishes = [lease.clocks for lease in self._held.values() if lease.clocks]
        if not wishes or len(wishes) < len(self._held) or self._standing_down:
            return None
        core_mhz, mem_mhz = max(wishes).core_mhz, max(wish.mem_mhz for wish in wishes)
        mem_mhz = max(mem_mhz, self._control.bounds()[0].mem_mhz)  # it may have turned out to be fixed
        cores = self.gpu.table.cores.get(mem_mhz, [core_mhz])
        fastest = Clocks(cores[min(bisect_left(cores, core_mhz), len(cores) - 1)], mem_mhz)
        return fastest if self._allows(fastest) else None

    def _publish(self) -> None:
        leases = [
            wire.LeaseStatus(client.caller.uid, client.pids[:PIDS_SHOWN], lease.clocks)
            for client, lease in islice(self._held.items(), LEASES_SHOWN)
        ]
        self.status = wire.GpuStatus(self._control.clocks, leases, self._standing_down if self._held else None)
        control, is_standing_down = self._control, bool(self.status.standing_down)
        self._tally.enter(
            State(len(self._held), control.clocks, control.is_below_stock, is_standing_down, bool(self._why_stuck))
        )
