"""Who wants which clocks. The fastest wish wins, and the last one out restores."""

from __future__ import annotations

import contextlib
import logging
import math
import time
from bisect import bisect_left
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from clfreq.core.clocks import Clocks
from clfreq.core.errors import ControlError
from clfreq.gpu import Gpu
from clfreq.keeper.callers import Caller, first_stranger, proves_access
from clfreq.keeper.control import ClockControl
from clfreq.keeper.journal import Journal
from clfreq.keeper.site import SiteRules

CHECK_EVERY_S = 1.0  # for strangers and lapsed leases, while there is a lease
RESTORE_TRIES = 3
LEASES_SHOWN, PIDS_SHOWN = 64, 4  # so that the status of 16 GPUs fits a socket's buffer

logger = logging.getLogger("clfreq")


@dataclass(frozen=True)
class Lease:
    clocks: Clocks | None  # None asks for stock, which is faster than any lock
    auto_boost: bool
    lapses_s: float


@dataclass(eq=False)
class Client:
    caller: Caller
    pids: list[int] = field(default_factory=list)  # of the processes that it governs
    admitted: set[str] = field(default_factory=set)


class Leases:
    """Of one GPU."""

    def __init__(self, gpu: Gpu, journal: Journal, site: SiteRules, clients: set[Client]) -> None:
        self.gpu = gpu
        self.control = ClockControl(gpu, journal, site)
        self.held: dict[Client, Lease] = {}
        self._site = site
        self._clients = clients
        self._standing_down: str | None = None
        self._checked_s = -math.inf
        self._is_stuck = False

    def admit(self, client: Client, proof: int | None) -> None:
        """Raises unless this client may lease the GPU. ``proof`` is a descriptor that came with the request."""
        gpu, site, caller = self.gpu, self._site, client.caller
        if site.gpus is not None and gpu.uuid.lower() not in site.gpus:
            raise ControlError(f"this site does not let clfreq control {gpu.uuid}")
        if caller.uid != 0 and site.group is not None and site.group not in caller.groups:
            raise ControlError(f"user {caller.uid} is not in the group that may set clocks here")
        node = gpu.device_file
        if node and node.exists() and (proof is None or not proves_access(proof, node)):
            raise ControlError(f"{gpu.uuid} is not this job's GPU: it cannot open {node}")
        if gpu.is_partitioned():
            raise ControlError(f"{gpu.name} is in MIG mode, where all instances share one clock")
        client.admitted.add(gpu.uuid)
        self._look_again()

    def _look_again(self) -> None:
        self.control.forget_bounds()
        self._checked_s = -math.inf

    def _allows(self, clocks: Clocks) -> bool:
        low, high = self.control.bounds()
        return low.core_mhz <= clocks.core_mhz <= high.core_mhz and low.mem_mhz <= clocks.mem_mhz <= high.mem_mhz

    def take(self, client: Client, lease: Lease) -> None:
        if lease.clocks:
            if not self.control.clocks:
                self.control.forget_bounds()
            if lease.clocks.core_mhz not in self.gpu.table.cores.get(lease.clocks.mem_mhz, ()):
                raise ControlError(f"{self.gpu.name} does not list the clocks {lease.clocks} MHz")
            if not self._allows(lease.clocks):
                low, high = self.control.bounds()
                raise ControlError(f"the clocks {lease.clocks} MHz are outside this GPU's bounds, {low} to {high}")
        if client not in self.held or self.held[client].clocks != lease.clocks:
            logger.debug("process %d leases %s on %s", client.caller.pid, lease.clocks or "stock", self.gpu.uuid)
        self.held[client] = lease
        try:
            self._settle()
        except ControlError:
            self.give_back(client)
            raise

    def give_back(self, client: Client) -> None:
        if self.held.pop(client, None):
            logger.debug("the lease of process %d on %s has ended", client.caller.pid, self.gpu.uuid)
            self._settle_or_restore()

    def check(self) -> None:
        """Take in lapsed leases, strangers and the site's own changes, and try a failed restore again."""
        self.held = {client: lease for client, lease in self.held.items() if lease.lapses_s > time.monotonic()}
        self._look_again()
        self._settle_or_restore()

    def _settle_or_restore(self) -> None:
        """If the GPU cannot be brought in line with the leases, nobody keeps one."""
        try:
            self._settle()
            self._is_stuck = False
        except ControlError as error:
            self.held.clear()
            for _ in range(RESTORE_TRIES):
                with contextlib.suppress(ControlError):
                    self.control.restore()
                    return logger.warning("%s; its leases have ended", error)
            if not self._is_stuck:
                logger.error("%s is not as it was found (%s); the journal keeps what to undo", self.gpu.uuid, error)
            self._is_stuck = True

    def _look_for_strangers(self) -> None:
        gpu = self.gpu
        governed = {(c.caller.uid, pid) for c in self._clients if gpu.uuid in c.admitted for pid in c.pids}
        stranger = first_stranger(gpu.computing_pids(), governed, gpu.device_file)
        why = f"process {stranger}, which clfreq does not govern, is computing" if stranger else None
        if why and not self._standing_down:
            logger.info("standing down on %s: %s", gpu.uuid, why)
        self._standing_down, self._checked_s = why, time.monotonic()

    def _fastest(self) -> Clocks | None:
        """Listed clocks that are no slower than any wish. None is stock, which serves where the bounds hold none."""
        wishes = [lease.clocks for lease in self.held.values() if lease.clocks]
        if not wishes or len(wishes) < len(self.held) or self._standing_down:
            return None
        core_mhz, mem_mhz = max(wishes).core_mhz, max(wish.mem_mhz for wish in wishes)
        mem_mhz = max(mem_mhz, self.control.bounds()[0].mem_mhz)  # it may have turned out to be fixed
        cores = self.gpu.table.cores.get(mem_mhz, [core_mhz])
        fastest = Clocks(cores[min(bisect_left(cores, core_mhz), len(cores) - 1)], mem_mhz)
        return fastest if self._allows(fastest) else None

    def _settle(self) -> None:
        if self.held and time.monotonic() - self._checked_s >= CHECK_EVERY_S:
            self._look_for_strangers()
        if fastest := self._fastest():
            self.control.apply(fastest, all(lease.auto_boost for lease in self.held.values()))
        elif not self.control.is_as_found:
            self.control.restore()

    def grant(self) -> dict[str, Any]:
        low, high = self.control.bounds()
        state = {"clocks": self.control.clocks, "low": low, "high": high, "shared": len(self.held) > 1}
        return {**state, "standing_down": self._standing_down if self.held else None}

    def status(self) -> dict[str, Any]:
        def described(clocks: Clocks | None) -> dict[str, int] | None:
            return clocks._asdict() if clocks else None

        leases = [
            {"uid": client.caller.uid, "pids": client.pids[:PIDS_SHOWN], "clocks": described(lease.clocks)}
            for client, lease in islice(self.held.items(), LEASES_SHOWN)
        ]
        standing_down = self._standing_down if self.held else None
        return {"set": described(self.control.clocks), "leases": leases, "standing_down": standing_down}
