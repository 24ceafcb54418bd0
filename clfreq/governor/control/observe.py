"""``CLFREQ_MODE=observe``: no lease, and the clocks that the policy would choose."""

from __future__ import annotations

from collections.abc import Sequence

from clfreq.core.settings import Settings
from clfreq.governor.control import tuning
from clfreq.governor.control.choice import nap_s, policy_choice, release_in_s
from clfreq.governor.control.decision import NO_LEASE, Decision, Reason
from clfreq.governor.measure.clock_space import STOCK
from clfreq.governor.measure.estimate import Estimate
from clfreq.governor.measure.events import Event
from clfreq.governor.measure.ledger import Booking
from clfreq.governor.measure.meter import Meter


class Observe:
    def __init__(self, meter: Meter, settings: Settings) -> None:
        self._meter, self._settings = meter, settings
        self._advised_on: Estimate | None = None
        self._advice = STOCK

    def step(self, now_s: float, news: Sequence[Event | Booking]) -> Decision:
        workload, wake_s = self._meter.workload, now_s + tuning.STEADY_TICK_S
        if self._settings.mode == "off" or release_in_s(self._meter) <= 0:
            return Decision(NO_LEASE, Reason.IDLE)
        if not workload:
            return Decision(NO_LEASE, Reason.STARTING, wake_s)
        if (estimate := workload.record.estimate) is not self._advised_on:
            self._advised_on = estimate
            curve = estimate.curve(on_gpu_alone=self._settings.limit_on == "gpu")
            self._advice = policy_choice(workload.record, curve, self._settings)
        return Decision(NO_LEASE, Reason.OBSERVING, wake_s, (workload,), self._advice, nap_s=nap_s(self._meter))
