"""``CLFREQ_SWITCH=launch``: the predicted clocks while a kernel runs, and none when it has finished."""

from __future__ import annotations

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from clfreq.core.clocks import Clocks
from clfreq.core.settings import Settings
from clfreq.governor.control.choice import policy_choice
from clfreq.governor.control.decision import NO_LEASE, Decision, Reason
from clfreq.governor.measure.clock_space import STOCK
from clfreq.governor.measure.events import Configured, Event, Finished, Gated, Stopped
from clfreq.governor.measure.ledger import Booking
from clfreq.governor.measure.meter import BUSY_AFTER_S, Meter
from clfreq.governor.measure.workload import Workload

Choice = tuple[Clocks, Reason]


class EachLaunch:
    def __init__(self, meter: Meter, settings: Settings, resting_mhz: int | None) -> None:
        self._meter, self._settings, self._resting_mhz = meter, settings, resting_mhz
        self._open: dict[tuple[int, int], tuple[Workload, Choice]] = {}  # by process and ticket
        self._chosen: WeakKeyDictionary[Workload, tuple[object, Choice]] = WeakKeyDictionary()

    def step(self, now_s: float, news: Sequence[Event | Booking]) -> Decision:
        for event in news:
            self._hear(event)
        if not self._open:
            return Decision(NO_LEASE, Reason.IDLE)
        for key, (workload, (setting, _)) in self._open.items():
            if not self._meter.space.allows(setting):  # the first lease has shown that the memory clock cannot be set
                self._open[key] = workload, self._choose(workload)
        # Kernels that run side by side get the fastest of their clocks.
        workload, (setting, reason) = max(self._open.values(), key=lambda one: (one[1][0] == STOCK, one[1][0]))
        if setting != STOCK:
            mem_mhz = max(other.mem_mhz for _, (other, _) in self._open.values())
            setting = self._meter.space.table.nearest(setting.core_mhz, mem_mhz)
        return Decision(setting, reason, now_s + BUSY_AFTER_S * 2, (workload,))

    def _hear(self, event: Event | Booking) -> None:
        match event:
            case Gated() if launch := self._meter.launches.get(event.process, {}).get(event.slot):
                workload = self._meter.kernels.get(launch.kind) or self._meter.on_its_own(launch)
                self._open[event.process, event.ticket] = workload, self._choose(workload)
            case Finished():
                self._open.pop((event.process, event.ticket), None)
            case Stopped():
                self._open = {key: one for key, one in self._open.items() if key[0] != event.process}
            case Configured():  # another controller has had the GPU meanwhile
                self._open = {}

    def _choose(self, workload: Workload) -> Choice:
        space = self._meter.space
        state = workload.record.estimate.stock, space.stock_is_known, space.allowed.tobytes()
        if workload not in self._chosen or self._chosen[workload][0] != state:
            self._chosen[workload] = state, self._predict(workload)
        return self._chosen[workload][1]

    def _predict(self, workload: Workload) -> Choice:
        setting = policy_choice(workload.record, workload.record.estimate.prior(), self._settings)
        if self._settings.clocks:
            return setting, Reason.FIXED
        if not workload.is_analysed:
            return STOCK, Reason.NOT_ANALYSED
        might_raise_the_clock = self._resting_mhz and setting.core_mhz >= self._resting_mhz
        if might_raise_the_clock and not self._meter.space.stock_is_known:
            return STOCK, Reason.FINDING_STOCK
        return setting, Reason.PREDICTED
