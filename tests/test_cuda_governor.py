"""What the governor makes of CUDA programs: recorded traces and streams, collectives, and the GPU's counters."""

import json
import lzma
from dataclasses import replace
from random import Random

import pytest
from cuda_programs.parts import turns_in
from progress.analysis import beliefs_in, believed_rate
from replayed import BALANCED, GREENEST, Played, loop
from support import ROOT
from virtual import cuda, shapes
from virtual.synthetic import COMPUTE, MEMORY, TABLE, WORLD

from clfreq.governor import trace
from clfreq.governor.measure.clock_space import ClockSpace
from clfreq.governor.measure.events import Began, Counted, Declared, Finished
from clfreq.governor.measure.meter import Meter
from clfreq.governor.measure.power import SteppingCounter
from clfreq.governor.rerun import Rerun
from clfreq.gpu import Utilisation, nvidia_counters, open_gpus
from clfreq.model.evidence import Evidence

SAMPLES = ROOT / "tests/samples/h100"
BARE = replace(WORLD, apps=[replace(app, shares=None) for app in (MEMORY, COMPUTE)])


def sample(name, folder):
    (folder / "trace.jsonl").write_bytes(lzma.decompress((SAMPLES / f"{name}.jsonl.xz").read_bytes()))
    return folder / "trace.jsonl", json.loads((SAMPLES / f"{name}.timing.json").read_text())


def busiest_in(path):
    lines = list(trace.read(path))
    rerun = Rerun(next(line for line in lines if isinstance(line, trace.Loop)))
    for line in lines:
        if isinstance(line, trace.Turn):
            rerun.play(line)
    return max(rerun.loop.meter.workloads, key=lambda workload: workload.busy_s)


@pytest.mark.parametrize("name", ["training", "decoding"])
def test_progress_is_pytorchs_own(tmp_path, name):
    path, timing = sample(name, tmp_path)
    rate, known = believed_rate(list(beliefs_in(path)), timing["from_s"], timing["until_s"])
    assert rate == pytest.approx(timing["launches_per_s"], rel=0.01) and known > 0.99


def test_training_is_recognised_after_evaluation(tmp_path):
    path, starts_s = sample("phases", tmp_path)
    first, second, third = (number for number, seconds in turns_in(path, starts_s[0]) if seconds > 0.2)
    assert first == third != second


def test_kernels_that_wait_for_a_slow_host_are_not_given_its_time(tmp_path):
    """They are launched 68 µs apart, and by CUPTI none takes more than 15 µs."""
    launches = busiest_in(sample("decoding", tmp_path)[0]).record.speeds.weights
    often = [launch.duration_s for launch in launches if launch.alone.count >= 10]
    assert len(often) > 5 and max(often) < 25e-6


def test_the_counters_stand_in_for_trainings_features(tmp_path):
    evidence = busiest_in(sample("training", tmp_path)[0]).record.estimate.evidence
    assert not evidence.shares and 0.2 < evidence.utilisation["dram_util"] < 0.8


def test_a_gpu_without_gpm_gives_its_memory_utilisation(gpu):
    gpu.add_process(1, 90)
    gpu.memory_utilisation_percent = 64
    (reading,) = (one.utilisation() for one in open_gpus())
    assert (reading.busy, reading.shares) == (0.9, {"memory_util": 0.64})


def test_the_counters_tell_kernels_without_source_apart():
    world, speed = replace(BARE, has_utilisations=True), {}
    for app in world.apps:
        played = Played(loop(3, (app, 0.7), world=world), BALANCED)
        (kernel,) = played.run.governors[0].job.gpus["GPU-virtual"].loop.meter.workloads
        speed[app.name] = kernel.record.estimate.prior().speedup[len(TABLE.pairs) // 2]
    assert speed["memory"] > speed["compute"] + 0.05


@pytest.mark.parametrize(
    ("follows_other_work", "read_after_s", "counts"), [(True, 0.2, False), (True, 0.26, True), (False, 0.2, True)]
)
def test_late_counters_do_not_give_a_kernel_the_utilisation_of_the_one_before(follows_other_work, read_after_s, counts):
    meter = Meter(ClockSpace(TABLE, WORLD.model, TABLE.stock), SteppingCounter())
    meter.take(9, [Declared(0, slot, f"k{slot}", f"k{slot}", 1, Evidence()) for slot in (0, 1)])
    if follows_other_work:
        meter.take(9.5, [Began(0, 0, 1, 9)])
        meter.take(10, [Finished(0, 0, 1, 9, 9, 10, more=True)])
    meter.take(10.06, [Began(0, 1, 1, 10)])
    reading = Utilisation(0.11, 1.0, {"dram_util": 0.4}, nvidia_counters.GPM_LAG_S)
    meter.take(10 + read_after_s, [Counted(10 + read_after_s, 1.0, None, reading)])
    assert meter.workload.label == "k1"
    assert meter.workload.record.estimate.evidence.utilisation == (reading.shares if counts else None)


@pytest.mark.parametrize(("name", "policy"), [("training", BALANCED), ("decoding", BALANCED), ("graph", GREENEST)])
def test_a_recorded_stream_saves_most_of_what_can_be_saved(name, policy):
    played = Played(cuda.stream(name, replace(BARE, apps=BARE.apps[:1]), Random(0), 8), policy)
    assert played.share > 0.7 and (policy is GREENEST or played.excess <= 0)
    assert played.gpu["slowdown"] == pytest.approx(played.slowdown, abs=0.02)


def test_a_collective_on_the_programs_own_stream_is_a_gap():
    body = [*[shapes.call(MEMORY, 0.002)] * 15, shapes.call(COMPUTE, 0.07, "ncclDevKernel_AllReduce_Sum_f32_RING_LL")]
    played = Played(replace(shapes.looped(WORLD, body, 3), api="cuda"))
    (phase,) = played.run.governors[0].job.gpus["GPU-virtual"].loop.meter.workloads
    assert phase.label == "memory"
    assert phase.record.gaps_s > 1.5 * phase.record.busy_s


@pytest.mark.parametrize(("waits_s", "busy"), [(0.03, 0.25), (0.0, 1.0)], ids=["holds it up", "overlaps it"])
def test_a_collective_beside_the_programs_stream(waits_s, busy):
    """Each round has ten launches of 1 ms, all queued long before."""
    meter, now_s = Meter(ClockSpace(TABLE, WORLD.model, TABLE.stock), SteppingCounter()), 10.0
    meter.take(
        now_s,
        [Declared(0, slot, f"k{slot}", f"k{slot}", 1, Evidence(), None, False, True, slot == 1) for slot in (0, 1)],
    )
    for _ in range(100):
        began_s, now_s = now_s, now_s + waits_s + 0.01
        news = [
            Began(0, 1, 2, began_s),
            Finished(0, 1, 2, 0, began_s, began_s + (waits_s or 0.008)),
            Finished(0, 0, 1, 0, now_s - 0.001, now_s, ((0, 9),), True),
        ]
        meter.take(now_s, news)
    (phase,) = meter.workloads
    assert phase.label == "k0"
    assert phase.record.busy_s / (phase.record.busy_s + phase.record.gaps_s) == pytest.approx(busy, abs=0.02)
