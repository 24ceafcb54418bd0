"""What a live run did, in the virtual GPU's terms: by the clock on the wall, or by the kernels' own accounts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np
from virtual import Outcome, Program, Truth, play
from virtual.outcome import Account
from virtual.program import Call, Loop
from virtual.world import World

from clfreq.model.curve import Floats
from closed_loop.plan import Plan, commands


@dataclass(frozen=True, eq=False)
class LiveRun:
    """The arrays are in the order of the plan's launches."""

    plan: Plan
    starts_s: Floats
    ends_s: Floats
    alone_s: Floats  # what each would have taken with the GPU to itself, had no thread ever been late
    kernels_j: Floats  # and used
    energy_j: float  # that the GPU drew from the first launch to the last
    idle_w: float | None  # its mean while no kernel ran
    report: dict[str, Any] | None


def timed(runs: Sequence[LiveRun]) -> Outcome:
    """By the program's own timing, from its first launch: the mean of these runs of one plan."""
    launches = runs[0].plan.launches
    starts_s = np.mean([run.starts_s - run.starts_s.min() for run in runs], axis=0)
    ends_s = np.mean([run.ends_s - run.starts_s.min() for run in runs], axis=0)
    speeds = [launch.call.stock_s for launch in launches] / (ends_s - starts_s)
    moments_s = np.append(starts_s, ends_s)
    order = moments_s.argsort()
    is_busy = np.repeat([1, -1], len(launches))[order].cumsum()[:-1] > 0
    working_s = np.diff(moments_s[order]) * is_busy
    progress_s = working_s * np.append(speeds, -speeds)[order].cumsum()[:-1]
    totals_s = (np.append(0, seconds.cumsum()) for seconds in (working_s, progress_s))
    account = Account(fmean(run.energy_j for run in runs), [], moments_s[order], *totals_s)
    bursts = np.array([launch.burst for launch in launches])
    spans_s = [(starts_s[bursts == i].min(), ends_s[bursts == i].max()) for i in np.unique(bursts)]
    return Outcome([account], *np.array(spans_s).T, runs[0].plan.program.host_w)


def _spelt_out(plan: Plan, calls: Sequence[Call], world: World) -> Program:
    """The plan's program with these calls in the place of its launches."""
    by_queue = {
        queue: iter([call for call, launch in zip(calls, plan.launches, strict=True) if launch.queue == queue])
        for queue in range(plan.queue_count)
    }
    bursts = []
    for burst in plan.bursts:
        bodies = [
            [next(by_queue[queue]) if isinstance(one, Call) else one for one in commands(burst, queue)]
            for queue in range(len(burst.queues))
        ]
        bursts.append(replace(burst, queues=[[Loop(body)] for body in bodies]))
    return replace(plan.program, world=world, ranks=[bursts])


def _played(plan: Plan, times_s: Floats, energies_j: Floats, world: World) -> Outcome:
    """With each launch taking this time and this energy."""
    pair_count, calls = len(world.idle_w), []
    for (_, _, call), time_s, energy_j in zip(plan.launches, times_s.tolist(), energies_j.tolist(), strict=True):
        curves = {"time_s": [time_s / call.stock_s] * pair_count, "energy_j": [energy_j / call.stock_s] * pair_count}
        calls.append(replace(call, app=replace(call.app, **curves)))
    return play(_spelt_out(plan, calls, world), 0.0, 0, None)


def accounted(run: LiveRun, with_delays: bool = False) -> Truth:
    """Plays each launch as it accounted for itself, with the host's times as planned, against the same at stock.

    That leaves out the driver's overhead, and whatever else the machine was doing. A governor sees those delays as
    part of the job's time, and rightly so: ``with_delays`` spreads each burst's over its launches, in both runs.
    """
    plan, world = run.plan, run.plan.program.world
    idling = world if run.idle_w is None else replace(world, idle_w=[run.idle_w] * len(world.idle_w))
    stock_s = np.array([launch.call.stock_s for launch in plan.launches])
    stock_j = stock_s * [launch.call.app.energy_j[world.stock] for launch in plan.launches]
    delays_s = np.zeros(len(stock_s))
    if with_delays:
        real, undelayed = timed([run]), _played(plan, run.alone_s, run.kernels_j, idling)
        late_s = np.maximum((real.ends_s - real.starts_s) - (undelayed.ends_s - undelayed.starts_s), 0)
        bursts = [launch.burst for launch in plan.launches]
        delays_s = stock_s * (late_s / np.bincount(bursts, stock_s))[bursts]
    governed = _played(plan, run.alone_s + delays_s, run.kernels_j, idling)
    return Truth(governed, _played(plan, stock_s + delays_s, stock_j, world))
