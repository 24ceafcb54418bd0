"""A virtual program, spelt out for a live host.

Each line of a plan is a word and three numbers, of which it uses the first few:

    launch QUEUE KERNEL SIZE     wait QUEUE     work MICROSECONDS     sleep MICROSECONDS     until MICROSECONDS

``work`` takes that much processor time, so a busy host stretches it. ``until`` counts from the plan's start.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from virtual.program import ENQUEUE_S, PAUSE_S, Burst, Call, Command, Program, Transfer

KERNELS = Path(__file__).with_name("kernels.cl")
ITEMS_PER_SIZE = 1000  # keeps the argument among the integers that the shim tells apart


class Launch(NamedTuple):
    queue: int
    burst: int
    call: Call


def commands(burst: Burst, queue: int) -> list[Command]:
    return [command for loop in burst.queues[queue] for _ in range(loop.times) for command in loop.body]


def _in_host_order(burst: Burst) -> list[tuple[int, Command]]:
    """With their queues, by when they would begin, so that no queue waits while the host fills another."""
    timed = []
    for queue in range(len(burst.queues)):
        at_s = 0.0
        for command in commands(burst, queue):
            timed.append((at_s, queue, command))
            at_s += command.stock_s if isinstance(command, Call) else command.seconds
    return [(queue, command) for _, queue, command in sorted(timed, key=lambda one: one[:2])]


def _timed(word: str, seconds: float) -> str:
    return f"{word} {round(1e6 * seconds)} 0 0"


class Plan:
    """Raises ValueError for a program that cannot run live."""

    def __init__(self, program: Program) -> None:
        if len(program.ranks) > 1:
            raise ValueError("a live program has one rank")
        self.program, self.bursts = program, program.ranks[0]
        self.queue_count = max(len(burst.queues) for burst in self.bursts)
        self.kernels = list(dict.fromkeys(call.kernel for call in program.calls(0)))
        if len({burst.side_by_side for burst in self.bursts}) > 1:
            raise ValueError("a live program's queues always share the GPU, or never")

    @cached_property
    def launches(self) -> list[Launch]:
        """Queue by queue, and within each in their order."""
        found = []
        for place, burst in enumerate(self.bursts):
            found += [Launch(queue, place, one) for queue, one in _in_host_order(burst) if isinstance(one, Call)]
        return sorted(found, key=lambda launch: launch.queue)

    def source(self) -> str:
        return KERNELS.read_text() + "".join(f"KERNEL(kernel{i})\n" for i in range(len(self.kernels)))

    def lines(self) -> Iterator[str]:
        for burst in self.bursts:
            yield _timed("until", burst.arrives_s)
            yield _timed("sleep" if burst.host_s > PAUSE_S else "work", burst.host_s)
            for queue, command in _in_host_order(burst):
                if isinstance(command, Transfer):
                    raise ValueError("a live program has no transfers: PoCL's take no set time")
                if isinstance(command, Call):
                    if burst.enqueue_s > ENQUEUE_S:
                        yield _timed("work", burst.enqueue_s)
                    yield f"launch {queue} {self.kernels.index(command.kernel)} {command.items // ITEMS_PER_SIZE}"
                else:
                    yield from (f"wait {queue} 0 0", _timed("work", command.seconds))
            yield from (f"wait {queue} 0 0" for queue in range(len(burst.queues)))
