"""Rules of the budget and of trials that a whole run shows only by rare chance."""

from unittest.mock import Mock

import numpy as np
import pytest

from clfreq.core.clocks import Clocks, ClockTable
from clfreq.governor.control.budget import Budget
from clfreq.governor.control.candidates import Candidates, Plan
from clfreq.governor.control.decision import Reason
from clfreq.governor.control.experiments import Experiments, PlanHistory
from clfreq.governor.control.turns import Feedback, Turn
from clfreq.governor.measure.clock_space import STOCK, ClockSpace
from clfreq.governor.measure.ledger import Worked
from clfreq.governor.measure.meter import Meter
from clfreq.governor.measure.power import SteppingCounter
from clfreq.governor.measure.timeline import Timeline

TABLE = ClockTable.of("Made up", "volta", {877: [700, 1400]})
SPACE = ClockSpace(TABLE, Mock(), TABLE.stock)
LOW = Clocks(700, 877)


@pytest.mark.parametrize(("is_coupled", "earned_s"), [(False, 1.66), (True, 0.5)])
def test_a_rank_saves_up_no_time_by_outrunning_stock(is_coupled, earned_s):
    budget = Budget(Meter(SPACE, SteppingCounter()), 0.05, on_gpu_alone=False, is_coupled=is_coupled)
    record = Mock(stock=LOW, measured={}, longest_times=lambda _: np.array([1, 0.9]))
    budget.book([Worked(record, TABLE.top, 10.0)])
    assert budget.in_hand_s(10.0) == pytest.approx(earned_s, abs=0.01)


def unfinished_trial(asked, affordable_s):
    """Of the low clock, which looks as good as stock, with a switch that has not been timed."""
    ones, timeline = np.ones(3), Timeline()
    timeline.switched(0.0, 0.0, asked)
    lead = Mock(record=Mock(spent={}, has_measured=lambda *_: False))
    candidates = Candidates(SPACE, ones, 0 * ones, 0 * ones, 0, ones, ones / 10, ones > 0, affordable_s * ones, ones, 0)
    turn, history = Turn({lead: 1.0}, feedback=Feedback.PROMPT), PlanHistory(Plan(LOW, Reason.TRYING))
    return Experiments(turn, candidates, candidates.stock, history, timeline, Mock(), False).unfinished()


def test_a_trial_that_a_pause_has_cut_off_goes_on_only_if_it_can_afford_its_switches():
    assert unfinished_trial(LOW, affordable_s=0.1)
    assert not unfinished_trial(STOCK, affordable_s=0.1)
    assert unfinished_trial(STOCK, affordable_s=0.5)
