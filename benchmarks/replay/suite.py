"""The runs of the benchmark, and the figures that sum them up."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from random import Random
from statistics import fmean
from typing import Any

from clfreq.core.policy import Policy
from clfreq.governor.lookahead import LOOKAHEADS
from replay import shapes
from replay.baselines import Baselines
from replay.governed import Run
from replay.stream import Outcome, Stream
from replay.world import App, World

SECONDS = 60.0
SWITCHES_S = (0.005, 0.05, 0.2)
POLICIES = (Policy("greenest"), Policy("balanced"))
RUNS = ("first run", "second run")
CONTENDERS = ("paper", "utilisation", "fixed", *RUNS, "oracle")
WASTED, OVER_CAP = 0.01, 0.01
CHANGING: dict[str, shapes.Shape] = {
    "alternating, long": shapes.alternating_long,
    "steady phases": partial(shapes.phases, jitter=0.01, longest_s=4),
    "uneven phases": partial(shapes.phases, longest_s=4),
}

Figures = dict[str, Any]


@dataclass
class Result:
    """One stream under one policy. The dictionaries are by contender, and relative to stock."""

    shape: str
    gpu: str
    has_shares: bool
    switch_s: float
    policy: Policy
    stock: Outcome
    saving: dict[str, float] = field(default_factory=dict)
    slowdown: dict[str, float] = field(default_factory=dict)
    switches: dict[str, int] = field(default_factory=dict)

    def add(self, contender: str, outcome: Outcome) -> None:
        self.saving[contender] = 1 - outcome.energy_j / self.stock.energy_j
        self.slowdown[contender] = outcome.time_s / self.stock.time_s - 1
        self.switches[contender] = outcome.switches


def _has_shares(world: World) -> bool:
    return all(app.evidence.shares for app in world.apps)


def _with_mixes(worlds: Sequence[World], random: Random) -> list[World]:
    """The DCRBM tells kernels apart by their instruction mix. An application whose sweep has none borrows one."""
    mixes = [app.evidence.shares for world in worlds for app in world.apps if app.evidence.shares] or [None]

    def lent(app: App) -> App:
        return replace(app, evidence=replace(app.evidence, shares=app.evidence.shares or random.choice(mixes)))

    return [replace(world, apps=[lent(app) for app in world.apps]) for world in worlds]


def _start(shape: str, stream: Stream, switch_s: float) -> Iterator[tuple[Result, Baselines]]:
    baselines = Baselines(stream, switch_s)
    for policy in POLICIES:
        result = Result(shape, stream.world.name, _has_shares(stream.world), switch_s, policy, baselines.stock)
        result.saving["oracle"] = 1 - baselines.oracle_j(policy) / baselines.stock.energy_j
        yield result, baselines


def compare(shape: str, stream: Stream, switch_s: float, seed: int) -> Iterator[Result]:
    for result, baselines in _start(shape, stream, switch_s):
        first = Run(stream, result.policy, switch_s, seed)
        result.add("paper", baselines.paper(result.policy))
        result.add("utilisation", baselines.utilisation)
        result.add("fixed", baselines.fixed(result.policy))
        result.add("first run", first.play())
        result.add("second run", first.again().play())
        yield result


def compare_lookaheads(shape: str, stream: Stream, switch_s: float, seed: int) -> Iterator[Result]:
    for result, _ in _start(shape, stream, switch_s):
        for name in LOOKAHEADS:
            result.add(name, Run(stream, result.policy, switch_s, seed, options={"lookahead": name}).play())
        yield result


Job = Callable[[], Iterable[Result]]


def _job(
    how: Callable[..., Iterable[Result]], name: str, shape: shapes.Shape, world: World, switch_s: float, seed: int
) -> Job:
    return lambda: how(name, shape(world, Random(seed), SECONDS), switch_s, seed)


def jobs(worlds: Sequence[World], seed: int, is_quick: bool) -> dict[str, list[Job]]:
    """Every shape on every world, with the switch costs dealt out in turn. The quick run takes one world a shape."""
    draw = partial(Random(seed).randrange, 1 << 30)
    found: dict[str, list[Job]] = {"streams": [], "single": [], "lookahead": []}
    for i, (name, shape) in enumerate(shapes.SHAPES.items()):
        for j, world in enumerate([worlds[i % len(worlds)]] if is_quick else worlds):
            found["streams"].append(_job(compare, name, shape, world, SWITCHES_S[(i + j) % 3], draw()))
    for world in worlds:
        for switch_s in SWITCHES_S:
            found["single"].append(_job(compare, "single launch", shapes.single_launch, world, switch_s, draw()))
    for i, (name, shape) in enumerate(CHANGING.items()):
        for j, world in enumerate(_with_mixes(worlds, Random(seed))[: 1 if is_quick else None]):
            found["lookahead"].append(_job(compare_lookaheads, name, shape, world, SWITCHES_S[1 + (i + j) % 2], draw()))
    return found


def _contender(results: Sequence[Result], name: str) -> Figures:
    saving, possible = (fmean(result.saving[one] for result in results) for one in (name, "oracle"))
    figures: Figures = {"saving": saving, "share": saving / possible if possible > 0 else None}
    if name != "oracle":
        figures["slowdown"] = fmean(result.slowdown[name] for result in results)
        figures["worst_slowdown"] = max(result.slowdown[name] for result in results)
        figures["least_saving"] = min(result.saving[name] for result in results)
        figures["wasted"] = sum(result.saving[name] < -WASTED for result in results)
        figures["over_cap"] = sum(
            r.policy.cap is not None and r.slowdown[name] > r.policy.cap + OVER_CAP for r in results
        )
    return figures


def summary(results: Sequence[Result]) -> Figures:
    """By policy and contender. ``share`` is of the oracle's mean saving; ``wasted`` and ``over_cap`` count runs."""
    by_policy = {policy.name: [result for result in results if result.policy == policy] for policy in POLICIES}
    return {
        policy: {"runs": len(some), **{name: _contender(some, name) for name in some[0].saving}}
        for policy, some in by_policy.items()
    }


def grouped(results: Sequence[Result], key: Callable[[Result], str]) -> dict[str, Figures]:
    return {name: summary([r for r in results if key(r) == name]) for name in dict.fromkeys(map(key, results))}


def by_switch(results: Sequence[Result]) -> dict[str, Figures]:
    return grouped(sorted(results, key=lambda result: result.switch_s), lambda r: f"{1e3 * r.switch_s:g} ms switch")


def quick_kernels(worlds: Sequence[World], seed: int) -> Figures:
    """Ten seconds of 2 ms kernels of alternating kinds, all of them watched, with the fastest switch."""
    switches, cpu_s, time_s = [], 0.0, 0.0
    for world in worlds:
        for policy in POLICIES:
            run = Run(shapes.alternating_short(world, Random(seed), 10), policy, SWITCHES_S[0], seed)
            outcome = run.play()
            switches.append(outcome.switches)
            cpu_s, time_s = cpu_s + run.governors[0].cpu_s, time_s + outcome.time_s
    return {"mean_switches": fmean(switches), "most_switches": max(switches), "core_share": cpu_s / time_s}


def figures(results: dict[str, list[Result]]) -> Figures:
    streams, lookahead = results["streams"], results["lookahead"]
    return {
        "all": summary(streams),
        "shapes": grouped(streams, lambda result: result.shape),
        "switches": by_switch(streams),
        "gpus": grouped(streams, lambda result: result.gpu),
        "sources": grouped(streams, lambda result: f"GPUs {'with' if result.has_shares else 'without'} the ten shares"),
        "single_launch": summary(results["single"]),
        "lookahead": {**by_switch(lookahead), **grouped(lookahead, lambda result: result.shape)},
    }
