"""Kernels whose time and power follow the simulated clock, through the real shim, governor and keeper.

Runs are judged by the kernels' own accounts, which depend little on what else the machine does.
"""

import os
import platform

import pytest
import support
from closed_loop import accounts, loop
from virtual import Truth, play
from virtual.baselines import baselines, play_fixed
from virtual.program import Burst, Gap, Loop, Program, lasting
from virtual.shapes import call, looped
from virtual.synthetic import COMPUTE, MEMORY, TABLE, WORLD

from clfreq.core.policy import BALANCED_SLOWDOWN, Policy

pytestmark = [
    pytest.mark.alone,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the kernels read x86's cycle counter"),
]

STREAMING, COMPUTING = call(MEMORY, 0.05), call(COMPUTE, 0.05)
POINT = 0.01


@pytest.fixture
def gpu(monkeypatch):
    """The synthetic world's. The test fails unless it ends as it was found."""
    support.simulate(monkeypatch)
    monkeypatch.setenv("_CLFREQ_SIMULATION", "")  # a run sets it, and this puts it back
    simulated = loop.install(WORLD)
    found = simulated.settings()
    yield simulated
    support.eventually(lambda: simulated.settings() == found)


@pytest.fixture
def live(gpu, tmp_path):
    def run(program, policy, language="pyopencl"):
        if language == "C" and not os.path.exists("/usr/include/CL/cl.h"):
            pytest.skip("needs the package ocl-icd-opencl-dev")
        return loop.run(loop.host(language, tmp_path), program, policy, tmp_path)

    return run


@pytest.mark.parametrize("language", loop.LANGUAGES)
def test_the_live_gpu_agrees_with_the_virtual_one_at_a_fixed_clock(live, gpu, language):
    bursts = [
        Burst([[Loop([COMPUTING, Gap(0.02), STREAMING], 3)]]),
        Burst([[Loop([call(COMPUTE, 0.3)])], [Loop([STREAMING], 4)]], 0.3),
    ]
    program, clocks = Program(WORLD, [bursts]), TABLE.nearest(1200)
    gpu.lock_low_mhz = gpu.lock_high_mhz = clocks.core_mhz
    run = live(program, None, language)
    gpu.lock_low_mhz = gpu.lock_high_mhz = 0
    virtual = Truth(play_fixed(program, clocks), play(program, 0, 0, None))
    accounted, timed = accounts.accounted(run), accounts.timed([run])
    assert (accounted.saving, accounted.slowdown) == pytest.approx((virtual.saving, virtual.slowdown), abs=0.002)
    assert run.idle_w == pytest.approx(WORLD.idle_w[TABLE.pairs.index(clocks)])
    assert run.starts_s[-4] < run.ends_s[-5], "the queues did not overlap"
    assert 0 < accounts.accounted(run, with_delays=True).slowdown <= accounted.slowdown
    # A busy machine adds to the times on the wall, but hardly changes the power while kernels run.
    assert timed.time_s > 0.97 * virtual.governed.time_s
    working_w = (run.energy_j - run.idle_w * timed.time_s) / timed.gpus[0].busy_s[-1] + run.idle_w
    assert working_w == pytest.approx(run.kernels_j.sum() / run.alone_s.sum(), rel=0.15)
    assert gpu.energy_mj / 1e3 > timed.energy_j


@pytest.mark.parametrize("language", loop.LANGUAGES)
def test_most_of_the_possible_energy_is_saved_on_a_deep_queue(live, language):
    program = looped(WORLD, [STREAMING], 12)
    truth = accounts.accounted(live(program, "greenest", language))
    assert truth.saving >= 0.75 * baselines(program, 0.005).oracle(Policy("greenest")) > 0.2


LIMITED = {
    "one queue": [Burst([lasting([COMPUTING], 6)])],
    "after a pause": [Burst([lasting([COMPUTING], 2)]), Burst([lasting([COMPUTING], 4)], 4)],
    "two queues": [Burst([[Loop([call(COMPUTE, 0.2)])], [Loop([call(MEMORY, 0.02)], 5)]])] * 24,
}


@pytest.mark.parametrize("name", LIMITED)
def test_the_limit_is_kept_and_the_report_is_true(live, name):
    run = live(Program(WORLD, [LIMITED[name]]), "balanced")
    truth = accounts.accounted(run, with_delays=True)
    assert truth.excess(BALANCED_SLOWDOWN) <= POINT
    assert truth.saving > POINT
    assert run.report["gpus"][0]["slowdown"] == pytest.approx(truth.slowdown, abs=2 * POINT)
