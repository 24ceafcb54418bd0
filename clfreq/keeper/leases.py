"""Who wants which clocks. The fastest wish wins, and the last one out restores."""

from __future__ import annotations

import contextlib
import logging
import time
from dataclasses import dataclass, field
from typing import Any

from clfreq.clocks import Clocks
from clfreq.errors import ControlError
from clfreq.gpu import Gpu
from clfreq.keeper.callers import Caller, first_stranger, proves_access
from clfreq.keeper.control import Control
from clfreq.keeper.journal import Journal
from clfreq.keeper.site import Site

log = logging.getLogger("clfreq")

CHECK_EVERY_S = 1.0  # for strangers and lapsed leases, while there is a lease
RESTORE_TRIES = 3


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

    def __init__(self, gpu: Gpu, journal: Journal, site: Site, clients: set[Client]) -> None:
        self.gpu = gpu
        self.control = Control(gpu, journal, site)
        self.held: dict[Client, Lease] = {}
        self._site = site
        self._clients = clients
        self._standing_down: str | None = None
        self._checked_s = -CHECK_EVERY_S

    def admit(self, client: Client, proof: int | None) -> None:
        """Raises unless this client may lease the GPU. ``proof`` is a descriptor that came with the request."""
        gpu, site, caller = self.gpu, self._site, client.caller
        if site.gpus is not None and gpu.uuid.lower() not in site.gpus:
            raise ControlError(f"this site does not let clfreq control {gpu.uuid}")
        if caller.uid != 0 and site.group is not None and site.group not in caller.groups:
            raise ControlError(f"user {caller.uid} is not in the group that may set clocks here")
        if (
            gpu.device_file
            and gpu.device_file.exists()
            and (proof is None or not proves_access(proof, gpu.device_file))
        ):
            raise ControlError(f"{gpu.uuid} is not this job's GPU: it cannot open {gpu.device_file}")
        if gpu.is_partitioned():
            raise ControlError(f"{gpu.name} is in MIG mode, where all instances share one clock")
        client.admitted.add(gpu.uuid)

    def take(self, client: Client, lease: Lease) -> None:
        if lease.clocks:
            low, high = self.control.limits()
            if lease.clocks.core_mhz not in self.gpu.table.cores.get(lease.clocks.mem_mhz, ()):
                raise ControlError(f"{self.gpu.name} does not list the clocks {lease.clocks} MHz")
            if not all(low[i] <= lease.clocks[i] <= high[i] for i in (0, 1)):
                raise ControlError(f"the clocks {lease.clocks} MHz are outside this GPU's bounds, {low} to {high}")
        self.held[client] = lease
        try:
            self._settle()
        except ControlError:
            self.give_back(client)
            raise

    def give_back(self, client: Client) -> None:
        if self.held.pop(client, None):
            self.check()

    def check(self) -> None:
        """Bring the GPU in line with the leases that have not lapsed. If that fails, nobody keeps one."""
        self.held = {client: lease for client, lease in self.held.items() if lease.lapses_s > time.monotonic()}
        try:
            self._settle()
        except ControlError as error:
            log.warning("%s", error)
            self.held.clear()
            for _ in range(RESTORE_TRIES):
                with contextlib.suppress(ControlError):
                    return self.control.restore()
            log.error("%s is not as it was found: run `clfreq reset`", self.gpu.uuid)

    def _settle(self) -> None:
        if self.held and time.monotonic() - self._checked_s >= CHECK_EVERY_S:
            governed = {(c.caller.uid, pid) for c in self._clients for pid in c.pids}
            stranger = first_stranger(self.gpu.computing_pids(), governed)
            self._standing_down = (
                f"process {stranger}, which clfreq does not govern, is computing" if stranger else None
            )
            self._checked_s = time.monotonic()
        wishes = [lease.clocks for lease in self.held.values() if lease.clocks]
        if not wishes or len(wishes) < len(self.held) or self._standing_down:
            if not self.control.is_clean:
                self.control.restore()
            return
        fastest = wishes[0] if len(wishes) == 1 else self.gpu.table.nearest(*map(max, zip(*wishes, strict=True)))
        self.control.apply(fastest, all(lease.auto_boost for lease in self.held.values()))

    def grant(self) -> dict[str, Any]:
        low, high = self.control.limits()
        state = {"clocks": self.control.clocks, "low": low, "high": high, "shared": len(self.held) > 1}
        return {**state, "standing_down": self._standing_down if self.held else None}

    def status(self) -> dict[str, Any]:
        def described(clocks: Clocks | None) -> dict[str, int] | None:
            return clocks._asdict() if clocks else None

        leases = [{"uid": c.caller.uid, "pids": c.pids, "clocks": described(h.clocks)} for c, h in self.held.items()]
        standing_down = self._standing_down if self.held else None
        return {"set": described(self.control.clocks), "leases": leases, "standing_down": standing_down}
