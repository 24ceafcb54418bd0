"""Parts of the meter on made-up readings: speeds at several settings, and which setting was in force when."""

import pytest

from clfreq.core.clocks import Clocks, ClockTable
from clfreq.governor.measure.clock_space import STOCK
from clfreq.governor.measure.comparison import Comparer, Signal, Spent
from clfreq.governor.measure.launches import Kind, Launch
from clfreq.governor.measure.queues import Span, Stretch
from clfreq.governor.measure.rates import Rates, Reading
from clfreq.governor.measure.speeds import LAUNCH_NOISE, PROGRESS_NOISE, Speeds
from clfreq.governor.measure.timeline import Timeline
from clfreq.model.evidence import Evidence

HIGH, MIDDLE, LOW = Clocks(1400, 877), Clocks(1200, 877), Clocks(1000, 877)


class Reader:
    def __init__(self):
        self.rates, self.now_s = Rates(LAUNCH_NOISE, 32), 0.0

    def read(self, setting, rate, times=1):
        """Returns the greatest step."""
        steps = []
        for _ in range(times):
            self.now_s += 0.1
            steps.append(self.rates.observe(Reading({setting: 1}, rate, 0.1, self.now_s)))
        return max(steps, key=abs)

    def time(self, setting):
        ratio = self.rates.ratio({STOCK: 1}, {setting: 1})
        return ratio and ratio.value


def test_a_new_setting_does_not_clear_an_odd_reading_at_stock():
    reader = Reader()
    for setting, rate in ((STOCK, 1.0), (MIDDLE, 0.95), (STOCK, 1.0)):
        reader.read(setting, rate, 5)
    assert not reader.read(STOCK, 1.1) and not reader.read(LOW, 0.9, 5)
    assert reader.rates.suspect.main == STOCK
    assert reader.read(STOCK, 1.1) == pytest.approx(0.1, abs=0.01)


def test_an_odd_reading_is_judged_although_a_new_setting_has_a_part_in_the_next():
    reader = Reader()
    reader.read(STOCK, 1.0, 10)
    reader.read(LOW, 0.9, 5)
    reader.read(STOCK, 0.8)
    assert reader.rates.suspect.main == STOCK
    reader.rates.observe(Reading({STOCK: 0.9, LOW: 0.1}, 0.99, 0.1, reader.now_s + 0.1))
    assert reader.rates.suspect is None


def test_stock_that_is_quicker_on_its_second_visit_was_still_warming_up():
    reader = Reader()
    for setting, rate in ((STOCK, 0.96), (LOW, 0.9), (STOCK, 1.0)):
        reader.read(setting, rate, 3)
    assert reader.time(LOW) == pytest.approx(1 / 0.9, abs=0.005)


def test_a_settings_odd_first_readings_spoil_no_ratio():
    """As when the GPU works off a backlog, and so outruns the host for a while."""
    reader = Reader()
    for setting, rate, times in ((STOCK, 1.0, 10), (MIDDLE, 0.95, 5), (STOCK, 1.0, 3), (HIGH, 1.3, 3), (HIGH, 1.0, 5)):
        reader.read(setting, rate, times)
    reader.read(LOW, 0.8, 10)
    assert reader.rates.ratio({STOCK: 1}, {LOW: 1}).error > 0.04
    reader.read(STOCK, 1.0, 3)
    assert [reader.time(one) for one in (HIGH, MIDDLE, LOW)] == pytest.approx([1, 1 / 0.95, 1.25], abs=0.01)


def under_a_power_cap(clocks):
    """Its kernels reach the high clock and the low one by turns. Returns when the low one is taken to be set."""
    timeline = Timeline()
    for i, reached in enumerate(clocks):
        timeline.sampled(0.05 * i, reached)
    timeline.switched(1.0, 1.0, LOW)
    for i in range(1, 100):
        timeline.sampled(1 + 0.01 * i, HIGH if i < 20 and i % 2 else LOW)
    return timeline.changed_s - 1


@pytest.mark.parametrize("clocks", [(HIGH, LOW, HIGH), (LOW, HIGH, LOW)])
def test_a_clock_that_a_power_cap_gives_anyway_does_not_time_a_switch(clocks):
    assert 0.2 <= under_a_power_cap(clocks) < 0.32


def test_a_mixture_of_two_new_settings_measures_neither():
    rates = Rates(LAUNCH_NOISE, 32)
    rates.observe(Reading({STOCK: 0.6, LOW: 0.4}, 0.9, 2.0, 2.0))
    assert max(rates.seconds.values()) < 0.05
    rates.observe(Reading({STOCK: 1}, 1.0, 2.0, 4.0))
    rates.observe(Reading({STOCK: 0.6, LOW: 0.4}, 0.9, 2.0, 6.0))
    assert rates.seconds[LOW] > 0.2


@pytest.mark.parametrize("sliver", [0.001, 0.01, 0.05])
def test_a_setting_that_only_a_sliver_has_shown_may_have_any_speed(sliver):
    reader = Reader()
    reader.read(STOCK, 1.0, 40)
    reader.read(LOW, 0.45, 3)
    reader.now_s += 0.1
    reader.rates.observe(Reading({LOW: 1 - sliver, MIDDLE: sliver}, 0.45 + 0.1 * sliver, 0.1, reader.now_s))
    assert reader.read(MIDDLE, 1.0, 5) == 0
    assert reader.time(MIDDLE) == pytest.approx(1, abs=0.02)


def test_a_request_that_was_overtaken_does_not_pass_for_the_next():
    timeline = Timeline()
    timeline.sampled(0.0, HIGH)
    timeline.switched(1.0, 1.0, MIDDLE)
    timeline.sampled(1.05, MIDDLE)
    timeline.switched(2.0, 2.0, LOW)
    timeline.switched(2.0, 2.0, STOCK)
    timeline.sampled(2.05, LOW)
    assert timeline.is_settling
    timeline.sampled(2.1, HIGH)
    assert timeline.in_force == STOCK


def launch(name, size=1.0, kind=None):
    return Launch(kind or Kind(name, name, Evidence(), None, False), size, Evidence())


class Bench:
    """Feeds one workload's speeds, on a GPU that switches at once."""

    def __init__(self):
        self.timeline, self.now_s, self.spent = Timeline(), 0.0, {}
        self.speeds = Speeds(self.timeline)

    def switch(self, setting, at_s=None):
        at_s = self.now_s if at_s is None else at_s
        self.timeline.switched(at_s, at_s, setting)
        self.timeline.sampled(at_s, None)

    def run(self, counts, seconds=0.125, gap_s=0.0):
        """Each launch, with its count, has a queue of its own."""
        start_s, end_s = self.now_s, self.now_s + seconds
        given_s = seconds * (1 - 1 / len(counts))
        stretches = [
            Stretch((0, queue), start_s, end_s, [count], is_run=True, given_s=given_s)
            for queue, count in enumerate(counts.items())
        ]
        for stretch in stretches:
            stretch.share_out()
        self.speeds.add(Span(start_s, end_s, seconds, stretches))
        spent = self.spent.setdefault(self.timeline.in_force, Spent())
        spent.busy_s, spent.gaps_s, self.now_s = spent.busy_s + seconds, spent.gaps_s + gap_s, end_s + gap_s

    def compare(self, setting, awake_share=0.0):
        table, watts = ClockTable.of("Made up", "volta", {877: [1000, 1200, 1400]}), Rates(LAUNCH_NOISE, 32)
        return Comparer(self, self.speeds, self.spent, 3, watts, table, awake_share, 0.0, False).compare(setting)


def test_a_queue_counts_by_its_time_whatever_its_unit_of_work():
    bench, slow, quick = Bench(), launch("slow"), launch("quick")
    bench.run({slow: 10, quick: 100})
    bench.speeds.progress[0, 0].scale = 0.01  # as when its first launches were mistimed
    bench.speeds.interrupt()
    for setting, counts in 3 * ((STOCK, {slow: 10, quick: 100}), (LOW, {slow: 5, quick: 90})):
        bench.switch(setting)
        for _ in range(8):
            bench.run(counts)
    assert bench.compare(LOW).wall_time.value == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize(("hidden_s", "signal"), [(0.005, Signal.LAUNCHES), (0.025, Signal.PROGRESS)])
def test_progress_excuses_slower_launches_only_beyond_all_doubt(hidden_s, signal):
    bench, kernel = Bench(), launch("kernel")
    for setting, seconds, gap_s in 3 * ((STOCK, 0.125, 0.05), (LOW, 0.15, 0.05 - hidden_s)):
        bench.switch(setting)
        for noise_s in 2 * (0.002, -0.002):
            bench.run({kernel: 1}, seconds, gap_s + noise_s)
    assert bench.compare(LOW, awake_share=0.4).signal is signal


def test_a_new_size_is_not_weighed_by_a_speed_that_is_barely_known():
    bench, first = Bench(), launch("kernel")
    for _ in range(5):
        bench.run({first: 1}, 0.4)
    for size, seconds in ((1.0, 0.412), (0.96, 0.384)):  # each ends just after a switch
        bench.switch(LOW, bench.now_s + seconds - 0.008)
        bench.run({(latest := launch("kernel", size, first.kind) if size < 1 else first): 1}, seconds)
        bench.switch(STOCK)
    assert bench.speeds.weights[latest].each_s == pytest.approx(0.384, rel=0.01)


def test_launches_compare_with_stock_through_a_setting_that_memory_utilisation_has_timed():
    bench, kernel = Bench(), launch("kernel")
    for setting, utilisation in ((STOCK, 0.55), (MIDDLE, 0.5)):
        bench.speeds.memory.observe(Reading({setting: 1}, utilisation, 0.2, 0.0))
    for setting, seconds in ((MIDDLE, 1.1), (LOW, 1.3)):
        bench.switch(setting)
        bench.run({kernel: 1}, seconds)
    assert bench.compare(LOW).wall_time.value == pytest.approx(1.3, rel=0.01)


def test_a_step_in_progress_that_comes_with_a_setting_is_that_settings():
    """Its first visit was too brief for a backlog to build up, and looked as fast as stock."""
    reader = Reader()
    reader.rates = Rates(PROGRESS_NOISE, 32)
    for setting, rate, times in ((STOCK, 1.0, 10), (LOW, 1.0, 1), (STOCK, 1.0, 10), (LOW, 0.86, 5)):
        reader.read(setting, rate, times)
    assert reader.time(LOW) == pytest.approx(1 / 0.86, abs=0.01)
