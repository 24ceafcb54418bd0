"""Readings that stop, jump or disagree, and clocks that do not follow, under a job in virtual time."""

import pytest
from test_job import Child, Stage

from clfreq.core.clocks import Clocks
from clfreq.gpu import ErrorKind, GpuError, Sample
from clfreq.gpu.readback import Readback

POWER_W = 100  # as the stage has it
FAULTY_FROM_S, LASTS_S = 1.5, 5


def play(stage, **variables):
    child = Child(stage, **variables)
    slot = child.slot()
    while stage.gpu.now_s < LASTS_S:
        child.launch(slot, 0.2)
    child.end()
    stage.wait(0.1)
    report = stage.report()
    return report["gpus"][0], report["notes"]


def spoil(stage, counter=None, sample=None):
    """Each function makes a false reading from a true one and the seconds since the fault began."""
    (nvml,) = stage.machine.gpus()

    def spoilt(read, fault):
        return lambda: read() if stage.gpu.now_s < FAULTY_FROM_S else fault(read(), stage.gpu.now_s - FAULTY_FROM_S)

    if counter:
        nvml.energy_j = spoilt(nvml.energy_j, counter)
    if sample:
        nvml.sample = spoilt(nvml.sample, sample)


def power(watts):
    return lambda sample, _: sample._replace(power_w=watts)


def lost(*_):
    raise GpuError(ErrorKind.LOST, "the GPU is lost")


def stopped(joules, _):
    return min(joules, FAULTY_FROM_S * POWER_W)


@pytest.mark.parametrize(
    ("faults", "source", "note"),
    [
        ({}, "counter", None),
        ({"counter": stopped}, "power", "has stopped"),
        ({"counter": lambda *_: None}, "power", "has stopped"),
        ({"counter": lambda joules, _: joules + 1e5}, "power", "has jumped"),
        ({"counter": lambda _, since_s: since_s * POWER_W}, "power", "has jumped by -"),
        ({"counter": lambda joules, since_s: joules + since_s * POWER_W / 2}, None, "unknown"),
        ({"counter": lambda joules, since_s: joules - since_s * POWER_W / 2}, None, "unknown"),
        ({"sample": power(None)}, "counter", None),
        ({"sample": power(0)}, "counter", None),
        ({"sample": power(65535)}, "counter", None),
        ({"sample": power(30)}, None, "unknown"),
        ({"counter": stopped, "sample": power(None)}, None, "unknown"),
        ({"sample": lost}, None, "lost"),
    ],
)
def test_energy_is_true_or_unknown(faults, source, note):
    spoil(stage := Stage(), **faults)
    gpu, notes = play(stage, CLFREQ_MODE="observe")
    assert gpu["energy_from"] == source
    assert gpu["energy_j"] == (source and pytest.approx(stage.gpu.energy_j, rel=0.03))
    assert [note in line for line in notes] == [True] * bool(note)


def test_the_meter_has_power_with_a_counter_that_never_moves():
    stage = Stage()
    stage.machine.gpus()[0].energy_j = lambda: 1e6
    play(stage, CLFREQ_MODE="observe", CLFREQ_POLICY="fastest")
    assert stage.report()["kernels"][0]["measured"]["power_w"] == pytest.approx(POWER_W, rel=0.05)


@pytest.mark.parametrize(
    ("reached_mhz", "is_controlled"),
    [(450, True), (610, True), (None, True), (1200, False)],
    ids=["a power cap", "rounding", "no reading", "a lock that was erased"],
)
def test_only_a_clock_that_stays_too_high_ends_the_control(reached_mhz, is_controlled):
    spoil(stage := Stage(), sample=lambda sample, _: Sample(reached_mhz, *sample[1:]))
    gpu, notes = play(stage, CLFREQ_CLOCKS="600")
    assert gpu["controlled"] == is_controlled == (not notes) and stage.gpu.asked is None


def test_a_jump_in_a_pause_is_not_counted():
    stage = Stage()
    spoil(stage, counter=lambda joules, since_s: joules + 2e4 * (since_s > 30))
    child = Child(stage, CLFREQ_MODE="observe")
    slot = child.slot()
    for pause_s in (60, 0.1):
        for _ in range(15):
            child.launch(slot, 0.2)
        stage.wait(pause_s)
    report = stage.report()
    assert report["gpus"][0]["energy_j"] is None and "unknown" in report["notes"][0]


@pytest.mark.parametrize("settings", [(900, 1005), (900, None)])
@pytest.mark.parametrize("follows", [False, True])
def test_settings_that_keep_changing_do_not_hide_a_driver_that_ignores_them(settings, follows):
    readback, stock, faults, before = Readback("GPU"), Clocks(1410, 1593), [], None
    for step in range(400):
        now_s, core_mhz = step / 40, settings[step // 26 % 2]
        faults.append(readback.answered(now_s, now_s, core_mhz and Clocks(core_mhz, 1593), is_shared=False))
        before = core_mhz if step % 26 == 20 else before  # half a second late
        readback.sampled(now_s, Sample((follows and before) or 1410, 1593, 100), stock)
    assert any(faults) != follows


def test_the_first_lower_clock_gets_its_time_however_late_it_comes():
    readback, stock = Readback("GPU"), Clocks(1410, 1593)
    for step in range(200):
        now_s = step / 40
        assert not readback.answered(now_s, now_s, stock if now_s < 3 else Clocks(900, 1593), is_shared=False)
        readback.sampled(now_s, Sample(1410 if now_s < 3.5 else 900, 1593, 100), stock)
