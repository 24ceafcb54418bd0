"""The programs of the benchmark. Each is drawn from a world's applications, and lasts about a given time at stock."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from random import Random

from virtual.program import Burst, Call, Command, Conditions, Gap, Loop, Program, Transfer, lasting, serial
from virtual.world import App, World, slowed_by_core

RECORDED = Path(__file__).with_name("recorded.json")
REPEATS = 20  # at least, of each kernel
ITEMS_PER_S = 1e9
HOST_W, POWER_CAP = 100.0, 0.8

Shape = Callable[[World, Random, float], Program]


def call(app: App, stock_s: float, kernel: str = "", items: int = 0) -> Call:
    return Call(kernel or app.name, app, stock_s, items or round(ITEMS_PER_S * stock_s))


def looped(world: World, body: Sequence[Command], seconds: float) -> Program:
    return serial(world, lasting(body, seconds))


def _between(random: Random, low: float, high: float) -> float:
    return low * (high / low) ** random.random()


def _steepness(world: World, app: App) -> float:
    return slowed_by_core(world.table, app.time_s)


def _unlike(world: World, random: Random) -> list[App]:
    """One application from the half that follows the core clock less, and one from the other half."""
    apps = sorted(world.apps, key=partial(_steepness, world))
    return random.sample([random.choice(apps[: len(apps) // 2]), random.choice(apps[len(apps) // 2 :])], 2)


def _mix(world: World, random: Random, count: int, low_s: float, high_s: float) -> list[Call]:
    return [call(random.choice(world.apps), _between(random, low_s, high_s), f"k{i}") for i in range(count)]


def _length_s(loops: Sequence[Loop]) -> float:
    return sum(loop.body_s * loop.times for loop in loops)


# One queue, which is mostly busy.


def long_kernel(world: World, random: Random, seconds: float) -> Program:
    return looped(world, [call(random.choice(world.apps), _between(random, 0.1, seconds / REPEATS))], seconds)


def short_kernels(world: World, random: Random, seconds: float) -> Program:
    return looped(world, _mix(world, random, 4, 1e-4, 1.5e-3), seconds)


def alternating_short(world: World, random: Random, seconds: float) -> Program:
    return looped(world, [call(app, 0.002) for app in _unlike(world, random)], seconds)


def alternating_long(world: World, random: Random, seconds: float) -> Program:
    typical_s = _between(random, 0.03, seconds / REPEATS / 2.8)
    return looped(world, [call(app, typical_s * _between(random, 0.7, 1.4)) for app in _unlike(world, random)], seconds)


def phases(world: World, random: Random, seconds: float, jitter: float = 0.2, longest_s: float = 8.0) -> Program:
    """Two phases of two short kernels each take turns. Their lengths vary by ``jitter`` from turn to turn."""
    typical_s, bodies = _between(random, longest_s / 8, longest_s), []
    for app in _unlike(world, random):
        body = [call(app, _between(random, 5e-4, 1e-2), f"{app.name}{i}") for i in range(2)]
        bodies.append((body, typical_s * _between(random, 0.7, 1.4)))
    loops: list[Loop] = []
    turns = cycle(bodies)
    while (left_s := seconds - _length_s(loops)) > 1e-6:
        body, turn_s = next(turns)
        loops += lasting(body, min(turn_s * random.uniform(1 - jitter, 1 + jitter), left_s))
    return serial(world, loops)


def size_change(world: World, random: Random, seconds: float) -> Program:
    """A kernel grows fourfold and follows another curve, as when it leaves the cache. Then it shrinks step by step."""
    small, large = _unlike(world, random)
    stock_s = _between(random, 0.002, seconds / REPEATS / 12)
    large = replace(large, shares=small.shares)
    sizes = [call(large, 4 * stock_s * 0.96**i, small.name) for i in range(16)]
    parts = [(call(small, stock_s), 1 / 3), (sizes[0], 1 / 3), *((one, 1 / 45) for one in sizes[1:])]
    return serial(world, [loop for one, share in parts for loop in lasting([one], share * seconds)])


def idle_gaps(world: World, random: Random, seconds: float) -> Program:
    one, typical_s = call(random.choice(world.apps), _between(random, 0.001, 0.1)), _between(random, 0.1, 3)
    bursts: list[Burst] = []
    while seconds > 1e-6:
        host_s = typical_s * random.uniform(0.5, 1.5) if bursts else 0.0
        loops = lasting([one], max(min(typical_s * random.uniform(1, 3), seconds - host_s), one.stock_s))
        bursts.append(Burst([loops], host_s))
        seconds -= host_s + _length_s(loops)
    return Program(world, [bursts])


def barriers(world: World, random: Random, seconds: float) -> Program:
    """Four ranks run one kernel on parts that differ by up to 15%, and meet after every four launches."""
    app, stock_s = random.choice(world.apps), _between(random, 0.01, 0.2)
    calls = [call(app, stock_s * share) for share in (1, *(random.uniform(0.85, 1) for _ in range(3)))]
    rounds = math.ceil(seconds / 4 / stock_s)
    return Program(world, [[Burst([[Loop([one], 4)]], 0.001)] * rounds for one in calls])


def _any(world: World, random: Random, seconds: float) -> Program:
    return random.choice((long_kernel, short_kernels, alternating_long, phases))(world, random, seconds)


def power_capped(world: World, random: Random, seconds: float) -> Program:
    return _any(world.capped(POWER_CAP), random, seconds)


def no_source(world: World, random: Random, seconds: float) -> Program:
    return _any(replace(world, apps=[replace(app, shares=None) for app in world.apps]), random, seconds)


def misleading_source(world: World, random: Random, seconds: float) -> Program:
    """Each application shows the source of the one that is least like it."""
    apps = []
    for app in world.apps:
        other = max(world.apps, key=lambda other: abs(_steepness(world, other) - _steepness(world, app)))
        apps.append(replace(app, shares=other.shares))
    return _any(replace(world, apps=apps), random, seconds)


def host_power(world: World, random: Random, seconds: float) -> Program:
    return replace(_any(world, random, seconds), host_w=HOST_W)


def recorded(group: str, world: World, random: Random, seconds: float) -> Program:
    """The group's programs run one after another, each looped for an equal time.

    Order, sizes, durations and the host's gaps are as recorded. Each kernel takes the curves and the source of an
    application drawn at random.
    """
    programs, loops = json.loads(RECORDED.read_text())[group], []
    for name, program in random.sample(sorted(programs.items()), len(programs)):
        apps = {kernel: random.choice(world.apps) for kernel, _, _ in program["calls"]}
        calls = [call(apps[kernel], us / 1e6, f"{name}/{kernel}", items) for kernel, items, us in program["calls"]]
        body: list[Command] = []
        for index, times, host_us in program["order"]:
            body += [Gap(host_us / 1e6)] if host_us else []
            body += [calls[index]] * times
        loops += lasting(body, seconds / len(programs))
    return serial(world, loops)


def single_launch(world: World, random: Random, seconds: float) -> Program:
    return serial(world, [Loop([call(random.choice(world.apps), _between(random, seconds / 20, seconds / 2))])])


# Work that overlaps, waits for the host, or changes unannounced.


def two_queues(world: World, random: Random, seconds: float, side_by_side: bool, is_joined: bool) -> Program:
    """A long kernel on one queue and short ones on the other, joined after each long launch or only at the end."""
    first, second = _unlike(world, random)
    long, short = call(first, _between(random, 0.01, 0.34)), call(second, _between(random, 3e-4, 5e-3))
    ratio = random.uniform(0.6, 1.4)  # of the second queue's work to the first's
    round_s = long.stock_s * (max(1, ratio) if side_by_side else 1 + ratio)
    rounds = math.ceil(seconds / round_s)
    launches = 1 if is_joined else rounds
    queues = [[Loop([long], launches)], lasting([short], launches * long.stock_s * ratio)]
    return Program(world, [[Burst(queues, 1e-4, side_by_side=side_by_side)] * (rounds // launches)])


def transfers(world: World, random: Random, seconds: float) -> Program:
    """Upload, compute and download, all on one queue."""
    one = call(random.choice(world.apps), _between(random, 5e-4, 0.05))
    upload, download = (Transfer(one.stock_s * _between(random, 0.1, 1)) for _ in range(2))
    return looped(world, [upload, one, download], seconds)


def overlapped_transfers(world: World, random: Random, seconds: float) -> Program:
    """The next batch is uploaded while this one is computed. Either may take longer."""
    one = call(random.choice(world.apps), _between(random, 0.002, 0.02))
    upload_s = 4 * one.stock_s * random.uniform(0.6, 1.4)
    burst = Burst([[Loop([one], 4)], [Loop([Transfer(upload_s)])]], 1e-4)
    return Program(world, [[burst] * math.ceil(seconds / max(upload_s, 4 * one.stock_s))])


def _with_gaps(world: World, random: Random, seconds: float, low_s: float, high_s: float) -> Program:
    calls = _mix(world, random, 3, low_s, high_s)
    gap_s = Loop(calls).body_s * _between(random, 0.2, 1.5)
    return looped(world, [Gap(gap_s), *calls], seconds)


def fine_gaps(world: World, random: Random, seconds: float) -> Program:
    """The host waits for a result every millisecond or so, and works on it."""
    return _with_gaps(world, random, seconds, 1e-4, 1e-3)


def coarse_gaps(world: World, random: Random, seconds: float) -> Program:
    return _with_gaps(world, random, seconds, 0.01, 0.15)


def host_bound(world: World, random: Random, seconds: float) -> Program:
    """The host enqueues more slowly than the GPU works at stock, and waits only at the end of each iteration."""
    calls = _mix(world, random, 4, 2e-5, 5e-4)
    enqueue_s = Loop(calls).body_s / len(calls) * _between(random, 1.05, 2)
    times = math.ceil(_between(random, 0.05, 2) / enqueue_s / len(calls))
    burst = Burst([[Loop(calls, times)]], enqueue_s=enqueue_s)
    return Program(world, [[burst] * math.ceil(seconds / (times * len(calls) * enqueue_s))])


def after_a_pause(world: World, random: Random, seconds: float, pause_s: float) -> Program:
    """3 s of 100 ms kernels, a sleep, and 12 s more. Less work if ``seconds`` is under 15."""
    one, scale = call(random.choice(world.apps), 0.1), min(seconds / 15, 1)
    return Program(world, [[Burst([lasting([one], 3 * scale)]), Burst([lasting([one], 12 * scale)], pause_s)]])


def notebook(world: World, random: Random, seconds: float) -> Program:
    """Three cells, run in any order and for any length, with time to think between them."""
    cells = _mix(world, random, 3, 0.001, 0.1)
    bursts: list[Burst] = []
    while seconds > 0:
        loops = lasting([random.choice(cells)], _between(random, 0.2, 8))
        bursts.append(Burst([loops], _between(random, 1.5, 20) if bursts else 0.0))
        seconds -= _length_s(loops)
    return Program(world, [bursts])


def requests(world: World, random: Random, seconds: float) -> Program:
    """A server. Requests of varying length arrive at random, whether or not it has finished the last."""
    calls = _mix(world, random, 3, 5e-4, 8e-3)
    between_s = 4 * Loop(calls).body_s / random.uniform(0.3, 0.8)
    bursts, arrives_s = [], 0.0
    while arrives_s < seconds:
        bursts.append(Burst([[Loop(calls, random.randint(1, 7))]], 2e-4, arrives_s))
        arrives_s += random.expovariate(1 / between_s)
    return Program(world, [bursts])


def busy_host(world: World, random: Random, seconds: float) -> Program:
    program = _with_gaps(world, random, seconds / 1.2, 5e-4, 0.03)
    return replace(
        program, conditions=Conditions(host_load=random.uniform(0.5, 1.5), phase=random.uniform(0, math.tau))
    )


def thermal_drift(world: World, random: Random, seconds: float) -> Program:
    program = _any(world, random, seconds)
    return replace(program, conditions=Conditions(heating=random.uniform(0.7, 1.3), phase=random.uniform(0, math.tau)))


def tiny_kernels(world: World, random: Random, seconds: float) -> Program:
    return looped(world, _mix(world, random, 4, 4e-6, 6.5e-6), seconds)


def data_change(world: World, random: Random, seconds: float) -> Program:
    """Twice, a kernel becomes 10% longer or shorter through its data. Its arguments stay the same."""
    one, loops = call(random.choice(world.apps), _between(random, 5e-4, 0.2)), []
    first, second = random.uniform(0.15, 0.4), random.uniform(0.2, 0.4)
    for share in (first, second, 1 - first - second):
        loops += lasting([one], share * seconds)
        one = replace(one, stock_s=one.stock_s * random.choice((0.9, 1.1)))
    return serial(world, loops)


BASIC_SHAPES: dict[str, Shape] = {
    "one long kernel": long_kernel,
    "short kernels": short_kernels,
    "alternating, 2 ms": alternating_short,
    "alternating, long": alternating_long,
    "phases": phases,
    "size change": size_change,
    "idle gaps": idle_gaps,
    "barriers": barriers,
    "power cap": power_capped,
    "no source": no_source,
    "misleading source": misleading_source,
    "host power": host_power,
    "twelve applications": partial(recorded, "applications"),
    "pyopencl": partial(recorded, "pyopencl"),
    "silx": partial(recorded, "silx"),
}
SHAPES: dict[str, Shape] = {
    **BASIC_SHAPES,
    "two queues, sharing": partial(two_queues, side_by_side=False, is_joined=False),
    "two queues, sharing, joined": partial(two_queues, side_by_side=False, is_joined=True),
    "two queues, side by side": partial(two_queues, side_by_side=True, is_joined=False),
    "two queues, side by side, joined": partial(two_queues, side_by_side=True, is_joined=True),
    "transfers": transfers,
    "overlapped transfers": overlapped_transfers,
    "fine gaps": fine_gaps,
    "coarse gaps": coarse_gaps,
    "host-bound": host_bound,
    "25 s pause": partial(after_a_pause, pause_s=25),
    "600 s pause": partial(after_a_pause, pause_s=600),
    "notebook": notebook,
    "requests": requests,
    "busy host": busy_host,
    "thermal drift": thermal_drift,
    "5 µs kernels": tiny_kernels,
    "data change": data_change,
}
