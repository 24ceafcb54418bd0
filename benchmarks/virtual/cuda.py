"""Real CUDA programs' launch streams, on the curves of whole programs.

``cuda_streams.json`` holds one step of each, as ``benchmarks/cuda_programs`` recorded it on an H100: its distinct
``calls`` (kernel and threads), its ``streams`` of calls and microseconds, and the microseconds that it took
to enqueue and to finish.
"""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

import numpy as np

from clfreq.model.curve import grid
from clfreq.training.families import family
from clfreq.training.scoring import Case, cases
from clfreq.training.sweeps import Sweep
from clfreq.training.validation import HeldOut
from virtual.program import Burst, Call, Loop, Program
from virtual.world import REPORTED_FOLDS, World, app_of, idle_w_of

STREAMS = Path(__file__).with_name("cuda_streams.json")
LEAST_GAP_S = 2e-5  # from one step's end to the next one's first launch


@cache
def recorded() -> dict[str, Any]:
    streams: dict[str, Any] = json.loads(STREAMS.read_text())
    return streams


def stream(name: str, world: World, random: Random, seconds: float) -> Program:
    """All of its kernels follow one program's curve, and have no source. The host waits after each step."""
    step, app = recorded()[name], random.choice(world.apps)
    launches = [launch for queue in step["streams"] for launch in queue]
    calls = [
        Call(f"kernel {kernel}", app, fmean(us for call, us in launches if call == place) / 1e6, threads)
        for place, (kernel, threads) in enumerate(step["calls"])
    ]
    queues = [[Loop([calls[call] for call, _ in queue])] for queue in step["streams"]]
    step_s, enqueue_s = step["step_us"] / 1e6, step["enqueue_us"] / 1e6
    work_s = max(loop.body_s for (loop,) in queues)  # each launch was timed in the others' company
    host_s = max(step_s - max(work_s, enqueue_s), LEAST_GAP_S)
    burst = Burst(queues, host_s, enqueue_s=enqueue_s / len(launches), side_by_side=len(queues) > 1)
    return Program(world, [[burst] * math.ceil(seconds / step_s)], api="cuda")


def _filled(case: Case) -> Case:
    """Between the clocks that were swept, by a line. Below them, as slow as the clock makes it, at the same power."""
    cores = grid(case.sweep.table)[:, 0]
    swept = cores[case.scored]
    slower = np.maximum(swept.min() / cores, 1)
    speedup = np.interp(cores, swept, case.speedup[case.scored]) / slower
    return replace(case, speedup=speedup, energy=np.interp(cores, swept, case.energy[case.scored]) * slower)


def worlds(programs: Sequence[Sweep], kernels: Sequence[Sweep], folds: Sequence[int]) -> list[World]:
    """One for each program of these folds. Its model has seen nothing of its fold, as a program or as a kernel."""
    apps = {sweep: [app_of(_filled(case), is_raw=True) for case in cases(sweep)] for sweep in programs}
    families = sorted({family(app.name) for some in apps.values() for app in some})
    held_out, models = HeldOut([*kernels, *programs]), {}
    for fold in folds:
        left_out = set(families[fold :: 1 + len(REPORTED_FOLDS)])
        models |= dict.fromkeys(left_out, held_out.embedded(left_out))
    return [
        World(f"{sweep.name}, {app.name}", sweep.table, [app], idle_w_of(every), models[family(app.name)])
        for sweep, every in apps.items()
        for app in every
        if family(app.name) in models
    ]
