"""One GPU's loop: events go to the meter and the controller, and the wish to the lease. No step waits for anything."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol
from weakref import WeakKeyDictionary

from clfreq.core.clocks import Clocks, ClockTable
from clfreq.core.settings import Settings
from clfreq.governor.control import Options, controller_for
from clfreq.governor.control.decision import NO_LEASE, Controller, Decision, Reason, Wish
from clfreq.governor.lease import Lease
from clfreq.governor.measure.clock_space import STOCK, ClockSpace
from clfreq.governor.measure.events import Configured, Counted, Event, Finished, Granted, Refused, Sampled
from clfreq.governor.measure.meter import Meter
from clfreq.governor.measure.power import PERIOD_S, FlowingCounter, SteppingCounter
from clfreq.governor.measure.workload import Workload
from clfreq.model.library import Model

SAMPLED_POWER_S = 0.025  # between samples, where they are the only source of energy
IDLE_SAMPLE_S = 1.0
DOZE_AFTER_S, DOZING_SAMPLE_S = 2.0, 10.0  # a card falls asleep after 5 s without a reading
COUNT_FOR_S = 1.0  # into a gap
MAX_CONTROLLERS = 8
UNGOVERNED = Configured(Settings(mode="off"))


@dataclass(frozen=True)
class Setup:
    """What a loop starts from. A trace stores it, so its fields and theirs are a stored format."""

    table: ClockTable
    stock: Clocks  # a guess
    low: Clocks  # the bounds of what may be asked for, until the keeper has named them
    high: Clocks
    has_counter: bool  # or else no power to sample either
    options: Options
    energy_moves_in_steps: bool = True
    power_lag_s: float = 0.0
    may_sleep: bool = False


class Port(Protocol):
    """The GPU and the keeper, as the loop reaches them. No call waits."""

    def sample(self, now_s: float, workload: Workload | None) -> Clocks | None: ...

    def count(self) -> None:
        """Answered by a ``Counted`` event."""

    def ask(self, wish: Wish) -> None:
        """Answered by a ``Granted`` or ``Refused`` event."""


Listener = Callable[["DeviceLoop", float, Sequence[Event]], None]  # is told the time and the events of every turn


class DeviceLoop:
    def __init__(self, setup: Setup, model: Model, port: Port, listener: Listener | None = None) -> None:
        space = ClockSpace(setup.table, model, setup.stock)
        space.limit(setup.low, setup.high)
        self.meter = Meter(
            space, SteppingCounter() if setup.energy_moves_in_steps else FlowingCounter(setup.power_lag_s)
        )
        self.lease = Lease(port.ask)
        self.configured = UNGOVERNED
        self.decision = Decision(NO_LEASE, Reason.IDLE)
        self.choices: WeakKeyDictionary[Workload, dict[Clocks, Reason]] = WeakKeyDictionary()  # the latest last
        self.due_s = math.inf
        self._setup, self._port, self._listener = setup, port, listener
        self._inbox: list[Event] = []
        self._controllers: dict[Configured, Controller] = {}  # each keeps its own budget; the latest last
        self._controller = self._controller_for(UNGOVERNED)
        self._is_refused = self._is_counting = False

    @property
    def is_in_line(self) -> bool:
        """Whether all that was posted has reached the keeper."""
        return self.due_s > -math.inf and self.lease.meets(self.decision.wish)

    @property
    def nap_s(self) -> float:
        """For how long nothing need be posted, unless a turn is due sooner."""
        return self.decision.nap_s if self.is_in_line and not self.meter.counter.is_searching else 0.0

    @property
    def is_dozing(self) -> bool:
        """Whether readings are rare, so that an idle card can fall asleep."""
        return self._setup.may_sleep and self.meter.idle_s > DOZE_AFTER_S

    def post(self, event: Event) -> None:
        self._inbox.append(event)
        if not self._is_routine(event):
            self.due_s = -math.inf

    def _is_routine(self, event: Event) -> bool:
        """More of the same, which can wait for the next turn."""
        meter, decision = self.meter, self.decision
        if isinstance(event, Counted):
            return not meter.counter.is_searching
        if isinstance(event, Granted):  # a renewal
            is_same = event.setting == meter.timeline.asked == decision.wish and event.is_shared == meter.is_shared
            return is_same and decision.serves != () and meter.running is None
        if not isinstance(event, Finished) or event.ticket or decision.reason is Reason.IDLE:
            return False
        launch, workload = meter.launches.get(event.process, {}).get(event.slot), meter.workload
        return bool(launch and workload and workload.is_phase and meter.phases.goes_on_with(launch.kind))

    def turn(self, now_s: float) -> None:
        """Call it at ``due_s``."""
        meter = self.meter
        news, self._inbox = self._inbox, []
        news.append(Sampled(self._port.sample(now_s, meter.workload)))
        for event in news:
            self._hear(event)
        decision = self._controller.step(now_s, [*news, *meter.take(now_s, news)])
        if decision.wish is not NO_LEASE and not meter.space.allows(decision.wish):
            decision = replace(decision, wish=STOCK)  # the bounds have narrowed since it was chosen
        self._note(decision)
        self.lease.follow(decision.wish, now_s)
        due_s = min(decision.wake_s, self._count(now_s), now_s + self._sample_in_s(now_s))
        self.due_s = -math.inf if self._inbox else due_s
        if self._listener:
            self._listener(self, now_s, news)

    def _hear(self, event: Event) -> None:
        if isinstance(event, Finished):
            return
        self.lease.hear(event)
        self._is_counting &= not isinstance(event, Counted)
        if isinstance(event, Configured | Refused):
            self._is_refused |= isinstance(event, Refused)
            self.configured = event if isinstance(event, Configured) else self.configured
            observing = Configured(self.configured.settings._replace(mode="observe"))
            self._controller = self._controller_for(observing if self._is_refused else self.configured)

    def _controller_for(self, configured: Configured) -> Controller:
        controller = self._controllers.pop(configured, None)
        self._controllers[configured] = controller or controller_for(configured, self.meter, self._setup.options)
        if len(self._controllers) > MAX_CONTROLLERS:
            del self._controllers[next(iter(self._controllers))]
        return self._controllers[configured]

    def _note(self, decision: Decision) -> None:
        before, self.decision = self.decision, decision
        is_new = (decision.wish, decision.reason, decision.serves) != (before.wish, before.reason, before.serves)
        if is_new and decision.wish is not NO_LEASE and not decision.reason.is_passing:
            for workload in decision.serves:
                choices = self.choices.setdefault(workload, {})
                choices.pop(decision.wish, None)
                choices[decision.wish] = decision.reason

    def _count(self, now_s: float) -> float:
        """Has the energy counter read if that is due. Returns when it next may be."""
        if self.meter.idle_s > COUNT_FOR_S:
            return math.inf
        if not self._is_counting and now_s >= self.meter.counter.read_at_s:
            self._is_counting = True
            self._port.count()
        return now_s + PERIOD_S if self._is_counting else self.meter.counter.read_at_s

    def _sample_in_s(self, now_s: float) -> float:
        if self.meter.timeline.is_settling:
            return self.meter.timeline.look_in_s(now_s)
        if self.is_dozing:
            return DOZING_SAMPLE_S
        return IDLE_SAMPLE_S if self._setup.has_counter else SAMPLED_POWER_S
