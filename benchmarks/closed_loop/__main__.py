"""The closed loop, live: PoCL kernels last and draw what measured sweeps say for the simulated GPU's clock.

`savings` runs pairs of applications twice under `greenest`. `limit` runs three programs under `balanced`, each between
two runs at stock. The model was fitted without the applications, and the kernels' source says nothing of the curves
that they follow, so the governor has only its measurements. `cuda` runs one application on the simulated CUDA driver,
by each route to it, under both policies. `cards` needs no sweeps: it runs two made-up applications on each simulated
AMD and Intel card.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random
from unittest import mock

import numpy as np

from clfreq.core.policy import BALANCED_SLOWDOWN, Policy
from clfreq.gpu import simulated_cuda
from clfreq.gpu.simulated import SimulatedGpu, Simulation
from clfreq.system.folders import state_dir
from clfreq.training.sweeps import read_sweeps

sys.path[0] = str(Path(__file__).resolve().parent.parent)

import cards  # noqa: E402
from virtual import Program, Truth, shapes  # noqa: E402
from virtual.baselines import baselines  # noqa: E402
from virtual.program import Burst, Gap, Loop, lasting, serial  # noqa: E402
from virtual.world import REPORTED_FOLDS, App, World, slowed_by_core, worlds  # noqa: E402

from closed_loop import accounts, cuda, loop, on_cards  # noqa: E402

GPUS = ("a100-sxm4", "v100-pcie", "quadro-rtx-8000")
SHAPES = {"phases of 10 ms kernels": (0.01, 250), "alternating 200 ms kernels": (0.2, 1)}  # a launch, and a run of them
PARTS = ("savings", "limit", "cuda", "cards")
CARD_RUNS = (("memory", "balanced"), ("compute", "balanced"), ("memory", "greenest"))
SWITCH_S = 0.005  # of the simulated NVML


@contextlib.contextmanager
def fresh(world: World, language: str) -> Iterator[tuple[list[str], Path]]:
    """A simulated GPU on which nothing has been learned yet. Gives the host's command, and a folder."""
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(CLFREQ_NVML=f"sim:{world.name}", CLFREQ_STATE_DIR=scratch, CLFREQ_CACHE_DIR=scratch)
        loop.install(world)
        yield loop.host(language, Path(scratch)), Path(scratch)


@contextlib.contextmanager
def busy_loops(count: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(process.kill)
        yield


def show_savings(chosen: Sequence[World], seconds: float, random: Random) -> None:
    totals = {language: np.zeros(3) for language in loop.LANGUAGES}
    for place, world in enumerate(chosen):
        apps, shape = random.sample(world.apps, 2), list(SHAPES)[place % len(SHAPES)]
        launch_s, length = SHAPES[shape]
        turns = [Loop([shapes.call(app, launch_s)], length) for app in apps]
        program = serial(world, turns * max(round(seconds / launch_s / length / 2), 1))
        best = baselines(program, SWITCH_S).oracle(Policy("greenest"))
        for language, total in totals.items():
            with fresh(world, language) as (command, scratch):
                runs = [loop.run(command, program, "greenest", scratch) for _ in range(2)]
            savings = [accounts.accounted(run).saving for run in runs]
            total += (*savings, best)
            switches = [run.report["switches"] for run in runs if run.report]
            saved = ", then ".join(f"{one:.1%} ({n} switches)" for one, n in zip(savings, switches, strict=True))
            names = " + ".join(app.name for app in apps)
            print(f"{world.name}, {names}, {shape}, {language}: {saved} of {best:.1%}", flush=True)
    for language, (first, second, best) in totals.items():
        print(f"simulated, from {language}: {first / best:.0%} of the best saving, then {second / best:.0%}")


def scenarios(world: World, seconds: float) -> dict[str, tuple[Program, int]]:
    """Each with the busy loops beside it. They use the application that lower clocks slow most, and the least."""
    flat, *_, steep = sorted(world.apps, key=lambda app: slowed_by_core(world.table, app.time_s))
    one = shapes.call(steep, 0.1)
    paused = [Burst([lasting([one], 0.15 * seconds)]), Burst([lasting([one], 0.6 * seconds)], 1.25 * seconds)]
    together = Burst([[Loop([shapes.call(steep, 0.2)])], [Loop([shapes.call(flat, 0.005)], 20)]])
    return {
        "after a pause": (Program(world, [paused]), 0),
        "on two queues": (Program(world, [[together] * round(seconds / 0.3)]), 0),
        "beside three busy loops": (shapes.looped(world, [shapes.call(steep, 0.02)] * 3 + [Gap(0.005)], seconds), 3),
    }


def show_limit(world: World, seconds: float) -> None:
    print(f"{world.name}, simulated, under a limit of {BALANCED_SLOWDOWN:.0%}, by the program's own timing:")
    for name, (program, load) in scenarios(world, seconds).items():
        for language in loop.LANGUAGES:
            with fresh(world, language) as (command, scratch), busy_loops(load):
                before, run, after = [loop.run(command, program, one, scratch) for one in (None, "balanced", None)]
            assert run.report
            truth = Truth(accounts.timed([run]), accounts.timed([before, after]))
            doubt = abs(Truth(accounts.timed([before]), accounts.timed([after])).slowdown)
            print(
                f"{name}, {language}: {truth.slowdown:.1%} slower (the runs at stock differ by {doubt:.1%}; "
                f"{accounts.accounted(run, with_delays=True).slowdown:.1%} by the kernels' accounts), "
                f"excess {truth.excess(BALANCED_SLOWDOWN):+.1%}, "
                f"reported {run.report['gpus'][0]['slowdown']:.1%}; saved {truth.saving:.1%}",
                flush=True,
            )


@contextlib.contextmanager
def fresh_cuda(world: World, curve: simulated_cuda.Curve) -> Iterator[tuple[SimulatedGpu, Path]]:
    with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(os.environ):
        os.environ.update(CLFREQ_NVML=f"sim:{world.name}", CLFREQ_STATE_DIR=scratch, CLFREQ_CACHE_DIR=scratch)
        gpu = loop.install(world)
        os.environ.update(simulated_cuda.variables(Simulation(world.name, state_dir()), {"stream": curve}))
        yield gpu, Path(scratch)


def show_cuda(world: World, app: App, seconds: float) -> None:
    curve = [
        simulated_cuda.Point(*pair, time_s, energy_j / time_s, app.memory_utilisation / time_s)
        for pair, time_s, energy_j in zip(world.table.pairs, app.time_s, app.energy_j, strict=True)
    ]
    best = baselines(shapes.looped(world, [shapes.call(app, 0.1)], seconds), SWITCH_S)
    policies, launches = ("balanced", "greenest"), round(seconds / cuda.LAUNCH_S)
    possible = " and ".join(f"{best.oracle(Policy(policy)):.1%} under {policy}" for policy in policies)
    print(f"{world.name}, simulated, {app.name} as {launches} CUDA launches; the best saving is {possible}:")
    for name, route in cuda.ROUTES.items():
        results = []
        for policy in policies:
            with fresh_cuda(world, curve) as (gpu, scratch):
                saving, slowdown, report = cuda.run_steadily(route, scratch, policy, gpu, curve, launches)
            seen = sum(kernel["launches"] for kernel in report["kernels"])
            results.append(f"{policy} saw {seen}, saved {saving:.1%}, {slowdown:.1%} slower")
        print(f"{name}: {'; '.join(results)}", flush=True)


def _share(value: float | None) -> str:
    return "none" if value is None else f"{value:.1%}"


def _card_row(kind: str, app: str, policy: str, seconds: float) -> list[str]:
    with cards.mounted(kind) as machine, tempfile.TemporaryDirectory() as scratch:
        (card,) = machine.cards
        program = on_cards.steady(on_cards.world_of(card), app, seconds)
        run = on_cards.run(machine, card, program, policy, Path(scratch))
    limit = ("kept" if run.truth.excess(BALANCED_SLOWDOWN) <= 0 else "BROKEN") if policy == "balanced" else "none"
    faults = [*run.changed, *(f"wrote {write.text!r} to {write.path}" for write in run.trespasses)]
    return [
        kind,
        f"{app}, {policy}",
        f"{run.truth.saving:.1%} of {baselines(program, SWITCH_S).oracle(Policy(policy)):.1%}",
        _share(run.truth.slowdown),
        limit,
        f"{_share(run.reported_saving)} ({run.reported['savings_basis']}), {_share(run.reported['slowdown'])}",
        f"NO: {', '.join(faults)}" if faults else "yes",
    ]


def show_cards(kinds: Sequence[str], seconds: float) -> None:
    print(f"Simulated cards with made-up curves; first runs of {seconds:g} s, by the kernels' own accounts:\n")
    headings = "Card", "Run", "Saved, of the best", "Slower", "Limit", "Reported: saved, slower", "As found"
    print("|", " | ".join(headings), "|\n" + "|---" * len(headings) + "|")
    for kind in kinds:
        for app, policy in CARD_RUNS:
            print("|", " | ".join(_card_row(kind, app, policy, seconds)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", type=Path, nargs="?", default=Path("../shared/sweeps"))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--cards", nargs="+", choices=cards.KINDS, default=list(cards.KINDS))
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if not args.seconds >= 1:
        parser.error("--seconds must be 1 or more")
    if "cards" in args.parts:
        try:
            show_cards(args.cards, args.seconds)
        except cards.CannotMount as error:
            print(f"skipped: {error}")
    if set(args.parts) == {"cards"}:
        return
    if not args.sweeps.is_dir():
        parser.exit(0, f"skipped: there are no sweeps in {args.sweeps}\n")
    by_name = {world.name: world for world in worlds(read_sweeps([args.sweeps]), REPORTED_FOLDS[0])}
    chosen = [by_name[name] for name in GPUS]
    if "savings" in args.parts:
        show_savings(chosen, args.seconds, Random(args.seed))
    if "limit" in args.parts:
        show_limit(chosen[args.seed % len(chosen)], args.seconds)
    if "cuda" in args.parts:
        world = chosen[args.seed % len(chosen)]
        show_cuda(world, Random(args.seed).choice(world.apps), args.seconds)


if __name__ == "__main__":
    main()
