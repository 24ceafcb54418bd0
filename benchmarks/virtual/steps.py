"""Cuts a program at the launches that the shim watches, so that those between them can be run in bulk.

Which launches are watched is settled once, by the program's timing at stock, and then holds at any clocks.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from random import Random
from typing import NamedTuple

from virtual.gpu import Work
from virtual.program import PAUSE_S, QUEUE_DEPTH, Burst, Call, Gap, Loop, Program, Transfer
from virtual.shim import EVENTS_S, ShimRules
from virtual.world import App

HOST_JITTER = 0.2  # of a host time, at a load of 1


class Step(NamedTuple):
    """Unwatched launches with the transfers and gaps among them, and then a watched launch unless the burst is over."""

    unwatched: Work | None
    transfer_s: float
    gap_s: float
    enqueue_s: float  # the host's time for enqueueing all of it
    lead_s: float  # after a gap, how long the watched launch lies in the queue
    held_by: int  # the step of this burst that must end before the queue has room for it, or -1
    watched: Work | None
    slot: int
    bag: tuple[tuple[int, int], ...]  # as the shim reports it: with what the last burst left over


class CutBurst(NamedTuple):
    host_s: float
    arrives_s: float
    side_by_side: bool
    queues: list[list[Step]]


class _Slots:
    """What the queues of a process share."""

    def __init__(self, program: Program, rank: int) -> None:
        ids = {key: slot for slot, key in enumerate(program.slots(rank))}
        self.of_call = {call: ids[call.kernel, call.items] for call in program.calls(rank)}
        self.timed_s: dict[int, float] = {}  # when the first launch of each ends


class _Queue:
    """Follows one queue at stock: ``host_s`` is when the host enqueues, and ``done_s`` when the GPU has caught up."""

    def __init__(self, program: Program, rules: ShimRules, slots: _Slots, random: Random) -> None:
        self._conditions, self._rules, self._slots, self._random = program.conditions, rules, slots, random
        self._always_s = rules.always_watched_ns / 1e9
        self._least_s = EVENTS_S if program.api == "cuda" else rules.least_cost_ns / 1e9
        self.host_s = self.done_s = self._pace_s = 0.0
        self._launches = 0
        self._first_launch: dict[int, int] = {}  # of each slot
        self._steps: list[Step] = []
        self._launches_by_step: list[int] = []
        self._begin_bag()
        self._begin_step()

    def _begin_bag(self) -> None:
        factor = 1 + self._rules.watch_spread * (2 * self._random.random() - 1)
        self._bag: dict[int, int] = {}
        self._work_left_s = factor * self._rules.watch_every_ns / 1e9
        self._watch_at_s = self.host_s + factor * self._rules.watch_after_ns / 1e9

    def _begin_step(self) -> None:
        self._unwatched: dict[App, float] = {}
        self._transfer_s = self._gap_s = 0.0
        self._began_at = self._launches

    def host_factor(self, at_s: float) -> float:
        load = self._conditions.load(at_s)
        return (1 + load) * self._random.lognormvariate(0, HOST_JITTER * load) if load else 1.0

    def cut(self, loops: Sequence[Loop], burst: Burst, start_s: float) -> list[Step]:
        self.host_s = self.done_s = start_s
        self._pace_s, self._steps, self._launches_by_step = burst.enqueue_s, [], []
        for loop in loops:
            self._loop(loop)
        if self._unwatched or self._transfer_s or self._gap_s:
            self._end_step(None, -1)
        return self._steps

    def _loop(self, loop: Loop) -> None:
        calls = [one for one in loop.body if isinstance(one, Call)]
        cost_s = sum(max(call.stock_s, self._least_s) for call in calls)
        may_skip = all(call.stock_s < self._always_s for call in calls)
        gaps = [one.seconds for one in loop.body if isinstance(one, Gap)]
        if max(gaps, default=0) > PAUSE_S:
            raise ValueError("a gap of over a second is a pause: begin a new burst")
        transfer_s = sum(one.seconds for one in loop.body if isinstance(one, Transfer))
        host_s = loop.body_s + len(gaps) * self._pace_s if gaps else len(calls) * self._pace_s
        left = loop.times
        while left:
            steps_before = len(self._steps)
            self._body(loop)
            left -= 1
            if not calls or not may_skip or len(self._steps) > steps_before:
                continue
            # That pass went into the bag whole. So do further ones, until a launch is due to be watched.
            times = min(left, int(self._work_left_s / cost_s), int((self._watch_at_s - self.host_s) / host_s))
            if times > 0:
                left -= times
                for call in calls:
                    self._put_in_bag(call, self._slots.of_call[call], times)
                self._launches += times * len(calls)
                self._work_left_s -= times * cost_s
                self._transfer_s += times * transfer_s
                self._gap_s += times * (sum(gaps) + len(gaps) * self._pace_s)
                self.host_s += times * host_s
                self.done_s = max(self.done_s + times * (host_s if gaps else loop.body_s), self.host_s)

    def _body(self, loop: Loop) -> None:
        for command in loop.body:
            if isinstance(command, Call):
                self._launch(command)
            elif isinstance(command, Transfer):
                self._transfer_s += command.seconds
                self.done_s = max(self.done_s, self.host_s) + command.seconds
            else:
                self._gap_s += command.seconds + self._pace_s
                self.host_s = self.done_s = self.done_s + command.seconds

    def _launch(self, call: Call) -> None:
        self.host_s += self._pace_s
        self.done_s = max(self.done_s, self.host_s) + call.stock_s
        self._launches += 1
        self._work_left_s -= max(call.stock_s, self._least_s)
        slot = self._slots.of_call[call]
        is_untimed = (
            self.host_s < self._slots.timed_s.setdefault(slot, self.done_s)
            and self._launches - self._first_launch.setdefault(slot, self._launches) < QUEUE_DEPTH
        )
        is_due = self._work_left_s <= 0 or self.host_s >= self._watch_at_s
        is_full = len(self._bag) == self._rules.max_bag and slot not in self._bag
        if is_untimed or is_due or is_full or call.stock_s >= self._always_s:
            self._end_step(call, slot)
            self._begin_bag()
        else:
            self._put_in_bag(call, slot, 1)

    def _put_in_bag(self, call: Call, slot: int, times: int) -> None:
        self._bag[slot] = self._bag.get(slot, 0) + times
        self._unwatched[call.app] = self._unwatched.get(call.app, 0.0) + times * call.stock_s

    def _end_step(self, call: Call | None, slot: int) -> None:
        drift, host_factor = self._conditions.drift(self.done_s), self.host_factor(self.done_s)
        step = Step(
            unwatched=Work.of(self._unwatched, *drift) if self._unwatched else None,
            transfer_s=self._transfer_s,
            gap_s=self._gap_s * host_factor,
            enqueue_s=(self._launches - self._began_at) * self._pace_s * host_factor,
            lead_s=self.done_s - call.stock_s - self.host_s if call else 0.0,
            held_by=bisect_right(self._launches_by_step, self._launches - QUEUE_DEPTH) - 1,
            watched=Work.of({call.app: call.stock_s}, *drift) if call else None,
            slot=slot,
            bag=tuple(self._bag.items()),
        )
        self._steps.append(step)
        self._launches_by_step.append(self._launches)
        self._begin_step()


def _cut_rank(program: Program, rank: int, rules: ShimRules) -> list[CutBurst]:
    bursts, slots, random = program.ranks[rank], _Slots(program, rank), Random(rank)
    queues = [_Queue(program, rules, slots, random) for _ in range(max(len(burst.queues) for burst in bursts))]
    found, now_s = [], 0.0
    for burst in bursts:
        host_s = burst.host_s * queues[0].host_factor(now_s)
        now_s = max(now_s, burst.arrives_s) + host_s
        steps = [queue.cut(loops, burst, now_s) for queue, loops in zip(queues, burst.queues, strict=False)]
        found.append(CutBurst(host_s, burst.arrives_s, burst.side_by_side, steps))
        now_s = max(queue.done_s for queue in queues)
    return found


@lru_cache(maxsize=2)
def cut(program: Program, rules: ShimRules) -> list[list[CutBurst]]:
    """For each rank."""
    return [_cut_rank(program, rank, rules) for rank in range(len(program.ranks))]
