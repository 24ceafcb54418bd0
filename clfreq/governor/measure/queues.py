"""From how far each queue has got to spans of the GPU's time, however the queues overlap.

A *stretch* is the time in which one queue worked through some launches. Where stretches overlap, each moment is shared
out among them, so that their times add up to the GPU's. A *span* is a run of whole stretches, cut where no long one is
under way.

While a kernel of one queue holds up another, NVIDIA's driver tells of both queues' events late and together, so starts
and ends say nothing of single launches. Such queues are *entangled*: each counts as busy from one end to the next, and
spans are long enough to hold the news of all.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

from clfreq.governor.measure.collectives import Collectives
from clfreq.governor.measure.events import Finished
from clfreq.governor.measure.launches import LONG_S, TIMEABLE_S, Launch, Pace
from clfreq.wire import shim

Counts = Sequence[tuple[Launch, int]]
QueueId = tuple[int, int]  # a process, and its number for the queue

UNWATCHED_S = 1.5 * shim.WATCH_EVERY_NS / 1e9  # the longest for which launches go unwatched
LATENCY_S = UNWATCHED_S + (shim.BATCH_NS + shim.ANNOUNCED_NS) / 1e9  # within which any launch is heard of
SEAM_S = 0.001  # a gap that polling cannot tell from none
SPAN_S = 0.025  # the least that is worth booking, unless a gap follows
SPAN_GAP_S = 0.005  # a longer gap ends a span
LONE_SPAN_S = 0.25  # a launch that goes on alone is booked this often
LONGEST_SPAN_S = 5.0  # beyond this, what overlaps an unfinished launch is booked without being timed
QUIET_S = 1.0  # a queue that has been silent for this long is not waited for
LEAST_LAG_S, LONGEST_LAG_S, LAG_MARGIN = 0.005, 0.9, 1.2
SLOWED_BY_COMPANY = 3  # times as long as usual, that a bag may take without being a sign of lag
ENTANGLED_S = 0.5  # at least
ENTANGLED_LAGS, ENTANGLED_SPAN_LAGS = 4, 1.2  # for how many lags queues count as entangled, and a span then lasts
OVERLOOKED = 0.25  # of a bag's launches; with more, its work is unknown
HELD_UP = 0.95  # a stretch whose work explains less of its time was held up by any collective beside it
ALONE = 0.9  # of a stretch's time must be its own


@dataclass(eq=False, slots=True)
class Stretch:
    queue: QueueId
    start_s: float
    end_s: float  # infinite while its launch runs
    counts: Counts
    watched: Launch | None = None  # its last launch, if that was timed by itself
    watched_s: float = 0.0
    is_first: bool = False  # whether that launch is the first of its kind
    load: float = 1.0  # the share of it in which the queue had work
    is_run: bool = False  # whether the queue never ran dry, so that its length is that of its launches
    hides_gaps: bool = False  # whether its launches are too short to tell from the gaps, which then count as work
    given_s: float = 0.0  # to other queues
    mixed_s: float = 0.0  # of its time, already counted into the mix of a span
    shares: Sequence[tuple[Launch, int, float]] = ()  # once it has ended: each launch's count, and part of ``busy_s``

    @property
    def busy_s(self) -> float:
        return max((self.end_s - self.start_s) * self.load - self.given_s, 0)

    @property
    def own_share(self) -> float:
        return self.busy_s / (self.busy_s + self.given_s) if self.given_s else 1.0

    def share_out(self) -> None:
        scale = max(self.busy_s, 1e-9) / _work_s(self.counts)
        self.shares = [(launch, number, number * launch.recent_s * scale) for launch, number in self.counts]

    @property
    def last(self) -> Launch:
        return self.counts[-1][0]


@dataclass(slots=True)
class Span:
    start_s: float
    end_s: float
    busy_s: float = 0.0
    stretches: list[Stretch] = field(default_factory=list)  # those that ended in it, if they can be timed
    seconds: dict[Launch, float] = field(default_factory=dict)
    lone: Launch | None = None  # a long launch that had it to itself


@dataclass
class Queue:
    end_s: float = -math.inf  # how far it has got
    has_more: bool = False  # whether it went straight on
    running: Stretch | None = None
    is_swept: bool = False  # whether the running stretch has been entered before its end is known


class Queues:
    def __init__(self) -> None:
        self.busy_until_s = -math.inf
        self.collectives = Collectives()
        self._queues: dict[QueueId, Queue] = {}
        self._waiting: list[tuple[float, int, Stretch]] = []  # a heap, by start
        self._order = count()
        self._under_way: list[Stretch] = []  # at the moment that the sweep has reached
        self._swept_s = -math.inf
        self._lag_s = 0.0  # how late news comes, while queues are entangled
        self._entangled_until_s = -math.inf
        self._pace = Pace()
        self._span: Span | None = None
        self._closed: list[Span] = []

    @property
    def running(self) -> list[Stretch]:
        return [queue.running for queue in self._queues.values() if queue.running]

    def idle_s(self, now_s: float) -> float:
        return 0.0 if self.running else max(now_s - self.busy_until_s - self._lag_s, 0)

    def has_company(self, stretch: Stretch) -> bool:
        """Whether another queue has been busy during this running one, and may still be."""
        others = (queue for key, queue in self._queues.items() if key != stretch.queue)
        return bool(self._lag_s) or any(queue.running or queue.end_s > stretch.start_s + SEAM_S for queue in others)

    def began(self, key: QueueId, launch: Launch, at_s: float) -> None:
        if launch.is_collective:
            return
        queue = self._queues.setdefault(key, Queue())
        if not queue.running:  # on an out-of-order queue, the first stands for all
            queue.running = Stretch(key, max(at_s, queue.end_s), math.inf, ((launch, 1),))

    def finished(self, event: Finished, launch: Launch, bag: Counts, clocks_changed_s: float) -> None:
        key = event.process, event.queue
        if self.collectives.are_used:
            bag = self.collectives.note(event, launch, bag)
        if launch.is_collective:
            self._finished_waiting(event, launch, bag)
            return
        queue = self._queues.setdefault(key, Queue())
        took_s = event.end_s - event.start_s
        if self._pace.since_s < clocks_changed_s < event.end_s:
            self._pace = Pace(clocks_changed_s)
        for other, _ in bag:
            other.unwatched_bags += 1
        launch.watched(took_s)
        if not launch.is_long:
            self._pace.watched(took_s, launch.recent_s)
        self._note_lag(event, queue, bag)
        running = queue.running if queue.running and queue.running.last is launch else None
        if running and queue.is_swept:
            stretch = running
            stretch.end_s = max(event.end_s, stretch.start_s)
        elif self._lag_s:
            went_on = event.queued_s - queue.end_s < self._lag_s + (UNWATCHED_S if bag else 0)
            start_s = queue.end_s if went_on else min(event.queued_s, event.end_s)
            stretch = Stretch(key, start_s, max(event.end_s, start_s), (*bag, (launch, 1)), is_run=True)
            self._enter_later(stretch)
        else:
            if bag and launch.is_long:  # it is judged on its own
                self._enter_later(self._stretch(event, queue.end_s, bag, event.start_s, has_bag=True))
                bag, queue.end_s = (), event.start_s
            end_s = max(event.start_s, event.end_s)
            stretch = self._stretch(event, queue.end_s, (*bag, (launch, 1)), end_s, bool(bag))
            self._enter_later(stretch)
        stretch.watched, stretch.watched_s = launch, took_s
        stretch.is_first, launch.kind.has_run = not launch.kind.has_run, True
        if running:
            queue.running, queue.is_swept = None, False
        queue.end_s, queue.has_more = max(queue.end_s, event.end_s), event.more
        self.busy_until_s = max(self.busy_until_s, event.end_s)

    def _finished_waiting(self, event: Finished, collective: Launch, bag: Counts) -> None:
        """Its own time is a gap. A queue that has nothing but collectives is not followed at all."""
        collective.watched(event.end_s - event.start_s)
        key = event.process, event.queue
        if not bag and key not in self._queues:
            return
        queue = self._queues.setdefault(key, Queue())
        if bag:
            self._enter_later(self._stretch(event, queue.end_s, bag, event.start_s, has_bag=True))
            self.busy_until_s = max(self.busy_until_s, event.start_s)
        queue.end_s, queue.has_more = max(queue.end_s, event.end_s), event.more

    def _stretch(self, event: Finished, previous_end_s: float, counts: Counts, end_s: float, has_bag: bool) -> Stretch:
        """That of some launches which were over at ``end_s``, on a queue that had got to ``previous_end_s``."""
        stretch = self._whole_stretch(event, previous_end_s, counts, end_s, has_bag)
        length_s = stretch.end_s - stretch.start_s
        if self.collectives.are_used and has_bag and length_s > 0:
            unhindered_s = length_s - self.collectives.waited_s(event.process, stretch.start_s, stretch.end_s)
            load = max(unhindered_s, _work_s(counts) * self._pace.factor) / length_s
            if load < min(stretch.load, HELD_UP):
                stretch.load, stretch.is_run = load, False
        return stretch

    def _whole_stretch(
        self, event: Finished, previous_end_s: float, counts: Counts, end_s: float, has_bag: bool
    ) -> Stretch:
        queue = event.process, event.queue
        never_ran_dry = event.queued_s <= previous_end_s <= end_s
        if never_ran_dry and (has_bag or event.start_s - previous_end_s < SEAM_S):
            return Stretch(queue, previous_end_s, end_s, counts, is_run=True)
        if not has_bag:
            return Stretch(queue, event.start_s, end_s, counts)
        # The host fed the queue at its own pace, so there are gaps that nobody saw.
        work_s, start_s = _work_s(counts), min(previous_end_s, end_s)
        is_timeable = _is_timeable(counts, work_s)
        work_s *= self._pace.factor if is_timeable else 1
        if event.queued_s - previous_end_s > UNWATCHED_S + SPAN_GAP_S:  # most ran before a gap, and are told only now
            longest_s = LATENCY_S if is_timeable else UNWATCHED_S
            ran_s = min(work_s, longest_s) if _is_known(counts) else max(work_s, LATENCY_S)
            start_s = max(start_s, end_s - ran_s)
            start_s = min(start_s, event.start_s)
        load = min(work_s / (end_s - start_s), 1) if is_timeable and end_s > start_s else 1.0
        return Stretch(queue, start_s, end_s, counts, load=load, hides_gaps=not is_timeable)

    def _note_lag(self, event: Finished, queue: Queue, bag: Counts) -> None:
        """A launch that seems to have waited for longer than its own queue explains, while another queue was in use."""
        if len(self._queues) < 2 or event.ticket:
            return
        next_s = max(event.queued_s, queue.end_s)
        waited_s = event.start_s - next_s
        is_beside = any(other.end_s > next_s - UNWATCHED_S for other in self._queues.values() if other is not queue)
        if (is_beside or waited_s > LATENCY_S) and waited_s > LEAST_LAG_S + SLOWED_BY_COMPANY * _work_s(bag):
            self._lag_s = min(max(self._lag_s, LAG_MARGIN * waited_s), LONGEST_LAG_S)
            self._entangled_until_s = event.end_s + max(ENTANGLED_LAGS * self._lag_s, ENTANGLED_S)

    def _enter_later(self, stretch: Stretch) -> None:
        heapq.heappush(self._waiting, (stretch.start_s, next(self._order), stretch))

    def abandon(self, now_s: float, process: int, number: int | None = None) -> None:
        """The running launch of one queue, or of all of a process's, will not be heard of again."""
        for key in [key for key in self._queues if key[0] == process and number in (None, key[1])]:
            queue = self._queues.pop(key)
            if queue.running and queue.is_swept:
                queue.running.end_s = max(now_s, queue.running.start_s)

    def spans(self, now_s: float, flush: bool = False) -> list[Span]:
        """Those that are complete by now. With ``flush``, no news is waited for."""
        horizon_s = self._horizon_s(now_s)
        self._sweep(max(horizon_s, self.busy_until_s) if flush else horizon_s)
        span = self._span
        is_over = flush or (not self._lag_s and any(stretch.last.is_long for stretch in self.running))
        if span and not self._under_way and (is_over or horizon_s - span.end_s > SPAN_GAP_S):
            self._close()
        elif span and self._under_way:
            self._close_unfinished(span, horizon_s)
        closed, self._closed = self._closed, []
        return closed

    def _horizon_s(self, now_s: float) -> float:
        """The time up to which all stretches are known."""
        if now_s > self._entangled_until_s:
            self._lag_s = 0.0
        horizon_s, heard_s = math.inf, now_s - LATENCY_S - self._lag_s
        for key, queue in list(self._queues.items()):
            running = queue.running
            if running and not queue.is_swept and now_s - running.start_s > LONE_SPAN_S + self._lag_s:
                self._enter_later(running)
                queue.is_swept = True
            if running:
                known_s = heard_s if queue.is_swept else max(queue.end_s, running.start_s - UNWATCHED_S - self._lag_s)
            elif now_s - queue.end_s > QUIET_S + self._lag_s:
                del self._queues[key]
                continue
            else:
                known_s = queue.end_s if queue.has_more else max(queue.end_s, heard_s)
            horizon_s = min(horizon_s, known_s)
        return horizon_s if self._queues else max(heard_s, self.busy_until_s)

    def _sweep(self, horizon_s: float) -> None:
        waiting, under_way = self._waiting, self._under_way
        while waiting or under_way:
            start_s = waiting[0][0] if waiting else math.inf
            ending = min(under_way, key=lambda stretch: stretch.end_s) if under_way else None
            if min(start_s, ending.end_s if ending else math.inf) > horizon_s:
                return
            if ending and ending.end_s <= start_s:
                self._share_until(ending.end_s)
                under_way.remove(ending)
                self._ended(ending)
            else:
                self._share_until(start_s)
                self._entered(heapq.heappop(waiting)[2])

    def _is_long(self, stretch: Stretch) -> bool:
        is_one_launch = len(stretch.counts) == 1 and not self._lag_s
        return math.isinf(stretch.end_s) or (is_one_launch and bool(stretch.last.is_long))

    def _share_until(self, until_s: float) -> None:
        passed_s = until_s - self._swept_s
        if passed_s <= 0:
            return
        self._swept_s = until_s
        if self._span and self._under_way:
            load = sum(stretch.load for stretch in self._under_way)
            self._span.busy_s += passed_s * min(load, 1)
            self._span.end_s = until_s
            if load > 1:
                for stretch in self._under_way:
                    stretch.given_s += passed_s * stretch.load * (1 - 1 / load)

    def _entered(self, stretch: Stretch) -> None:
        span = self._span
        if span and not self._under_way and (stretch.start_s - span.end_s > SPAN_GAP_S or self._is_long(stretch)):
            self._close()
        self._span = self._span or Span(self._swept_s, self._swept_s)
        if (late_s := self._swept_s - stretch.start_s) > SEAM_S:  # what it overlapped has been booked without it
            stretch.given_s += min(late_s, stretch.end_s - stretch.start_s) * stretch.load / 2
        self._under_way.append(stretch)

    def _ended(self, stretch: Stretch) -> None:
        span = self._span = self._span or Span(self._swept_s, self._swept_s)
        is_alone = stretch.own_share >= ALONE and not self._lag_s
        if watched := stretch.watched:
            watched.had_company = not is_alone
            if not self._lag_s:
                (watched.alone if is_alone else watched.overlapped).add(stretch.watched_s)
        stretch.share_out()
        shares, mix, mixed_s = stretch.shares, span.seconds, stretch.mixed_s
        for launch, _, seconds in shares:
            mix[launch] = mix.get(launch, 0) + (seconds - mixed_s if seconds > mixed_s else 1e-9)
        if is_alone and stretch.load == 1 and len(shares) > 1 and not (stretch.hides_gaps and stretch.last.is_exact):
            for launch, number, seconds in shares:
                launch.in_runs.add(seconds, number)
        elif self._lag_s and stretch.is_run:
            for launch, number, seconds in shares:
                launch.overlapped.add(seconds / max(stretch.own_share, 0.01), number)
        span.stretches.append(stretch)
        crossing_s = max((span.end_s - other.start_s for other in self._under_way), default=0)
        if span.end_s - span.start_s >= max(SPAN_S, 2 * crossing_s, ENTANGLED_SPAN_LAGS * self._lag_s):
            self._close()

    def _close_unfinished(self, span: Span, horizon_s: float) -> None:
        is_lone = len(self._under_way) == 1 and not span.stretches
        if horizon_s - span.start_s < (LONE_SPAN_S if is_lone else LONGEST_SPAN_S):
            return
        self._share_until(horizon_s)
        for stretch in self._under_way:
            seconds = (span.end_s - stretch.start_s) * stretch.load - stretch.given_s - stretch.mixed_s
            span.seconds[stretch.last] = span.seconds.get(stretch.last, 0) + max(seconds, 1e-9)
            stretch.mixed_s += seconds
        span.stretches = []  # without the unfinished launch, they would misjudge the clocks
        self._close()

    def _close(self) -> None:
        span, self._span = self._span, Span(self._swept_s, self._swept_s) if self._under_way else None
        if span and span.seconds:
            main = max(span.seconds, key=span.seconds.__getitem__)
            is_long = main.is_long or (main.is_long is None and span.busy_s >= LONG_S)
            if is_long and not self._lag_s and span.seconds[main] >= ALONE * sum(span.seconds.values()):
                span.lone = main
                span.stretches = [stretch for stretch in span.stretches if stretch.last is main]
            self._closed.append(span)


def _work_s(counts: Counts) -> float:
    return sum([number * launch.recent_s for launch, number in counts])


def _is_known(counts: Counts) -> bool:
    overlooked = sum(number for launch, number in counts if launch.is_overlooked)
    return overlooked <= OVERLOOKED * sum(number for _, number in counts)


def _is_timeable(counts: Counts, work_s: float) -> bool:
    if work_s < TIMEABLE_S * sum([number for _, number in counts]):  # which spares the busiest programs the rest
        return False
    return work_s >= sum(number * launch.timeable_from_s for launch, number in counts) and _is_known(counts)
