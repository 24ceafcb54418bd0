"""A job's bookkeeping and its dealings with the keeper, driven by the shim's messages in virtual time."""

import gc
import json
from collections import Counter
from unittest.mock import Mock

import pytest
import support
from replay import governed
from virtual import VirtualGpu
from virtual.synthetic import MEMORY, WORLD

from clfreq.core.clocks import Clocks
from clfreq.core.settings import VARIABLES
from clfreq.governor import kernels, process
from clfreq.governor.control.fixed import Fixed
from clfreq.governor.job import Job
from clfreq.governor.measure import speeds
from clfreq.governor.programs import Programs
from clfreq.governor.summary import summarise
from clfreq.wire import shim

SOURCE = json.dumps({"k": dict(MEMORY.shares)}).encode()
SLOW, FAST = Clocks(600, 1200), Clocks(1200, 1200)


class Stage:
    def __init__(self):
        self.gpu = VirtualGpu(WORLD, 0.005)
        self.machine = governed.VirtualMachine(self.gpu, False, governed.Profiles({}, {}))
        self.job = Job(self.machine, Programs(self.machine), {})

    def wait(self, seconds):
        gpu, until_s = self.gpu, self.gpu.now_s + seconds
        while True:
            self.machine.collect()
            self.job.collect_analyses()
            self.job.turn()
            if gpu.now_s >= until_s:
                return
            gpu.pass_time(max(gpu.now_s, min(until_s, gpu.due_s, self.job.due_s, self.machine.due_s)), 100, 0, 0)
            gpu.attend()

    def report(self):
        return summarise(self.job, self.gpu.now_s)


class Child:
    """A process and its shim."""

    def __init__(self, stage, **variables):
        self.counts, self.answers = [], []
        self._stage, self._began_ns = stage, {}
        self._settings = tuple(variables.get(name, "") for name in VARIABLES)
        self._process = stage.job.join(100, self)
        self.tell(shim.Configure(self._settings))
        self.tell(shim.Device(1, "device", 0))
        self.tell(shim.Build(1, 1, bytes=len(SOURCE)), SOURCE)

    def send(self, answer, rest=""):
        self.answers.append((answer, rest))

    def tell(self, message, following=b""):
        self._stage.job.handle(self._process, message, following)

    def slot(self, name="k", items=1024):
        self.tell(shim.Slot(len(self.counts), 1, 1, name, self._settings, (items,)))
        self.counts.append(0)
        return len(self.counts) - 1

    def begin(self, slot, queue=1, ticket=0):
        self._began_ns[queue] = round(1e9 * self._stage.gpu.now_s)
        self.tell(shim.Start(slot, queue, self._began_ns[queue], ticket))

    def launch(self, slot, seconds, queue=1):
        self.begin(slot, queue)
        self._stage.wait(seconds)
        self.counts[slot] += 1
        began_ns = self._began_ns[queue]
        self.tell(shim.End(slot, queue, began_ns, began_ns, round(1e9 * self._stage.gpu.now_s)))

    def end(self):
        self._stage.job.remove(self._process)


@pytest.fixture
def stage():
    return Stage()


def census():
    """How many objects of each of clfreq's classes are alive."""
    gc.collect()
    kinds = map(type, gc.get_objects())
    return Counter(kind.__name__ for kind in kinds if str(kind.__module__).startswith("clfreq."))


@support.SLOW
def test_thousands_of_processes_leave_only_their_totals(stage, monkeypatch):
    monkeypatch.setattr(speeds, "MAX_LAUNCHES", 32)
    monkeypatch.setattr(speeds, "LONGEST_REWEIGHING_S", 0.1)

    def come_and_go(processes):
        for number in range(processes):
            child = Child(stage, CLFREQ_CLOCKS="600")
            for items in (1024, 1024 + number):
                child.launch(child.slot(items=items), 0.002)
            child.end()
        stage.wait(2)
        return census()

    before = come_and_go(500)
    grown = come_and_go(1500) - before
    assert max(grown.values(), default=0) < 750, grown
    (gpu,) = stage.job.gpus.values()
    assert not (stage.job.processes or stage.job.slots or stage.job.deferred or gpu.loop.meter.launches)
    assert stage.gpu.asked is None
    (kernel,) = stage.report()["kernels"]
    assert kernel["launches"] == kernel["measured"]["timed_launches"] == 4000
    assert kernel["measured"]["time_ms"] == pytest.approx(2, rel=0.01)


def test_beyond_the_limit_kernels_are_added_up_as_one(stage, monkeypatch):
    monkeypatch.setattr(kernels, "MAX_KERNELS", 100)
    for number in range(20):
        child = Child(stage)
        for name in range(100):
            child.launch(child.slot(f"k{number}_{name}"), 0.001)
        child.end()
    stage.wait(2)
    found = {kernel["name"]: kernel for kernel in stage.report()["kernels"]}
    assert len(found) == 101 and found[kernels.OTHERS]["launches"] == 1900
    assert found[kernels.OTHERS]["measured"]["time_ms"] == pytest.approx(1, rel=0.01)


@pytest.mark.parametrize(
    "cautious",
    [{"CLFREQ_MODE": "observe"}, {"CLFREQ_MAX_SLOWDOWN": "0"}, {"CLFREQ_CLOCKS": "1200"}],
    ids=["observing", "a limit", "higher clocks"],
)
def test_the_more_cautious_settings_hold_only_while_their_process_is_busy(stage, cautious):
    bold, other = Child(stage, CLFREQ_CLOCKS="600"), Child(stage, **cautious)
    slot, others_slot = bold.slot(), other.slot()
    bold.launch(slot, 0.5)
    assert stage.gpu.asked == SLOW
    for _ in range(10):
        other.launch(others_slot, 0.01)
        bold.launch(slot, 0.2)
        assert stage.gpu.asked != SLOW
    for _ in range(10):
        bold.launch(slot, 0.2)
    assert stage.gpu.asked == SLOW
    assert stage.report()["mode"] == "control"


def test_a_process_is_busy_while_any_of_its_queues_is(stage):
    bold, cautious = Child(stage, CLFREQ_CLOCKS="600"), Child(stage, CLFREQ_CLOCKS="1200")
    cautious.begin(cautious.slot(), queue=1)
    cautious.launch(cautious.slot(), 0.01, queue=2)
    slot = bold.slot()
    for _ in range(20):
        bold.launch(slot, 0.2)
    assert stage.gpu.asked == FAST


def test_no_lease_is_taken_after_a_failure(stage):
    child = Child(stage, CLFREQ_CLOCKS="600")
    slot = child.slot()
    stage.wait(1)
    (gpu,) = stage.job.gpus.values()
    gpu.fail("told to stop")
    child.launch(slot, 0.5)
    assert stage.gpu.asked is None and not stage.gpu.history[1:]


def test_a_keeper_that_is_slower_than_the_renewals_still_opens_the_gates(stage, monkeypatch):
    monkeypatch.setattr(governed, "ERRAND_S", 1.0)
    child = Child(stage, CLFREQ_CLOCKS="600", CLFREQ_SWITCH="launch")
    child.begin(child.slot(), ticket=1)
    stage.wait(5)
    child.tell(shim.Sync(2))
    stage.wait(1)
    assert child.answers == [(shim.Answer.GO, 1), (shim.Answer.GO, 2)] and stage.gpu.asked == SLOW


def test_the_time_taken_to_decide_is_no_part_of_a_switch(stage, monkeypatch):
    step = Fixed.step

    def slow_step(*arguments):
        stage.gpu.pass_time(stage.gpu.now_s + 0.1, 100, 0, 0)
        monkeypatch.undo()
        return step(*arguments)

    child = Child(stage, CLFREQ_CLOCKS="600")
    stage.wait(1)
    monkeypatch.setattr(Fixed, "step", slow_step)
    (gpu,) = stage.job.gpus.values()
    gpu.loop.meter.timeline.switched = switched = Mock(wraps=gpu.loop.meter.timeline.switched)
    child.launch(child.slot(), 1)
    asked_s, done_s, setting = switched.call_args_list[0].args
    assert setting == SLOW and done_s - asked_s < 0.01


def test_a_strict_process_waits_for_its_own_proof(stage, monkeypatch):
    monkeypatch.setattr(governed, "ERRAND_S", 1.0)
    Child(stage)
    stage.wait(0.5)
    strict = Child(stage, CLFREQ_STRICT="1")
    strict.tell(shim.Analysed(1))
    stage.wait(0.8)  # the keeper has answered the first process
    assert not strict.answers
    stage.wait(0.5)
    assert strict.answers == [(shim.Answer.GO, 1)]


def test_a_limit_on_the_gpu_outlasts_a_smaller_one_on_the_wall(stage):
    children = Child(stage, CLFREQ_MAX_SLOWDOWN="0.03"), Child(stage, CLFREQ_LIMIT_ON="gpu")
    for child in children:
        child.launch(child.slot(), 0.1)
    (gpu,) = stage.job.gpus.values()
    assert (gpu.settings.policy.cap, gpu.settings.limit_on) == (0.03, "gpu")


def test_a_process_that_builds_without_end_keeps_its_latest_programs_and_those_that_it_launched(stage, monkeypatch):
    monkeypatch.setattr(process, "MAX_UNUSED_PROGRAMS", 10)
    before, child = census()["Program"], Child(stage)
    child.launch(child.slot(), 0.01)
    for number in range(2, 200):
        child.tell(shim.Build(number, 1, bytes=len(SOURCE)), SOURCE)
    stage.wait(1)
    assert census()["Program"] - before == 11
    child.launch(child.slot(items=64), 0.01)
    assert [(kernel["launches"], kernel["analysed"]) for kernel in stage.report()["kernels"]] == [(2, True)]
