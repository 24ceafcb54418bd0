"""The runs of the benchmark."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from random import Random
from statistics import fmean

from virtual import Program, Truth, cuda, play, shapes, unlike
from virtual.baselines import Played, baselines, play_single_clock, single_clock
from virtual.calculated import Calculated
from virtual.geepafs import play_geepafs
from virtual.outcome import Outcome, Score
from virtual.truth import GRACE_S
from virtual.world import App, World

from clfreq.core.clocks import Clocks
from clfreq.core.policy import BALANCED_SLOWDOWN, Policy
from clfreq.model.evidence import Evidence
from replay import governed
from replay.results import FIRST, GEEPAFS, OTHER_LIMITS, POLICIES, SECOND, Forecast, Request, Result, Run

PARTS = ("streams", "limits", "single", "lookahead", "peer", "cuda", "unlike", "forecast", "cost")
SECONDS, PEER_SECONDS = 60.0, 25.0
SWITCHES_S = (0.005, 0.05, 0.2)
SECOND_SEED = 1_000_003  # added for a second run, which has other noise
STREAMS_PER_PROGRAM = 3
LOOKAHEADS = ("none", "next", "dcrbm")
CHANGING: dict[str, shapes.Shape] = {
    "alternating, long": shapes.alternating_long,
    "steady phases": partial(shapes.phases, jitter=0.01, longest_s=4),
    "uneven phases": partial(shapes.phases, longest_s=4),
}
PEER_GROUPS = {
    "steady": ("one long kernel", "short kernels", "alternating, 2 ms"),  # any 0.2 s are like any other
    "phased": ("alternating, long", "phases", "size change", "twelve applications"),
}
UNLIKE_SHAPES = (
    *PEER_GROUPS["steady"],
    "alternating, long",
    "phases",
    "idle gaps",
    "no source",
    "fine gaps",
    "host-bound",
)
GROUPS = {"basic": tuple(shapes.BASIC_SHAPES), "all": tuple(shapes.SHAPES), **PEER_GROUPS}


@dataclass(frozen=True)
class Job:
    """One program, and the requests to run it under."""

    part: str  # any of PARTS but limits and cost
    name: str
    shape: shapes.Shape
    world: World
    switch_s: float
    seed: int
    seconds: float
    requests: Sequence[Request] = POLICIES
    traces: Path | None = None  # a folder
    site_apps: Sequence[App] = ()  # all on this kind of GPU, for which one clock is chosen

    def results(self) -> list[Result]:
        bench = _Bench(self)
        if self.part == "peer":
            return [bench.against(name) for name in GEEPAFS]
        if self.part == "forecast":
            return bench.forecasts()
        return [bench.result(request) for request in self.requests]


class _Bench:
    """What a job's runs share: the program, its runs at stock, and its baselines."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._program: Program = job.shape(job.world, Random(job.seed), job.seconds)
        self._stock = {job.seed: play(self._program, job.switch_s, job.seed, None)}

    @cached_property
    def _baselines(self) -> Calculated | Played:
        return baselines(self._program, self._job.switch_s)

    def _truth(self, run: governed.Governed, seed: int) -> Truth:
        if seed not in self._stock:
            self._stock[seed] = play(self._program, self._job.switch_s, seed, None)
        return Truth(run.outcome, self._stock[seed])

    def _runs(self, request: Request) -> dict[str, Run]:
        job = self._job
        run: Callable[..., governed.Governed]
        run = partial(governed.run, self._program, request.policy, job.switch_s, limit_on=request.limit_on)
        if job.part == "lookahead":
            made = {name: (run(job.seed, lookahead=name), job.seed) for name in LOOKAHEADS}
        else:
            name = "-".join([str(job.seed), *re.findall(r"\w+", request.name)]) + ".jsonl"
            made = {FIRST: (first := run(job.seed, trace=job.traces and job.traces / name), job.seed)}
            if request in POLICIES:
                made[SECOND] = run(job.seed + SECOND_SEED, profiles=first.profiles), job.seed + SECOND_SEED
        return {name: Run.of(self._truth(one, seed), one.reports, request) for name, (one, seed) in made.items()}

    def _score(self, outcome: Outcome) -> Score:
        truth = Truth(outcome, self._stock[self._job.seed])
        return Score(truth.saving, truth.slowdown)

    def _single_clock(self, clocks: Clocks) -> Score:
        if clocks == self._job.world.table.stock:
            return Score(0.0, 0.0)
        return self._score(play_single_clock(self._program, clocks, self._job.seed))

    def _geepafs(self, name: str, limit: float | None) -> Score:
        return self._score(play_geepafs(self._program, limit, self._job.switch_s, self._job.seed, GEEPAFS[name]))

    def _rivals(self, request: Request) -> dict[str, Score]:
        """The paper's model waits at each launch, which has a meaning only where commands run one after another."""
        job, rivals = self._job, {}
        if request in POLICIES and job.part not in ("lookahead", "unlike"):
            if isinstance(self._baselines, Calculated):
                rivals["paper"] = self._baselines.paper(request.policy)
            clocks = single_clock(job.world.table, job.site_apps or job.world.apps, request.policy.cap)
            rivals["single clock"] = self._single_clock(clocks)
            rivals.update({name: self._geepafs(name, request.policy.cap) for name in GEEPAFS})
        if request.limit_on == "wall":
            rivals["fixed"] = self._baselines.fixed(request.policy)
        return rivals

    def against(self, name: str) -> Result:
        """GEEPAFS runs first, under the default limit. The slowdown that it really caused is then clfreq's limit."""
        score = self._geepafs(name, BALANCED_SLOWDOWN)
        return self._result(Request(name, Policy("balanced", max(score.slowdown, 0.0))), {name: score})

    def forecasts(self) -> list[Result]:
        """A run in observe mode, and then a first run under each policy, with other noise and no profile."""
        job, found = self._job, []
        observed = governed.run(self._program, Policy(), job.switch_s, job.seed + SECOND_SEED, mode="observe")
        is_informed = job.world.model.predict(Evidence(), job.world.table).basis != "extrapolated"
        for request in POLICIES:
            first = governed.run(self._program, request.policy, job.switch_s, job.seed)
            runs = {FIRST: Run.of(self._truth(first, job.seed), first.reports, request)}
            forecast = Forecast.of(observed.reports, request.policy.name, is_informed)
            program = job.name, job.world.name, False, job.switch_s, job.seed
            found.append(Result(*program, request, runs, {}, None, forecast=forecast))
        return found

    def result(self, request: Request) -> Result:
        return self._result(request, self._rivals(request))

    def _result(self, request: Request, rivals: dict[str, Score]) -> Result:
        job = self._job
        oracle = self._baselines.oracle(request.policy) if request.limit_on == "wall" else None
        has_shares = all(app.shares for app in job.world.apps)
        runs = self._runs(request)
        program = job.name, job.world.name, has_shares, job.switch_s, job.seed
        stock = self._stock[job.seed]
        grace = GRACE_S / Truth(stock, stock).active_s
        return Result(*program, request, runs, rivals, oracle, len(job.world.table.cores), grace)


def _with_mixes(worlds: Sequence[World], random: Random) -> list[World]:
    """The DCRBM tells kernels apart by their instruction mix. An application whose sweep has none borrows one."""
    mixes = [app.shares for world in worlds for app in world.apps if app.shares] or [None]

    def lent(app: App) -> App:
        return replace(app, shares=app.shares or random.choice(mixes))

    return [replace(world, apps=[lent(app) for app in world.apps]) for world in worlds]


def _with_sites(found: Sequence[Job], worlds: Sequence[World]) -> list[Job]:
    """The worlds of one GPU share its table."""
    apps = {one.table: [app for world in worlds if world.table is one.table for app in world.apps] for one in worlds}
    return [replace(job, site_apps=apps[job.world.table]) for job in found]


def jobs(
    worlds: Sequence[World],
    seed: int,
    is_quick: bool = False,
    seconds: float | None = None,
    parts: Collection[str] = PARTS,
    names: Collection[str] = tuple(shapes.SHAPES),
) -> list[Job]:
    """Every shape on every world, with the switch costs dealt out in turn. The quick run takes one world a shape.

    A job is the same whichever parts and shapes are chosen beside it.
    """
    seconds, peer_seconds = seconds or SECONDS, seconds or PEER_SECONDS
    draw = partial(Random(seed).randrange, 1 << 30)
    requests = POLICIES * ("streams" in parts) + OTHER_LIMITS * ("limits" in parts)
    found = []
    for i, (name, shape) in enumerate(shapes.SHAPES.items()):
        for j, world in enumerate([worlds[i % len(worlds)]] if is_quick else worlds):
            found.append(Job("streams", name, shape, world, SWITCHES_S[(i + j) % 3], draw(), seconds, requests))
    for world in worlds:
        for switch_s in SWITCHES_S:
            found.append(Job("single", "single launch", shapes.single_launch, world, switch_s, draw(), seconds))
    for i, (name, shape) in enumerate(CHANGING.items()):
        for j, world in enumerate(_with_mixes(worlds, Random(seed))[: 1 if is_quick else None]):
            found.append(Job("lookahead", name, shape, world, SWITCHES_S[1 + (i + j) % 2], draw(), seconds))
    for i, name in enumerate(name for group in PEER_GROUPS.values() for name in group):
        for j, world in enumerate([worlds[i % len(worlds)]] if is_quick else worlds):
            found.append(Job("peer", name, shapes.SHAPES[name], world, SWITCHES_S[(i + j) % 3], draw(), peer_seconds))

    def is_chosen(job: Job) -> bool:
        is_of_a_part = bool(requests) if job.part == "streams" else job.part in parts
        return is_of_a_part and (job.name in names or job.part not in ("streams", "peer"))

    return _with_sites([job for job in found if is_chosen(job)], worlds)


def cuda_jobs(worlds: Sequence[World], seed: int, is_quick: bool = False, seconds: float = SECONDS) -> list[Job]:
    """The recorded streams and the switch costs are dealt out to the programs. The quick run takes each stream once."""
    draw, names = partial(Random(seed).randrange, 1 << 30), list(cuda.recorded())
    found = []
    for i, world in enumerate(world for world in worlds for _ in range(STREAMS_PER_PROGRAM)):
        name, switch_s = names[(i + seed) % len(names)], SWITCHES_S[i % len(SWITCHES_S)]
        found.append(Job("cuda", name, partial(cuda.stream, name), world, switch_s, draw(), seconds))
    return _with_sites(found[: len(names) if is_quick else None], worlds)


def forecast_jobs(streams: Sequence[Job]) -> list[Job]:
    """Every third stream. One with host power is left out, since its saving is not of the GPU's energy alone."""
    return [replace(job, part="forecast") for job in streams[::3] if job.name != "host power"]


def unlike_jobs(seed: int, is_quick: bool = False, seconds: float = SECONDS) -> list[Job]:
    draw, found = partial(Random(seed).randrange, 1 << 30), []
    for i, world in enumerate(unlike.worlds()):
        for j, name in enumerate([UNLIKE_SHAPES[i]] if is_quick else UNLIKE_SHAPES):
            found.append(Job("unlike", name, shapes.SHAPES[name], world, SWITCHES_S[(i + j) % 3], draw(), seconds))
    return found


def cost(worlds: Sequence[World], seed: int) -> dict[str, float]:
    """Ten seconds of 2 ms kernels of alternating kinds, with the fastest switch.

    The share of a core is what a governed run takes beyond one at stock, so it includes the imitation of the shim.
    """
    switches, cpu_s, time_s = [], 0.0, 0.0
    for world in worlds:
        program = shapes.alternating_short(world, Random(seed), 10)
        play(program, SWITCHES_S[0], seed, None)  # cuts it into steps, which later runs reuse
        for request in POLICIES:
            began_s = time.process_time()
            play(program, SWITCHES_S[0], seed, None)
            between_s = time.process_time()
            outcome = governed.run(program, request.policy, SWITCHES_S[0], seed).outcome
            cpu_s += (time.process_time() - between_s) - (between_s - began_s)
            time_s += outcome.time_s
            switches.append(outcome.switches)
    return {"mean_switches": fmean(switches), "most_switches": max(switches), "core_share": cpu_s / time_s}
