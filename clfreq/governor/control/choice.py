"""Rules that several controllers, and the report, have in common."""

from __future__ import annotations

from clfreq.core.clocks import Clocks
from clfreq.core.settings import Settings
from clfreq.governor.control import tuning
from clfreq.governor.measure.clock_space import STOCK
from clfreq.governor.measure.meter import Meter
from clfreq.governor.measure.record import Record
from clfreq.governor.measure.savings import stock_power_w
from clfreq.model import pareto
from clfreq.model.curve import Curve


def with_host(curve: Curve, record: Record, host_w: float) -> Curve:
    return curve.with_host(host_w / stock_power_w(record)) if host_w else curve


def policy_choice(record: Record, curve: Curve, settings: Settings) -> Clocks:
    """By this curve alone: with no trial, and no time saved up."""
    if settings.clocks:
        return record.estimate.space.nearest_allowed(*settings.clocks)
    pair = pareto.choose(with_host(curve, record, settings.host_w), settings.policy, record.reachable())
    return STOCK if pair == curve.table.stock else pair


def nap_s(meter: Meter) -> float:
    """Waking is most of what the governor costs. Short kernels would wake it all the time, to say that they go on."""
    if not meter.workload or not meter.workload.is_phase or meter.timeline.is_settling:
        return 0.0
    return min(tuning.NAP_SHARE * meter.history.lasted_s(meter.workload), tuning.LONGEST_NAP_S)


def release_in_s(meter: Meter) -> float:
    """The idle time that is left until the lease is given back."""
    asked, patience_s = meter.timeline.asked, tuning.SHORTEST_IDLE_S
    if asked != STOCK and asked.core_mhz <= tuning.HIGH_CLOCK * meter.space.table.top.core_mhz:
        patience_s = tuning.IDLE_S
    elif asked != STOCK:  # in time for the GPU's rest, unless that would be in one of the program's usual gaps
        usual_s = tuning.USUAL_GAP * meter.workload.record.longest_gap_s if meter.workload else 0
        in_time_s = tuning.IDLE_AT_HIGH_CLOCK_S - meter.timeline.switch_s
        patience_s = max(patience_s, in_time_s, min(usual_s, tuning.IDLE_AT_HIGH_CLOCK_S))
    return patience_s - meter.idle_s
