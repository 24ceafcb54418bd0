"""A program: what its host enqueues, when it waits, and the conditions that it runs in."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from virtual.world import App, World

PAUSE_S = 1.0  # a longer time with nothing on the GPU is a pause, as the slowdown limit defines it
ENQUEUE_S = 3e-6  # what a launch costs a host that does nothing else
QUEUE_DEPTH = 1024  # launches; the driver holds the host back when it is this far ahead


@dataclass(frozen=True, eq=False)
class Call:
    """A launch. It follows the curves of ``app``. Calls of one kernel with as many items look alike to the shim."""

    kernel: str
    app: App
    stock_s: float
    items: int


@dataclass(frozen=True)
class Transfer:
    """A copy on the queue. Its time follows no clock, and it takes nothing from other queues."""

    seconds: float


@dataclass(frozen=True)
class Gap:
    """The host waits for the queue, and then works for this long. A pause belongs in ``Burst.host_s`` instead."""

    seconds: float


Command = Call | Transfer | Gap


@dataclass(frozen=True, eq=False)
class Loop:
    body: Sequence[Command]
    times: int = 1

    @cached_property
    def body_s(self) -> float:
        return sum(one.stock_s if isinstance(one, Call) else one.seconds for one in self.body)


@dataclass(frozen=True, eq=False)
class Burst:
    """The host works, enqueues each queue's loops, and waits for all of them.

    Kernels of different queues share the GPU's throughput equally. With ``side_by_side``, each fills only its queue's
    share of the GPU, so that it draws that share of its power and runs at full speed beside the others.
    """

    queues: Sequence[Sequence[Loop]]
    host_s: float = 0.0
    arrives_s: float = 0.0  # a request: it begins no earlier than this, counted from the program's start
    enqueue_s: float = ENQUEUE_S  # the host's time for each launch
    side_by_side: bool = False


@dataclass(frozen=True)
class Conditions:
    """What happens around a program. Load and heat follow its progress, so they are the same at any clocks."""

    host_load: float = 0.0  # at 1, the host is 2.5 times slower at first and about 1.5 times later on
    heating: float = 0.0  # at 1, power rises by about 4% and time by 1%
    phase: float = 0.0  # of their slow swings, in radians
    shared_s: tuple[float, float] = (math.inf, math.inf)  # between these times, another job takes half of the GPU

    def load(self, at_s: float) -> float:
        """The share by which the host's times are stretched."""
        if not self.host_load:
            return 0.0
        swing = 0.25 * math.sin(at_s / 2.7 + self.phase) + 0.15 * math.sin(at_s / 0.7 + 2 * self.phase)
        return self.host_load * (0.5 + swing + math.exp(-at_s / 5))

    def drift(self, at_s: float) -> tuple[float, float]:
        """The factors by which heat raises a kernel's time and its power."""
        if not self.heating:
            return 1.0, 1.0
        warmth = self.heating * (1 - math.exp(-at_s / 20) + 0.3 * math.sin(at_s / 7 + self.phase))
        return 1 + 0.01 * warmth, 1 + 0.04 * warmth


@dataclass(frozen=True, eq=False)
class Program:
    """Each rank has a GPU of its own and as many bursts as the others. They meet at a barrier after each burst."""

    world: World
    ranks: Sequence[Sequence[Burst]]
    host_w: float = 0.0  # for each rank
    conditions: Conditions = field(default_factory=Conditions)
    api: str = "opencl"  # CUDA's driver times the watched launches itself

    def calls(self, rank: int) -> Iterator[Call]:
        """Each of them once."""
        loops = dict.fromkeys(loop for burst in self.ranks[rank] for queue in burst.queues for loop in queue)
        return iter(dict.fromkeys(one for loop in loops for one in loop.body if isinstance(one, Call)))

    def slots(self, rank: int) -> list[tuple[str, int]]:
        """The kernel and the items of each of the shim's slots, by its id."""
        return list(dict.fromkeys((call.kernel, call.items) for call in self.calls(rank)))


def lasting(body: Sequence[Command], seconds: float) -> list[Loop]:
    """The body over and over, up to the launch with which it has taken this long at stock."""
    body_s = Loop(body).body_s
    times = int(seconds / body_s + 1e-9)
    left_s = seconds - times * body_s
    rest: list[Command] = []
    for command in body:
        if left_s <= 1e-9 and (not rest or isinstance(rest[-1], Call)):
            break
        rest.append(command)
        left_s -= command.stock_s if isinstance(command, Call) else command.seconds
    return [loop for loop in (Loop(body, times), Loop(rest)) if loop.body and loop.times]


def serial(world: World, loops: Sequence[Loop]) -> Program:
    """One rank that enqueues everything on one queue."""
    return Program(world, [[Burst([loops])]])
