"""Takes the events of one GPU, and keeps what is known of it. Controllers and the report only read it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from clfreq.governor.measure import events
from clfreq.governor.measure.clock_space import STOCK, ClockSpace
from clfreq.governor.measure.launches import LONG_S, Kind, Launch
from clfreq.governor.measure.ledger import PAUSE_S, Booking, Ledger, Paused
from clfreq.governor.measure.meetings import Calendar
from clfreq.governor.measure.peers import Peers
from clfreq.governor.measure.phases import Phases
from clfreq.governor.measure.power import Counter, Power, Window, idle_shares
from clfreq.governor.measure.profile import Learned, Profile
from clfreq.governor.measure.queues import LATENCY_S, Queues, Stretch
from clfreq.governor.measure.rates import Reading
from clfreq.governor.measure.record import GpuState
from clfreq.governor.measure.timeline import Timeline
from clfreq.governor.measure.workload import Workload
from clfreq.gpu.base import MEMORY_LAG_S, Utilisation

FLUSH_AFTER_S = 2 * LATENCY_S  # of idling
BUSY_AFTER_S = 0.01  # by then a GPU has left its idle clock
STEADY_S, STEADY_PERIODS = 1.0, 4  # after this long without a change, the counter is read at every fourth move
LEAST_MEMORY_UTILISATION = 0.08
YOUNG_S = 2.0  # of a record's work
MAX_KINDS, MAX_KERNELS, PHASES_PER_KIND = 4096, 1024, 4


class Running(NamedTuple):
    """A long launch that has the GPU to itself."""

    launch: Launch
    start_s: float


class Meter:
    def __init__(self, space: ClockSpace, counter: Counter) -> None:
        self.space = space
        self.timeline, self.counter = Timeline(), counter
        self._gpu = GpuState(space, self.timeline, Power())
        self._ledger = Ledger(self._gpu)
        self.history, self.savings = self._ledger.history, self._ledger.savings
        self.phases = Phases(self._gpu, self._ledger.book)
        self.kernels: dict[Kind, Workload] = {}  # the long ones, the latest last
        self.launches: dict[int, dict[int, Launch]] = {}  # by process and slot
        self.workload: Workload | None = None  # whose turn it is
        self.running: Running | None = None
        self.idle_s = math.inf
        self.is_shared = False  # with another job, so that measurements are of no use
        self._queues = Queues()
        self._kinds: dict[str, Kind] = {}  # the latest last
        self._latest: Workload | None = None  # whose span closed last
        self._awaits_first_span = False  # after a pause, which any work may follow
        self._woke_s = self._resumed_s = self._turn_began_s = self._memory_read_s = -math.inf
        self._took_over_s = -math.inf  # when a turn last began straight after another

    @property
    def workloads(self) -> list[Workload]:
        return [*self.kernels.values(), *self.phases.known]

    @property
    def peers(self) -> Peers | None:
        return self._ledger.peers

    @property
    def idle_w(self) -> float:
        """In short gaps at stock. Zero until there has been one to measure."""
        return max(self._gpu.power.watts.value(idle_shares(STOCK, self.space.table, 1)), 0)

    def _kernel(self, launch: Launch) -> Workload:
        """The workload of a kind on its own."""
        kind = launch.kind
        known = self.kernels.pop(kind, None)
        self.kernels[kind] = known or self.on_its_own(launch)
        if not known:
            self._recall(kind)
        if len(self.kernels) > MAX_KERNELS:
            del self.kernels[next(iter(self.kernels))]
        return self.kernels[kind]

    def on_its_own(self, launch: Launch) -> Workload:
        """For a launch that has had no time booked. The meter does not keep it."""
        return Workload(self._gpu, {launch: launch.recent_s}, is_phase=False)

    def take(self, now_s: float, news: Iterable[events.Event]) -> list[Booking]:
        """Returns the time that has been accounted for since the last call."""
        readings, must_flush = [], False
        for event in news:
            if isinstance(event, events.Sampled | events.Counted):
                readings.append(event)
            else:
                self._hear(now_s, event)
                must_flush |= isinstance(event, events.Flushed | events.Stopped | events.Configured)
        for reading in readings:
            if isinstance(reading, events.Sampled):
                self.timeline.sampled(now_s, reading.reached)
        self._catch_up(now_s, must_flush)
        for reading in readings:
            self._sampled(now_s, reading) if isinstance(reading, events.Sampled) else self._counted(reading)
        if self._gpu.power.solve(self._ledger.until_s) and self._ledger.last:
            record, setting = self._ledger.last
            if not record.has_measured(setting):
                record.compare()
        if must_flush:
            for workload in self.history.recent:
                workload.record.compare()
        bookings, self._ledger.bookings = self._ledger.bookings, []
        return bookings

    def _hear(self, now_s: float, event: events.Event) -> None:
        match event:
            case events.Finished(ok=True):
                launches = self.launches[event.process]
                self._resumed(event.start_s)
                self._ledger.held_s += event.held_s
                bag = [(launches[slot], number) for slot, number in event.bag]
                self._queues.finished(event, launches[event.slot], bag, self.timeline.changed_s)
            case events.Finished():
                self._queues.abandon(now_s, event.process, event.queue)
            case events.Began():
                self._resumed(event.at_s)
                self._queues.began((event.process, event.queue), self.launches[event.process][event.slot], event.at_s)
            case events.Gated():
                launch = self.launches[event.process][event.slot]
                launch.is_gated = launch.is_long = True
                self._kernel(launch)
            case events.Declared():
                self._declared(event)
            case events.Stopped():
                self._queues.abandon(now_s, event.process)
                if event.for_good:
                    self.launches.pop(event.process, None)
            case events.Granted():
                if event.setting == STOCK != self.timeline.asked and self.idle_s > FLUSH_AFTER_S and self.workload:
                    self.workload.record.rested()
                self.timeline.switched(event.asked_s, event.done_s, event.setting)
                self.space.limit(event.low, event.high)
                is_young = self.workload and self.workload.record.busy_s < YOUNG_S
                if self.workload and is_young and event.is_shared and not self.is_shared:
                    self.workload.restart()  # news of the other job is late, and has spoilt much of the little there is
                self.is_shared = event.is_shared
            case events.Refused():
                self.timeline.switched(event.at_s, event.at_s, STOCK)
            case events.Configured():
                self._configured(now_s, event)

    def _configured(self, now_s: float, event: events.Configured) -> None:
        self._gpu.is_coupled |= event.is_coupled
        limit, peers = event.settings.policy.cap, self.peers
        if limit and event.to_wall_s is not None and not (peers and peers.limit == limit):
            calendar = peers.calendar if peers else Calendar(now_s, event.to_wall_s)
            self._ledger.peers = Peers(calendar, calendar.meeting(now_s), limit, self.timeline)

    # Launches and their kinds.

    def _declared(self, event: events.Declared) -> None:
        launches = self.launches.setdefault(event.process, {})
        launch, kind = launches.get(event.slot), self._kinds.pop(event.kind, None)
        if launch and not kind and launch.kind.is_provisional:  # what was measured meanwhile is kept
            kind = launch.kind
            self._kinds.pop(kind.key, None)
            kind.key, kind.evidence, kind.profile = event.kind, event.evidence, event.profile
            kind.is_provisional = False
        kind = kind or Kind(event.kind, event.name, event.evidence, event.profile, event.is_provisional)
        if not kind.evidence.shares:  # a CUDA kernel's features come later, and leave its key as it was
            kind.evidence = event.evidence
        self._kinds[kind.key] = kind
        if len(self._kinds) > MAX_KINDS:
            del self._kinds[next(iter(self._kinds))]
        if not launch:
            launches[event.slot] = Launch(kind, event.size, event.evidence, event.is_exact, event.is_collective)
            self._queues.collectives.are_used |= event.is_collective
            return
        launch.kind, launch.size, launch.evidence = kind, event.size, event.evidence
        for workload in self.workloads:
            if kind in workload.mix:
                self.phases.renamed(workload) if workload.is_phase else self._recall(kind)
                workload.record.compare(anew=True)

    def _recall(self, kind: Kind) -> None:
        if kind.profile and kind.profile.alone:
            self.kernels[kind].record.recall(kind.profile.alone)

    # Who is running.

    def _resumed(self, at_s: float) -> None:
        gap_s = self._queues.idle_s(at_s)
        if gap_s > PAUSE_S:
            self._ledger.bookings.append(Paused())
            self._awaits_first_span, self._latest, self._woke_s = True, None, at_s
        if gap_s > FLUSH_AFTER_S:
            self._resumed_s = at_s

    @property
    def unbooked_from_s(self) -> float:
        """Work since then is still to be booked."""
        return max(self._ledger.until_s, self._resumed_s)

    def _catch_up(self, now_s: float, must_flush: bool) -> None:
        if self.is_shared:
            self._ledger.shared_until_s = now_s
        for span in self._queues.spans(now_s, must_flush):
            if span.lone:
                self.phases.flush(is_interrupted=True)
                self._latest = self._kernel(span.lone)
                self._ledger.book(self._latest, span)
            else:
                self.phases.add(span)
                if not self._awaits_first_span or self.phases.is_in_line:
                    self._latest = self.phases.current
            self._awaits_first_span &= self._latest is None
        self.idle_s = self._queues.idle_s(now_s)
        if must_flush or self.idle_s > FLUSH_AFTER_S:
            self.phases.flush()
            self._latest = self._latest or self.phases.current
        lone = next((one for one in self._queues.running if self._is_lone(one, now_s)), None)
        self.running = Running(lone.last, lone.start_s) if lone else None
        if lone:
            self.phases.flush(is_interrupted=True)
        workload = self._kernel(lone.last) if lone else self._latest
        if workload is not self.workload:
            self._took_over_s = self._began_s(workload) if self.workload and workload else -math.inf
            self.workload, self._turn_began_s = workload, now_s
        if now_s - max(self._turn_began_s, self.timeline.changed_s) < STEADY_S:
            self.counter.hurry(now_s)

    def _began_s(self, workload: Workload) -> float:
        """The latest that its turn can have begun, which is some time before that is noticed."""
        return (self.running.start_s if self.running else self._ledger.until_s) - self.history.lasted_s(workload)

    def _is_lone(self, stretch: Stretch, now_s: float) -> bool:
        launch, lasted_s = stretch.last, now_s - stretch.start_s
        is_long = launch.is_long or (launch.is_long is None and lasted_s >= LONG_S)
        expects_company = launch.had_company and lasted_s < 2 * launch.recent_s
        return is_long and not expects_company and not self._queues.has_company(stretch)

    def _sampled(self, now_s: float, event: events.Sampled) -> None:
        """Under a power cap each workload reaches a clock of its own, so a reading counts only if its owner is sure."""
        running, setting, owner = self._queues.running, self.timeline.in_force, self.workload
        if owner and not owner.is_phase and not self.running:
            owner = self.phases.current if running else None
        is_busy = now_s - running[0].start_s > BUSY_AFTER_S if running else self.idle_s < LATENCY_S
        if not (is_busy and event.reached and owner) or self.timeline.is_settling or self.is_shared:
            return
        if setting != STOCK or self.space.is_busy_reading(event.reached.core_mhz):
            owner.record.reached(setting, event.reached)

    @property
    def wants_utilisation(self) -> bool:
        is_at_stock = self.timeline.in_force == STOCK and not self.timeline.is_settling
        return bool(self.workload and self.workload.record.wants_utilisation and is_at_stock and not self.is_shared)

    def _is_blurred(self, window: Window) -> bool:
        """A sensor that lags still shows the clocks, or the pause, that came before."""
        lag_s = self.counter.lag_s
        return bool(lag_s) and max(self.timeline.changed_s, self._woke_s) > window.start_s - lag_s

    def _is_of_use(self, reading: Utilisation, at_s: float) -> bool:
        """Of the present workload alone, at stock. A late one may also hold idle time, whose share it tells."""
        own_s = at_s - max(self._turn_began_s, self.timeline.changed_s, self._resumed_s)
        since_other_work_s = at_s - max(self._took_over_s, self.timeline.changed_s)
        is_clean = own_s >= reading.over_s and since_other_work_s >= reading.over_s + reading.late_s
        return is_clean and self.idle_s < LATENCY_S and self.wants_utilisation

    def _counted(self, event: events.Counted) -> None:
        steady_s = event.at_s - max(self._turn_began_s, self.timeline.changed_s)
        window = self.counter.reading(event.at_s, event.energy_j, STEADY_PERIODS if steady_s > STEADY_S else 1)
        if window and not self._is_blurred(window):
            self._gpu.power.counted(window)
        if (reading := event.utilisation) and self.workload and self._is_of_use(reading, event.at_s):
            self.workload.record.utilised(reading)
        if not (self.running and self.workload) or self.timeline.is_settling or self.is_shared:
            return
        shown_s = event.at_s - max(self.running.start_s, self.timeline.changed_s)
        record, utilisation = self.workload.record, event.memory_utilisation or 0.0
        if shown_s >= LONG_S and not record.speeds.memory.seconds:  # slower clocks must not end their own trial
            record.memory_utilisation = utilisation
        if shown_s >= MEMORY_LAG_S and record.memory_utilisation >= LEAST_MEMORY_UTILISATION and utilisation:
            seconds = min(max(event.at_s - self._memory_read_s, 0.01), MEMORY_LAG_S / 2)
            self._memory_read_s = event.at_s
            record.speeds.memory.observe(Reading({self.timeline.in_force: 1}, utilisation, seconds, event.at_s))
            if self.timeline.in_force in record.spent.keys() - record.measured.keys():
                record.compare()

    # For the next run.

    def profiles(self) -> Iterator[tuple[Kind, Profile]]:
        """What the run did not come across again is kept as it was."""
        alone = {kind: learned for kind, one in self.kernels.items() if (learned := one.record.learned())}
        phases: dict[Kind, list[Learned]] = {}
        unit_s: dict[Kind, float] = {}
        for workload in sorted(self.workloads, key=lambda workload: -workload.busy_s):
            learned = self.phases.learned(workload) if workload.is_phase else alone.get(workload.main_kind)
            if not learned:
                continue
            if workload.is_phase:
                phases.setdefault(workload.main_kind, []).append(learned)
            for launch, _, _ in workload.record.shares():
                if launch.kind not in unit_s or not workload.is_phase:
                    unit_s[launch.kind] = (workload.record.stock_s(launch) or launch.recent_s) / launch.size
        for kind, stock_s in unit_s.items():
            old = kind.profile or Profile(stock_s, ())
            own_phases = tuple(phases.get(kind, ())[:PHASES_PER_KIND]) or old.phases
            if not kind.is_provisional:
                yield kind, Profile(stock_s, own_phases, alone.get(kind, old.alone))
