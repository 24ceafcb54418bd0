"""One GPU of the job: its state machines, wired to NVML's readings and to the keeper."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable

from clfreq.core.clocks import Clocks
from clfreq.core.errors import ControlError
from clfreq.core.settings import Settings
from clfreq.governor.auto import Auto
from clfreq.governor.card import STOCK, Card
from clfreq.governor.each_launch import EachLaunch
from clfreq.governor.kinds import Kind
from clfreq.governor.profiles import Profiles
from clfreq.governor.recorder import Recorder
from clfreq.gpu import Gpu, GpuError
from clfreq.keeper.client import Grant, KeeperClient, KeeperGone
from clfreq.model import library
from clfreq.model.evidence import Evidence
from clfreq.system import ranks

RENEW_S, LEASE_S = 0.5, 10.0  # a governor that is stopped loses its lease
TICK_S, IDLE_TICK_S, SETTLING_POLL_S = 0.025, 1.0, 0.001
RESTING_ABOVE = 0.7  # of the top clock


class Station:
    """Raises ControlError for a GPU that cannot be read. Later failures go to ``complain`` and end the control."""

    def __init__(
        self, gpu: Gpu, matched_by: str, keeper: Callable[[], KeeperClient], complain: Callable[[str], None]
    ) -> None:
        self.gpu, self.matched_by = gpu, matched_by
        self.recorder = Recorder(gpu, time.monotonic())
        self.card = Card(gpu.table, library.find(gpu.table))
        self.each = EachLaunch(self.card, self._guess_stock())
        self.auto = Auto(self.card, Settings(), ranks.size() == 1, os.environ.get("CLFREQ_LOOKAHEAD", ""))
        self.profiles = Profiles(("simulated " if gpu.simulated else "") + gpu.name)
        self.users: set[object] = set()  # the processes that have launched here and are still governed
        self.switches = 0
        self.is_open = False  # whether the keeper has admitted the job
        self.failure: str | None = None
        self.standing_down: str | None = None
        self.stock_until_s = -math.inf
        self.due_s = 0.0
        self._keeper, self._complain = keeper, complain
        self._kinds: dict[str, Kind] = {}
        self._asked: Clocks | None = None
        self._asked_s = 0.0
        self._is_lost = False

    def _guess_stock(self) -> int | None:
        """Until a kernel shows better, assume the highest clock that the GPU may boost to, which errs towards speed."""
        table, resting_mhz = self.gpu.table, self.gpu.sample().core_mhz or 0
        found, default = self.gpu.application_clocks(), self.gpu.application_clocks(default=True)
        if self.gpu.memory_is_fixed:
            self.card.limit(Clocks(0, table.top.mem_mhz), Clocks(max(table.pairs).core_mhz, table.top.mem_mhz))
        is_high = resting_mhz >= RESTING_ABOVE * table.top.core_mhz
        if found and default and (found.core_mhz < default.core_mhz or found.mem_mhz < default.mem_mhz):
            self.card.stock = table.nearest(*found)
        elif is_high and (not found or resting_mhz != found.core_mhz):
            self.card.stock = table.nearest(resting_mhz)
        elif is_high:
            return resting_mhz
        return None

    def kind(self, key: str, name: str, evidence: Evidence) -> Kind:
        if key not in self._kinds:
            self._kinds[key] = Kind(key, name, evidence)
            self.profiles.load(self._kinds[key])
        return self._kinds[key]

    def fail(self, cause: str) -> None:
        if not self.failure:
            self.failure = cause
            self._complain(cause)

    def open(self, settings: Settings) -> None:
        """Find out, without setting anything, whether clocks can be controlled. Only a strict job tries them."""
        if self.is_open or self.failure or settings.mode != "control":
            return None
        if settings.clocks and not self._lists(*settings.clocks):
            low, high = self.gpu.table.pairs[0], self.gpu.table.top
            return self.fail(f"CLFREQ_CLOCKS is not near any clocks of {self.gpu.name}, which has {low} to {high} MHz")
        try:
            self._obey(self._keeper().open(self.gpu), time.monotonic())
            if settings.strict:
                self._obey(self._keeper().lease(self.gpu, self.card.fixed(*self.card.stock)), time.monotonic())
                self._obey(self._keeper().release(self.gpu), time.monotonic())
            self.is_open = True
        except ControlError as error:
            self.fail(str(error))

    def _lists(self, core_mhz: int, mem_mhz: int | None) -> bool:
        near = self.gpu.table.nearest(core_mhz, mem_mhz)
        return abs(near.core_mhz / core_mhz - 1) < 0.1 and abs(near.mem_mhz / (mem_mhz or near.mem_mhz) - 1) < 0.1

    def _wish(self, now_s: float) -> Clocks | None:
        settings = self.auto.settings
        if self.failure or not self.users or settings.mode != "control":
            return None
        if self.each.running or settings.switch == "launch":
            return self.each.wish
        return STOCK if self.auto.wish and now_s < self.stock_until_s else self.auto.wish

    def step(self) -> None:
        """Read, decide and act. Due again at ``due_s``."""
        now_s = time.monotonic()
        if self._is_lost:
            self.due_s = math.inf
            return
        try:
            self.due_s = self._decide(now_s)
        except GpuError as error:
            self._is_lost = True
            self.fail(str(error))
        if self.act() and self.auto.timeline.is_settling:
            self.due_s = now_s

    def _decide(self, now_s: float) -> float:
        auto, running = self.auto, next(iter(self.each.running.values()), None)
        core_mhz, mem_mhz, _ = self.recorder.sample(now_s, running.subject if running else auto.subject)
        reached = Clocks(core_mhz, mem_mhz or self.card.stock.mem_mhz) if core_mhz else None
        auto.sampled(now_s, reached)
        if not auto.timeline.is_settling and not auto.is_shared:
            self.each.sampled(now_s, reached, auto.timeline.asked)
        due_s = auto.decide(now_s)
        if auto.wish:
            if now_s >= auto.counter.read_at_s:
                auto.counted(now_s, self.recorder.read_energy_j())
            due_s = min(due_s, auto.counter.read_at_s)
        return min(due_s, now_s + (TICK_S if running or not self.recorder.has_counter else IDLE_TICK_S))

    def act(self) -> bool:
        """Bring the lease in line with the wish. True if the keeper was asked."""
        now_s = time.monotonic()
        wish = self._wish(now_s)
        if wish == self._asked and (wish is None or now_s - self._asked_s < RENEW_S):
            return False
        if wish and not self.is_open:
            return False
        if wish and wish != STOCK and not self.card.allowed[self.card.index[wish]]:
            wish = STOCK  # the bounds have narrowed since it was chosen
        self._asked, self._asked_s = wish, now_s
        try:
            if wish is None:
                grant = self._keeper().release(self.gpu)
            else:
                grant = self._keeper().lease(self.gpu, None if wish == STOCK else wish, lasts_s=LEASE_S)
            self._obey(grant, now_s)
        except KeeperGone:
            raise
        except ControlError as error:
            self.fail(str(error))
            self.auto.timeline.switched(now_s, time.monotonic(), STOCK)
        return True

    def await_clock(self) -> None:
        """Until the clock has followed the last switch, or it is plain that it will not."""
        while self.auto.timeline.is_settling and self.auto.timeline.asked != STOCK and not self.failure:
            self.step()
            time.sleep(SETTLING_POLL_S * self.auto.timeline.is_settling)
        self.due_s = min(self.due_s, time.monotonic() + TICK_S)

    def drop_lease(self) -> None:
        """For when the keeper has gone, and the lease with it."""
        self._asked = None
        self.auto.timeline.switched(time.monotonic(), time.monotonic(), STOCK)

    def _obey(self, grant: Grant, began_s: float) -> None:
        in_force = grant.clocks or STOCK
        self.switches += in_force != self.auto.timeline.asked
        self.auto.timeline.switched(began_s, time.monotonic(), in_force)
        self.card.limit(grant.low, grant.high)
        if not self.card.stock_is_known and self.card.stock.core_mhz > grant.high.core_mhz:
            self.card.stock = self.card.stock_near(grant.high.core_mhz)
        self.auto.is_shared = grant.shared or bool(grant.standing_down)
        if grant.standing_down and not self.standing_down:
            self._complain(f"standing down on {self.gpu.name}: {grant.standing_down}")
        self.standing_down = grant.standing_down or self.standing_down
