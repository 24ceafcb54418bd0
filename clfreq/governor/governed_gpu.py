"""One GPU of the job: who uses it under which settings, and its device loop, wired to the readings and the keeper."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from clfreq.core.clocks import Clocks
from clfreq.core.settings import Settings
from clfreq.governor.control import Options
from clfreq.governor.control.budget import limit_of
from clfreq.governor.control.decision import NO_LEASE, Wish
from clfreq.governor.control.lookahead import Lookahead
from clfreq.governor.device_loop import SAMPLED_POWER_S, UNGOVERNED, DeviceLoop, Setup
from clfreq.governor.energy import Count
from clfreq.governor.keeper_line import KeeperLine
from clfreq.governor.lease import State
from clfreq.governor.machine import Machine
from clfreq.governor.measure import events
from clfreq.governor.measure.clock_space import STOCK
from clfreq.governor.measure.ledger import PAUSE_S
from clfreq.governor.measure.savings import assumed_w
from clfreq.governor.measure.workload import Workload
from clfreq.governor.profiles import Guarded
from clfreq.governor.recorder import Recorder
from clfreq.governor.trace import Tracer
from clfreq.gpu import Gpu, GpuError, Utilisation
from clfreq.gpu.readback import Readback
from clfreq.keeper.client import Grant, unrestored
from clfreq.keeper.stock_memory import StockMemory

RESTING_ABOVE = 0.7  # of the top clock; an idle GPU that shows more has not lowered its clock
NEAR_LISTED = 0.1  # CLFREQ_CLOCKS may be this far from a listed clock
BUSY_WITHIN_S = 0.01  # of a launch, the GPU's clocks are those under load
RESTORE_AGAIN_S = 1.0  # after one that failed
FASTEST_FIRST = ("fastest", "balanced", "ed2p", "edp", "greenest")


@dataclass(frozen=True)
class Context:
    """What a GPU needs of its job."""

    machine: Machine
    lookahead: Lookahead
    tracer: Tracer
    pids: Callable[[], list[int]]
    note: Callable[[str], None]
    complain: Callable[[GovernedGpu, str], None]


@dataclass
class _User:
    """A process that has launched on the GPU."""

    settings: Settings
    ended_s: float = -math.inf  # its latest launch
    running: set[int] = field(default_factory=set)  # the queues whose launch has begun and not ended

    @property
    def busy_until_s(self) -> float:
        return math.inf if self.running else self.ended_s


class _Answer(NamedTuple):
    """The keeper's, as it gave it."""

    grant: Grant
    asked_s: float
    done_s: float

    @property
    def is_shared(self) -> bool:
        return self.grant.shared or bool(self.grant.standing_down)


def _setup(gpu: Gpu, idle_mhz: int, top_mem_mhz: int, has_counter: bool, lookahead: Lookahead) -> Setup:
    """Until a kernel shows better, stock is the highest clock that the GPU may boost to, which errs towards speed."""
    capabilities = gpu.capabilities
    table, stock, resting_mhz = capabilities.table, capabilities.table.stock, None
    if capabilities.ceiling:
        stock = table.nearest(*capabilities.ceiling)
    elif idle_mhz >= RESTING_ABOVE * table.top.core_mhz:
        if idle_mhz == capabilities.default_core_mhz:
            resting_mhz = idle_mhz
        else:
            stock = table.nearest(idle_mhz)
    stock = table.nearest(stock.core_mhz, min(stock.mem_mhz, top_mem_mhz))
    low = Clocks(0, top_mem_mhz if capabilities.memory_is_fixed else 0)
    high = Clocks(max(table.pairs).core_mhz, top_mem_mhz)
    sensors = capabilities.energy_moves_in_steps, capabilities.power_lag_s, capabilities.may_sleep
    return Setup(table, stock, low, high, has_counter, Options(lookahead, resting_mhz), *sensors)


def _caution(settings: Settings) -> tuple[object, ...]:
    """The least is that of the settings which allow the least slowdown."""
    limit = None if settings.clocks else limit_of(settings.policy)
    fixed_mhz = settings.clocks[0] if settings.clocks else math.inf
    speed = math.inf if limit is None else limit, -fixed_mhz
    return settings.mode == "control", *speed, FASTEST_FIRST.index(settings.policy.name), -settings.host_w


class GovernedGpu:
    """Raises ControlError for a GPU that cannot be read. Later failures go to ``complain`` and end the control."""

    def __init__(self, gpu: Gpu, matched_by: str, context: Context) -> None:
        machine = context.machine
        self.gpu, self.matched_by = gpu, matched_by
        self.recorder = Recorder(gpu, machine.now_s, context.note)
        self.profiles = Guarded(machine.profiles(gpu), lambda: self.is_trusted)
        self.settings = Settings()  # the latest that held
        self.failure: str | None = None
        self.standing_down: str | None = None
        self.refusal: str | None = None  # of some process's settings
        self.is_lost = False  # it can no longer be read
        self.is_restored = True  # False while a lease has ended and the clocks have not come back
        self._context = context
        self._users: dict[int, _User] = {}  # by process
        self._configured = UNGOVERNED
        self._is_coupled = machine.is_one_of_several_ranks
        self._is_opened = self._is_proven = False
        self._openings = 0  # that the keeper has yet to answer
        self._is_ending = False  # whether the keeper has yet to end the lease after a failure
        self._restore_at_s = math.inf
        self._keeper = KeeperLine(gpu, machine.keeper)
        self._answer: _Answer | None = None  # the latest
        self._readback = Readback(gpu.name)
        self._has_strayed = False  # whether the clocks have ever been other than the meter was told
        self._keeper_errands, self._counter_errands = machine.errands(), machine.errands()
        self._has_readings = self.recorder.energy.has_readings
        self._memory, idle = StockMemory(gpu.table), gpu.capabilities.comparable(gpu.sample())
        self._memory.learns_from(self._now_s(), idle.mem_mhz)  # a context is load enough for some GPUs
        setup = _setup(
            gpu, idle.core_mhz or 0, self._memory.mhz, not self.recorder.energy.wants_samples, context.lookahead
        )
        model, model_file = machine.model(gpu, context.note)
        self._trace = context.tracer.follow(gpu.name, setup, model_file)
        self.loop = DeviceLoop(setup, model, self, self._after_turn)

    @property
    def is_controlled(self) -> bool:
        return self.loop.lease.state is not State.CLOSED and not self.failure and not self.standing_down

    @property
    def is_trusted(self) -> bool:
        """Whether its measurements are of the clocks that were set, by sensors that agree."""
        return not self._has_strayed and not self.recorder.energy.is_disputed

    @property
    def is_opening(self) -> bool:
        """Also while a failure is yet to be told."""
        return self._openings > 0 or self._is_ending

    @property
    def is_at_rest(self) -> bool:
        """Whether the keeper has done all that it has been, or is about to be, asked to."""
        return not self.is_opening and self.loop.is_in_line

    # Who uses it.

    def use(self, process: int, settings: Settings, queue: int, ended_s: float | None) -> None:
        """A launch has begun or ended.

        A GPU has one clock, so of the processes that are busy on it, the most cautious one's settings hold.
        """
        is_news = process not in self._users or self._users[process].settings != settings
        user = self._users.setdefault(process, _User(settings))
        user.settings = settings
        if ended_s is None:
            user.running.add(queue)
        else:
            user.running.discard(queue)
            user.ended_s = max(user.ended_s, ended_s)
        if is_news or len(self._users) > 1:
            self._configure()

    def stop(self, process: int) -> None:
        self._users.pop(process, None)
        self.loop.post(events.Stopped(process))
        self._configure()

    def couple(self) -> None:
        """The job has another GPU, here or on another node."""
        self._is_coupled = True
        self._configure()

    def _configure(self) -> None:
        configured = UNGOVERNED
        if users := self._users.values():
            latest_s = min(max(user.busy_until_s for user in users), self._now_s())
            busy = {user.settings: None for user in users if user.busy_until_s >= latest_s - PAUSE_S}
            self.settings = min(busy, key=_caution)._replace(strict=False)
            if any(one.limit_on == "gpu" and one.policy.cap is not None for one in busy):  # the stricter of the two
                self.settings = self.settings._replace(limit_on="gpu")
            if not self._has_readings:  # nothing would show that a slowdown does not pay, so time is charged for
                self.settings = self.settings._replace(host_w=self.settings.host_w + assumed_w(self.gpu.table))
            configured = events.Configured(self.settings)
            if self._is_coupled:
                configured = events.Configured(self.settings, True, self._context.machine.to_wall_s)
        if configured != self._configured:
            self._configured = configured
            self.loop.post(configured)

    # The keeper.

    def open(self, settings: Settings) -> None:
        """Finds out, without setting anything, whether clocks can be controlled. Only a strict process tries them."""
        must_prove = settings.strict and not self._is_proven and self.loop.lease.asked is NO_LEASE
        if self.failure or settings.mode != "control" or (self._is_opened and not must_prove):
            return
        self._is_opened = True
        self._openings += 1
        self._is_proven |= must_prove
        proof = Clocks(self.loop.meter.space.stock.core_mhz, self.gpu.table.top.mem_mhz) if must_prove else None
        self._request(partial(self._keeper.open, proof), is_opening=True)

    def fault_in(self, settings: Settings) -> str | None:
        """Why these settings cannot hold here."""
        if not settings.clocks or settings.mode != "control":
            return None
        (core_mhz, mem_mhz), table = settings.clocks, self.gpu.table
        near = table.nearest(core_mhz, mem_mhz)
        if max(abs(near.core_mhz / core_mhz - 1), abs(near.mem_mhz / (mem_mhz or near.mem_mhz) - 1)) < NEAR_LISTED:
            return None
        return f"CLFREQ_CLOCKS is not near any clocks of {self.gpu.name}, which has {table.pairs[0]} to {table.top} MHz"

    def ask(self, wish: Wish) -> None:
        if self.failure:  # the loop has yet to hear of it, and would never end a lease that was taken now
            return
        if wish is NO_LEASE:
            self._request(self._keeper.release)
        else:
            self._request(partial(self._keeper.lease, None if wish == STOCK else self._memory.asking(wish)))

    def _request(self, request: Callable[[], Grant], is_opening: bool = False) -> None:
        # Not the time at which the turn began: what the controller has taken since is no part of a switch.
        asked_s, pids = self._now_s(), self._context.pids()

        def work() -> Grant:
            self._keeper.pids = pids
            return request()

        def then(answer: Grant | Exception) -> None:
            self._openings -= is_opening
            self.fail(str(answer)) if isinstance(answer, Exception) else self._granted(answer, asked_s)

        self._keeper_errands.run(work, then)

    def _granted(self, grant: Grant, asked_s: float) -> None:
        if self.failure:
            return
        self._answer = answer = _Answer(grant, asked_s, self._now_s())
        self._memory.granted(answer.done_s, grant)
        self._post(answer)
        if fault := self._readback.answered(asked_s, answer.done_s, grant.clocks, answer.is_shared):
            self._has_strayed = True
            self.fail(fault)
        if grant.standing_down and not self.standing_down:
            self._context.complain(self, f"standing down on {self.gpu.name}: {grant.standing_down}")
        self.standing_down = grant.standing_down or self.standing_down

    def _post(self, answer: _Answer) -> None:
        grant = self._memory.as_reached(answer.grant)
        setting = grant.clocks or STOCK
        self.loop.post(events.Granted(answer.asked_s, answer.done_s, setting, grant.low, grant.high, answer.is_shared))

    def fail(self, cause: str) -> None:
        """Ends the control for good. The loop and the user hear of it once it is known whether the clocks are back."""

        def then(why_not: str | Exception | None) -> None:
            self._is_ending = False
            self._ended(why_not)
            self.failure = unrestored(self.gpu, why_not) if why_not else cause
            self._context.complain(self, self.failure)
            self.loop.post(events.Refused(self._now_s()))

        if not self.failure:
            self.failure, self._is_ending = cause, True
            self._keeper_errands.run(self._keeper.end, then)

    def _ended(self, why_not: str | Exception | None) -> None:
        self.is_restored = not why_not
        self._has_strayed |= not self.is_restored
        self._restore_at_s = self._now_s() + RESTORE_AGAIN_S if why_not else math.inf

    def close(self) -> None:
        """Returns once the lease has ended."""
        self._keeper_errands.run(self._keeper.hang_up, lambda _: None)
        self._keeper_errands.finish()

    def _after_turn(self, loop: DeviceLoop, now_s: float, news: Sequence[events.Event]) -> None:
        if now_s >= self._restore_at_s:
            self._restore_at_s = math.inf
            self._keeper_errands.run(self._keeper.end, self._ended)
        if self.recorder.energy.wants_samples and not self.is_lost and not loop.is_dozing:
            loop.due_s = min(loop.due_s, now_s + SAMPLED_POWER_S)
        if self._trace:
            self._trace(loop, now_s, news)

    # Readings.

    def _now_s(self) -> float:
        return self._context.machine.now_s()

    def _lose(self, error: Exception) -> None:
        self.is_lost = True
        self.fail(str(error))

    def sample(self, now_s: float, workload: Workload | None) -> Clocks | None:
        if self.is_lost:
            return None
        try:
            sample = self.gpu.capabilities.comparable(self.recorder.sample(now_s, workload))
        except GpuError as error:
            self._lose(error)
            return None
        meter = self.loop.meter
        self._readback.sampled(now_s, sample, meter.space.stock)
        is_news = meter.idle_s < BUSY_WITHIN_S and self._memory.learns_from(now_s, sample.mem_mhz)
        if is_news and self._answer and not self.failure:
            self._post(self._answer)  # whose bounds now mean something else
        return Clocks(sample.core_mhz, sample.mem_mhz or meter.space.stock.mem_mhz) if sample.core_mhz else None

    def count(self) -> None:
        wants_memory, wants_utilisation = self.loop.meter.running is not None, self.loop.meter.wants_utilisation

        def work() -> tuple[Count, float | None, Utilisation | None]:
            count, memory = self.recorder.read_counter(), self.gpu.memory_utilisation() if wants_memory else None
            return count, memory, self.gpu.utilisation() if wants_utilisation else None

        def then(read: tuple[Count, float | None, Utilisation | None] | Exception) -> None:
            if isinstance(read, Exception):
                return self._lose(read)
            count, memory, utilisation = read
            at_s = (count.began_s + count.ended_s) / 2
            return self.loop.post(events.Counted(at_s, self.recorder.energy.counted(count), memory, utilisation))

        if not self.is_lost:
            self._counter_errands.run(work, then)
