"""Speeds at several settings from readings of mixtures, and which setting was in force when."""

import pytest

from clfreq.core.clocks import Clocks
from clfreq.governor.measure.clock_space import STOCK
from clfreq.governor.measure.rates import Rates, Reading
from clfreq.governor.measure.speeds import LAUNCH_NOISE
from clfreq.governor.measure.timeline import Timeline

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
    reader.read(STOCK, 1.0, 10)
    assert not reader.read(STOCK, 1.1) and not reader.read(LOW, 0.9, 5)
    assert reader.rates.suspect.main == STOCK
    assert reader.read(STOCK, 1.1) == pytest.approx(0.1, abs=0.01)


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
