"""Each measurement prints its findings, and leaves what they came from in a folder."""

from __future__ import annotations

import json
import lzma
import shutil
import time
from pathlib import Path
from statistics import median
from typing import Any

import processes
from progress.analysis import beliefs_in, believed_rate

from clfreq.governor import trace
from clfreq.governor.rerun import Rerun
from cuda_programs.running import Kernel, Running, Steps

WARM_STEPS, COUNTED_STEPS = 5, 20
TURN_S, TURNS = 0.3, 8  # for each of two processes, which take turns at going first
SETTLE_S, STEADY_S = 2.5, 8.0
PHASE_S, SHORTEST_PHASE_S = 5.0, 0.5


def _for(running: Running, seconds: float, kind: str = "step") -> Steps:
    return running.steps(max(round(seconds / running.steps(3, kind).mean_s), 1), kind)


def _keep(running: Running, name: str, kept: Path, timing: object) -> None:
    (kept / f"{name}.jsonl.xz").write_bytes(lzma.compress(running.trace.read_bytes(), preset=1))
    (kept / f"{name}.timing.json").write_text(json.dumps(timing))
    shutil.copy(running.folder / "report.json", kept / f"{name}.report.json")


def _launches(kernels: list[Kernel]) -> list[Kernel]:
    """A graph's kernels become one."""
    found: dict[int, Kernel] = {}
    for kernel in kernels:
        if first := found.get(kernel.launch):
            found[kernel.launch] = first._replace(end_ns=max(first.end_ns, kernel.end_ns))
        else:
            found[kernel.launch] = kernel._replace(name=f"graph {kernel.graph}") if kernel.graph else kernel
    return list(found.values())


def _stream_of(launches: list[Kernel], listed: Steps, bare: Steps) -> dict[str, Any]:
    """The last step, for the replay. The host's times are a bare run's, since CUPTI draws them out."""
    began_s, _, over_s = listed.times_s[-1]
    calls: dict[tuple[str, int], int] = {}
    streams: dict[int, list[tuple[int, float]]] = {}
    for one in launches:
        if began_s <= one.start_ns / 1e9 <= over_s:
            call = calls.setdefault((one.name, one.threads), len(calls))
            streams.setdefault(one.stream, []).append((call, round((one.end_ns - one.start_ns) / 1e3, 1)))
    names = list(dict.fromkeys(name for name, _ in calls))
    return {
        "calls": [(names.index(name), threads) for name, threads in calls],
        "streams": list(streams.values()),
        "enqueue_us": round(1e6 * median(enqueued_s - began_s for began_s, enqueued_s, _ in bare.times_s)),
        "step_us": round(1e6 * bare.mean_s),
    }


def counts(program: str, scratch: Path, kept: Path) -> dict[str, Any]:
    """Launches against CUPTI's, and results against two bare runs'. Returns the stream of one step."""
    ways = [Running(program, way, scratch) for way in ("bare", "bare", "cupti", "clfreq")]
    for running in ways:
        running.steps(WARM_STEPS)
    bare, again, listed, governed = (running.steps(COUNTED_STEPS) for running in ways)
    for running in ways:
        running.finish()
    launches, kernels = _launches(ways[2].kernels()), ways[3].report()["kernels"]
    seen, analysed = sum(kernel["launches"] for kernel in kernels), sum(kernel["analysed"] for kernel in kernels)
    print(f"  launches: {seen:,}, and by CUPTI {len(launches):,}; of {len(kernels)} kernels, {analysed} have features")
    results = "the same" if governed.digest == bare.digest else "DIFFERENT"
    print(f"  results: {results if bare.digest == again.digest else 'two bare runs differ'}")
    stream = _stream_of(launches, listed, bare)
    (kept / f"{program}.stream.json").write_text(json.dumps(stream, separators=(",", ":")))
    return stream


def cost(program: str, scratch: Path, pairs: int) -> None:
    """Two processes of one program differ in speed by themselves, so there are several pairs."""
    ratios = []
    both = [[Running(program, way, scratch) for way in ("bare", "clfreq")] for _ in range(pairs)]
    for pair in both:
        for running in pair:
            running.steps(WARM_STEPS)
    for pair in both:
        _for(pair[1], SETTLE_S)
        number = len(_for(pair[0], TURN_S).times_s)
        turns = [[running.steps(number) for running in pair[::way]][::way] for way in (1, -1) * (TURNS // 2)]
        end = 1 if program == "launches" else 2  # the host's time for a bare launch, and otherwise the whole step's
        times_s = [[median(step[end] - step[0] for step in steps.times_s) for steps in turn] for turn in turns]
        ratios.append(median(governed_s / bare_s for bare_s, governed_s in times_s))
        bare_s = median(bare_s for bare_s, _ in times_s)
        for running in pair:
            running.finish()
    each = ", ".join(f"{ratio:.4f}" for ratio in ratios)
    print(f"  a step of {1e3 * bare_s:.3f} ms: {median(ratios):.4f} times as long ({each})")


def progress(program: str, scratch: Path, kept: Path, launches_per_step: int) -> None:
    running = Running(program, "clfreq", scratch, is_traced=True)
    running.steps(WARM_STEPS)
    steps = _for(running, SETTLE_S + STEADY_S)
    running.finish()
    steady = Steps([step for step in steps.times_s if step[0] > steps.times_s[0][0] + SETTLE_S], "")
    timing = {"from_s": steady.times_s[0][0], "until_s": steady.times_s[-1][2]}
    timing["launches_per_s"] = launches_per_step / steady.mean_s
    _keep(running, program, kept, timing)
    believed, known = believed_rate(list(beliefs_in(running.trace)), timing["from_s"], timing["until_s"])
    error = (believed or 0) / timing["launches_per_s"] - 1
    print(f"  progress: {error:+.2%} from {timing['launches_per_s']:,.0f} launches/s; known {known:.0%} of the time")


def turns_in(path: Path, from_s: float) -> list[tuple[int, float]]:
    """The number of each workload that had a turn, and for how long."""
    turns: list[tuple[int, float]] = []
    for line in trace.read(path):
        if isinstance(line, trace.Loop):
            rerun = Rerun(line)
        elif isinstance(line, trace.Turn):
            rerun.play(line)
            workload = rerun.loop.meter.workload
            if workload and line.at_s > from_s and (not turns or turns[-1][0] != workload.number):
                turns.append((workload.number, line.at_s))
            last_s = line.at_s
    ends_s = [*(at_s for _, at_s in turns[1:]), last_s]
    return [(number, end_s - at_s) for (number, at_s), end_s in zip(turns, ends_s, strict=True)]


def phases(scratch: Path, kept: Path) -> None:
    running = Running("training", "clfreq", scratch, is_traced=True)
    numbers = {kind: round(PHASE_S / _for(running, 0.3, kind).mean_s) for kind in ("evaluate", "step")}
    parts = [running.steps(numbers[kind], kind) for kind in ("step", "evaluate", "step")]
    running.finish()
    _keep(running, "phases", kept, [part.times_s[0][0] for part in parts])
    turns = turns_in(running.trace, parts[0].times_s[0][0])
    print("  training, evaluating, training:", ", ".join(f"phase {n} for {seconds:.2f} s" for n, seconds in turns))


def governor(program: str, scratch: Path, spells_s: tuple[float, ...]) -> None:
    running = Running(program, "clfreq", scratch)
    step_s = _for(running, 1).mean_s
    (pid,) = processes.helpers("governor", running.state)
    for seconds in spells_s:
        began_s, used_s = time.monotonic(), processes.cpu_s(pid)
        running.steps(round(seconds / step_s))
        share = (processes.cpu_s(pid) - used_s) / (time.monotonic() - began_s)
        print(f"  the governor, over {seconds:g} s: {share:.1%} of a core, then {processes.resident_mb(pid):.1f} MB")
    running.finish()
