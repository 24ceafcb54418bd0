"""The launch streams of the benchmark. Each is drawn from a world's applications, and lasts a given time at stock."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, count, cycle, repeat
from pathlib import Path
from random import Random

from clfreq.model.evidence import Evidence
from replay.governed import scaled
from replay.stream import Call, Entry, Stream, lasting
from replay.world import App, World

RECORDED = Path(__file__).with_name("recorded.json")
REPEATS = 20  # at least, of each kernel
ITEMS_PER_S = 1e9
HOST_W, POWER_CAP = 100.0, 0.8

Shape = Callable[[World, Random, float], Stream]


def call(app: App, stock_s: float, kernel: str = "", items: float = 0) -> Call:
    evidence = scaled(app.evidence, stock_s / app.swept_s)
    return Call(kernel or app.name, app, stock_s, items or ITEMS_PER_S * stock_s, evidence)


def _between(random: Random, low: float, high: float) -> float:
    return low * (high / low) ** random.random()


def _steepness(world: World, app: App) -> float:
    return app.time_s[world.table.pairs.index(world.table.nearest(round(0.7 * world.table.stock.core_mhz)))]


def _unlike(world: World, random: Random) -> list[App]:
    """One application from the half that follows the core clock less, and one from the other half."""
    apps = sorted(world.apps, key=partial(_steepness, world))
    return random.sample([random.choice(apps[: len(apps) // 2]), random.choice(apps[len(apps) // 2 :])], 2)


def looped(world: World, entries: list[Entry], seconds: float) -> Stream:
    return Stream(world, [lasting(cycle(entries), seconds)])


def long_kernel(world: World, random: Random, seconds: float) -> Stream:
    return looped(world, [(call(random.choice(world.apps), _between(random, 0.1, seconds / REPEATS)), 0)], seconds)


def short_kernels(world: World, random: Random, seconds: float) -> Stream:
    calls = [call(random.choice(world.apps), _between(random, 1e-4, 1.5e-3), f"k{i}") for i in range(4)]
    return looped(world, [(one, 0) for one in calls], seconds)


def alternating_short(world: World, random: Random, seconds: float) -> Stream:
    return looped(world, [(call(app, 0.002), 0) for app in _unlike(world, random)], seconds)


def alternating_long(world: World, random: Random, seconds: float) -> Stream:
    typical_s = _between(random, 0.03, seconds / REPEATS / 2.8)
    return looped(
        world, [(call(a, typical_s * _between(random, 0.7, 1.4)), 0) for a in _unlike(world, random)], seconds
    )


def phases(world: World, random: Random, seconds: float, jitter: float = 0.2, longest_s: float = 8.0) -> Stream:
    """Two phases of two short kernels each take turns. Their lengths vary by ``jitter`` from turn to turn."""
    typical_s, bodies = _between(random, longest_s / 8, longest_s), []
    for app in _unlike(world, random):
        body = [(call(app, _between(random, 5e-4, 1e-2), f"{app.name}{i}"), 0.0) for i in range(2)]
        bodies.append((body, typical_s * _between(random, 0.7, 1.4)))
    turns = (lasting(cycle(body), s * random.uniform(1 - jitter, 1 + jitter)) for body, s in cycle(bodies))
    return Stream(world, [lasting(chain.from_iterable(turns), seconds)])


def size_change(world: World, random: Random, seconds: float) -> Stream:
    """A kernel grows fourfold and follows another curve, as when it leaves the cache. Then it shrinks step by step."""
    small, large = _unlike(world, random)
    stock_s = _between(random, 0.002, seconds / REPEATS / 12)
    sizes = [replace(call(small, 4 * stock_s * 0.96**i), app=large) for i in range(16)]
    parts = [(call(small, stock_s), 1 / 3), (sizes[0], 1 / 3), *((one, 1 / 45) for one in sizes[1:])]
    entries = chain.from_iterable(lasting(repeat((one, 0.0)), share * seconds) for one, share in parts)
    return Stream(world, [lasting(entries, seconds)])


def idle_gaps(world: World, random: Random, seconds: float) -> Stream:
    one, typical_s = call(random.choice(world.apps), _between(random, 0.001, 0.1)), _between(random, 0.1, 3)

    def bursts() -> Iterator[Entry]:
        for turn in count():
            yield one, typical_s * random.uniform(0.5, 1.5) * bool(turn)
            yield from lasting(repeat((one, 0.0)), typical_s * random.uniform(1, 3))

    return Stream(world, [lasting(bursts(), seconds)])


def barriers(world: World, random: Random, seconds: float) -> Stream:
    """Four ranks run one kernel on parts that differ by up to 15%, and meet after every four launches."""
    app, stock_s = random.choice(world.apps), _between(random, 0.01, 0.2)
    calls = [call(app, stock_s * share) for share in (1, *(random.uniform(0.85, 1) for _ in range(3)))]
    return Stream(world, [[(one, 0.001), *[(one, 0.0)] * 3] for one in calls], math.ceil(seconds / 4 / stock_s))


def _any(world: World, random: Random, seconds: float) -> Stream:
    return random.choice((long_kernel, short_kernels, alternating_long, phases))(world, random, seconds)


def power_capped(world: World, random: Random, seconds: float) -> Stream:
    return _any(world.capped(POWER_CAP), random, seconds)


def no_source(world: World, random: Random, seconds: float) -> Stream:
    return _any(replace(world, apps=[replace(app, evidence=Evidence()) for app in world.apps]), random, seconds)


def misleading_source(world: World, random: Random, seconds: float) -> Stream:
    """Each application shows the features of the one that is least like it."""
    apps = []
    for app in world.apps:
        other = max(world.apps, key=lambda other: abs(_steepness(world, other) - _steepness(world, app)))
        apps.append(replace(app, evidence=other.evidence, swept_s=other.swept_s))
    return _any(replace(world, apps=apps), random, seconds)


def host_power(world: World, random: Random, seconds: float) -> Stream:
    return replace(_any(world, random, seconds), host_w=HOST_W)


def recorded(group: str, world: World, random: Random, seconds: float) -> Stream:
    """The group's programs run one after another, each looped for an equal time.

    Order, sizes, durations and the host's pauses are as recorded. Each kernel takes the curves and the features of
    an application drawn at random.
    """
    programs, entries = json.loads(RECORDED.read_text())[group], []
    for name, program in random.sample(sorted(programs.items()), len(programs)):
        apps = {kernel: random.choice(world.apps) for kernel, _, _ in program["calls"]}
        calls = [call(apps[kernel], us / 1e6, f"{name}/{kernel}", items) for kernel, items, us in program["calls"]]
        body = [(calls[i], 0 if n else host_us / 1e6) for i, times, host_us in program["order"] for n in range(times)]
        entries += lasting(cycle(body), seconds / len(programs))
    return Stream(world, [entries])


def single_launch(world: World, random: Random, seconds: float) -> Stream:
    return Stream(world, [[(call(random.choice(world.apps), _between(random, seconds / 20, seconds / 2)), 0)]])


SHAPES: dict[str, Shape] = {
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
