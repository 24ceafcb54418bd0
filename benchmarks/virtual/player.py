"""Runs a program's steps on virtual GPUs, and calls their governors at the right moments."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from random import Random
from typing import Protocol

import numpy as np

from virtual.gpu import NOTHING, TRANSFER, VirtualGpu, Work
from virtual.outcome import Account, Outcome
from virtual.program import Program
from virtual.shim import DEFAULT_SETTINGS, Delivery, Shim, ShimRules, lateness_s
from virtual.steps import CutBurst, Step, cut

TIME_NOISE = 0.01  # of each watched launch, and of each run of unwatched ones
LEAST_SLEEP_S = 1e-4  # between two wake-ups of a governor
LINGER_S = 0.05  # after the program's end, for its last messages

Tasks = Iterator[tuple[Work, float]]  # what a queue does, each with how many times over


class Governor(Protocol):
    """Both methods are called with the GPU's ``now_s`` current. ``wake_s`` is read again after each call."""

    @property
    def wake_s(self) -> float: ...

    def hear(self, messages: Delivery) -> None: ...

    def wake(self) -> None: ...


def _noise(seed: int, queue: int) -> Iterator[float]:
    generator = np.random.default_rng([abs(seed), queue])
    while True:
        yield from generator.normal(1, TIME_NOISE, 1024).tolist()


@dataclass(slots=True)
class _Lane:
    """A queue among others, and what is left of its present task."""

    tasks: Tasks
    work: Work = NOTHING
    left: float = 0.0
    time_s: float = 0.0  # that its work takes at the present rate


class _Rank:
    def __init__(self, program: Program, gpu: VirtualGpu, governor: Governor | None, shim: Shim | None, seed: int):
        self.gpu, self._governor, self._shim = gpu, governor, shim
        self._conditions, self._seed, self._random = program.conditions, seed, Random(f"wake-ups {seed}")
        self._noises: dict[int, Iterator[float]] = {}
        self._moments = [0.0, 0.0, 0.0]  # wall time, busy time and progress, over and over
        self._due_s = 0.0
        self._wished_s, self._wake_s = math.nan, math.inf  # when the governor asked to be woken, and when it will be

    def _note_moment(self) -> None:
        gpu = self.gpu
        self._moments += gpu.now_s, gpu.busy_s, gpu.progress_s

    def _attend(self) -> None:
        """Do all that is due now, and find out when more will be."""
        gpu, governor, shim = self.gpu, self._governor, self._shim
        switches = len(gpu.history)
        gpu.attend()
        if len(gpu.history) > switches:
            self._note_moment()
        if governor:
            if shim and gpu.now_s >= shim.due_s and (messages := shim.take(gpu.now_s)):
                governor.hear(messages)
            self._plan_wake(governor, gpu.now_s)
            if gpu.now_s >= self._wake_s:
                governor.wake()
                self._wished_s = math.nan
                self._plan_wake(governor, gpu.now_s + LEAST_SLEEP_S)
        self._due_s = min(gpu.due_s, self._wake_s, shim.due_s if shim else math.inf)

    def _plan_wake(self, governor: Governor, earliest_s: float) -> None:
        if (wished_s := governor.wake_s) != self._wished_s:
            late_s = lateness_s(self._conditions.load(self.gpu.now_s), self._random)
            self._wished_s, self._wake_s = wished_s, max(wished_s, earliest_s) + late_s

    def _tasks(self, queue: int, steps: list[Step]) -> Tasks:
        """Each is over when the next is asked for."""
        gpu, shim = self.gpu, self._shim
        ends_s: list[float] = []
        noise = self._noises.setdefault(queue, _noise(self._seed, queue))
        queued_s = gpu.now_s
        for place, step in enumerate(steps, 1):
            if step.unwatched:
                yield step.unwatched, next(noise)
            if step.transfer_s:
                yield TRANSFER, step.transfer_s
            if step.gap_s:
                yield NOTHING, step.gap_s
                queued_s = gpu.now_s - step.lead_s
            else:
                queued_s += step.enqueue_s
                if step.held_by >= 0 and queued_s < ends_s[step.held_by]:
                    queued_s = ends_s[step.held_by]
                if queued_s > gpu.now_s:
                    yield NOTHING, queued_s - gpu.now_s
            if step.watched:
                if shim:
                    shim.started(gpu.now_s, queue, step.slot, queued_s)
                    self._due_s = min(self._due_s, shim.due_s)
                yield step.watched, next(noise)
                if shim:
                    more = place < len(steps) and _is_enqueued(steps[place], gpu.now_s - queued_s)
                    shim.ended(gpu.now_s, queue, step.slot, step.bag, more)
                    self._due_s = min(self._due_s, shim.due_s)
            ends_s.append(gpu.now_s)

    def _run_alone(self, work: Work, left: float) -> None:
        gpu = self.gpu
        gpu.running = work
        while True:
            time_s, energy_j = gpu.cost(work)
            ends_s = gpu.now_s + left * time_s
            if ends_s <= self._due_s:
                gpu.pass_time(ends_s, energy_j / time_s, left * work.stock_s, left * work.traffic_s)
                self._note_moment()
                return
            until_s = max(self._due_s, gpu.now_s)
            done = (until_s - gpu.now_s) / time_s
            gpu.pass_time(until_s, energy_j / time_s, done * work.stock_s, done * work.traffic_s)
            left -= done
            self._attend()

    def _run_together(self, lanes: list[_Lane], side_by_side: bool) -> None:
        gpu, queues = self.gpu, len(lanes)
        while lanes := [lane for lane in lanes if lane.left > 0 or _take_next(lane)]:
            gpu.running, kernels = _in_front(lanes)
            share = 1 / (queues if side_by_side else kernels or 1)  # of the GPU, for each kernel
            power_w = idle_w = gpu.idle_w
            first_s = math.inf
            for lane in lanes:
                time_s, energy_j = gpu.cost(lane.work)
                power_w += share * (energy_j / time_s - idle_w)
                lane.time_s = time_s / share if lane.work.parts and not side_by_side else time_s
                if lane.left * lane.time_s < first_s:
                    first_s = lane.left * lane.time_s
            seconds = min(first_s, max(self._due_s - gpu.now_s, 0))
            progress_s = traffic_s = 0.0
            for lane in lanes:
                done = lane.left if lane.left * lane.time_s <= seconds else seconds / lane.time_s
                lane.left -= done
                progress_s += done * lane.work.stock_s
                traffic_s += done * lane.work.traffic_s * (share if side_by_side else 1)
            until_s = gpu.now_s + seconds if seconds == first_s else max(self._due_s, gpu.now_s)
            gpu.pass_time(until_s, power_w, progress_s, traffic_s)
            self._note_moment()
            if seconds < first_s:
                self._attend()

    def idle_until(self, until_s: float) -> None:
        if until_s > self.gpu.now_s:
            self._run_alone(NOTHING, until_s - self.gpu.now_s)

    def run(self, burst: CutBurst) -> None:
        queues = [self._tasks(queue, steps) for queue, steps in enumerate(burst.queues)]
        if len(queues) > 1:
            self._run_together([_Lane(tasks) for tasks in queues], burst.side_by_side)
        else:
            for work, amount in queues[0]:
                self._run_alone(work, amount)

    def finish(self) -> Account:
        account = Account(self.gpu.energy_j, list(self.gpu.history), *np.array(self._moments).reshape(-1, 3).T)
        if self._shim:
            self._shim.leave(self.gpu.now_s)
            self._due_s = min(self._due_s, self._shim.due_s)
            self.idle_until(self.gpu.now_s + LINGER_S)
        return account


def _in_front(lanes: list[_Lane]) -> tuple[Work, int]:
    """The first lane's kernels, or else a transfer, or else nothing; and how many lanes run kernels."""
    front, kernels = NOTHING, 0
    for lane in reversed(lanes):
        if lane.work.parts:
            front, kernels = lane.work, kernels + 1
        elif lane.work is TRANSFER and not kernels:
            front = TRANSFER
    return front, kernels


def _take_next(lane: _Lane) -> bool:
    """False when the queue has run dry."""
    if task := next(lane.tasks, None):
        lane.work, lane.left = task
    return task is not None


def _is_enqueued(step: Step, since_last_s: float) -> bool:
    """Whether the host has got to this step's watched launch, so long after it enqueued the one before."""
    return step.watched is not None and not step.gap_s and step.enqueue_s <= since_last_s


def play(
    program: Program,
    switch_s: float,
    seed: int,
    governor_for: Callable[[VirtualGpu], Governor | None] | None,
    settings: tuple[str, ...] = DEFAULT_SETTINGS,
    rules: ShimRules = ShimRules(),  # noqa: B008
    has_shim: bool = True,
) -> Outcome:
    """Without a governor, this is the run at stock. Runs with the same seed and rules have the same noise."""
    ranks = []
    for rank in range(len(program.ranks)):
        own_seed = seed * len(program.ranks) + rank
        gpu = VirtualGpu(program.world, switch_s, own_seed, program.conditions.shared_s)
        governor = governor_for(gpu) if governor_for else None
        shim = Shim(program, rank, settings, rules, own_seed) if governor and has_shim else None
        ranks.append(_Rank(program, gpu, governor, shim, own_seed))
    starts_s, ends_s, met_s = [], [], 0.0
    for bursts in zip(*cut(program, rules), strict=True):
        begins_s = [max(met_s, burst.arrives_s) + burst.host_s for burst in bursts]
        for one, burst, begin_s in zip(ranks, bursts, begins_s, strict=True):
            one.idle_until(begin_s)
            one.run(burst)
        met_s = max(one.gpu.now_s for one in ranks)
        for one in ranks:
            one.idle_until(met_s)
        starts_s.append(min(begins_s))
        ends_s.append(met_s)
    return Outcome([one.finish() for one in ranks], np.array(starts_s), np.array(ends_s), program.host_w)
