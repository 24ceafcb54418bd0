"""``CLFREQ_CLOCKS``: the same clocks for as long as there is work."""

from __future__ import annotations

from collections.abc import Sequence

from clfreq.core.settings import Settings
from clfreq.governor.control import tuning
from clfreq.governor.control.choice import release_in_s
from clfreq.governor.control.decision import NO_LEASE, Decision, Reason
from clfreq.governor.measure.events import Event, Granted
from clfreq.governor.measure.ledger import Booking
from clfreq.governor.measure.meter import Meter


class Fixed:
    def __init__(self, meter: Meter, settings: Settings) -> None:
        assert settings.clocks
        self._meter, self._wanted = meter, settings.clocks
        self._setting = meter.space.nearest_allowed(*self._wanted)

    def step(self, now_s: float, news: Sequence[Event | Booking]) -> Decision:
        meter = self._meter
        if any(isinstance(event, Granted) for event in news):  # the bounds may have changed
            self._setting = meter.space.nearest_allowed(*self._wanted)
        if release_in_s(meter) <= 0:
            return Decision(NO_LEASE, Reason.IDLE)
        serves = (meter.workload,) if meter.workload else ()
        return Decision(self._setting, Reason.FIXED, now_s + tuning.STEADY_TICK_S, serves)
