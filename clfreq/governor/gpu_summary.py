"""A GPU's entry in the report: what it used, and what was saved or could be."""

from __future__ import annotations

import math

from clfreq.core.policy import POLICIES, Policy
from clfreq.governor.control.budget import limit_of
from clfreq.governor.governed_gpu import GovernedGpu
from clfreq.governor.measure.clock_space import STOCK
from clfreq.governor.measure.ledger import IDLE_SHARE
from clfreq.governor.measure.record import Record
from clfreq.governor.measure.savings import stock_power_w
from clfreq.governor.measure.workload import Workload
from clfreq.model.forecast import DRAWS, Goal, Part, forecast
from clfreq.model.pareto import TIME_EXPONENT
from clfreq.reports import symbols
from clfreq.reports.words import Entry, no_saving

MOSTLY = 0.75  # of the time away from stock; the saving rests on measurements if the kernels that took it have some
PACED_BELOW = 0.85  # of the time in kernels; the rest may be errors of timing
MOST_PARTS = 32  # of a forecast; the others are taken to be like them


def _share_saved(workloads: list[Workload], saved_j: float, doubt_j: float, slowdown: float) -> Entry:
    """Of the kernels' energy, on a GPU whose power is only assumed. Joules would be made up, but that cancels here."""
    stock_j = sum(one.busy_s * stock_power_w(one.record) for one in workloads) / (1 + slowdown) or math.inf
    share, doubt = saved_j / stock_j, doubt_j / stock_j
    return {"share": share, "interval": [share - doubt, share + doubt], "basis": "predicted"}


def _savings(gpu: GovernedGpu) -> Entry:
    if not gpu.is_trusted or _is_only_observed(gpu):
        return no_saving()
    saved_j, doubt_j, slowdown, compared = gpu.loop.meter.savings.totals()
    if not gpu.recorder.energy.has_readings:
        saving = _share_saved(gpu.loop.meter.workloads, saved_j, doubt_j, slowdown)
        return {**no_saving(), "slowdown": slowdown, "savings_basis": "predicted", "saving": saving}
    return {
        "saved_j": saved_j,
        "saved_interval_j": [saved_j - doubt_j, saved_j + doubt_j],
        "slowdown": slowdown,
        "savings_basis": "measured" if compared >= MOSTLY else "predicted",
    }


def _is_only_observed(gpu: GovernedGpu) -> bool:
    """By the user's wish, or for want of permission."""
    return not gpu.loop.meter.timeline.switches and (gpu.settings.mode == "observe" or not gpu.is_controlled)


def _duty(record: Record) -> float:
    """Only launches that the driver times show that a queue which never runs dry still waits for the host."""
    shares = record.shares()
    each_s = sum(one.launches * one.launch.duration_s for one in shares) / sum(one.launches for one in shares)
    duty = each_s * (record.launches_per_s(STOCK) or 0)
    return duty if shares[0].launch.is_exact and 0 < duty < PACED_BELOW else 1.0


def _part(workload: Workload, idle_w: float) -> Part:
    record, busy_w = workload.record, stock_power_w(workload.record)
    gaps_s = workload.busy_s * record.gaps_s / record.busy_s if record.busy_s else 0.0
    idle_w = min(idle_w or IDLE_SHARE * busy_w, busy_w)
    curve, is_known = record.estimate.with_draws(DRAWS), record.estimate.prior().basis != "extrapolated"
    return Part(curve, record.reachable(), workload.busy_s, gaps_s, busy_w, idle_w, _duty(record), is_known)


def _forecasts(gpu: GovernedGpu, used_j: float | None) -> Entry:
    """Under the job's own limit and host power. Without a reading of energy, the shares are of the working time's."""
    meter, settings = gpu.loop.meter, gpu.settings
    workloads = sorted((one for one in meter.workloads if one.busy_s > 0), key=lambda one: -one.busy_s)
    parts = [_part(workload, meter.idle_w) for workload in workloads[:MOST_PARTS]]
    if not parts:  # too brief to have been timed
        return {"forecast": {name: {"saving": 0.0, "interval": [0.0, 0.0], "slowdown": 0.0} for name in POLICIES}}
    covered = sum(part.busy_s for part in parts) / sum(workload.busy_s for workload in workloads)
    whole_j = max(covered * (used_j or 0), sum(part.energy_j for part in parts))
    forecasts = {}
    for name in POLICIES:
        limit = limit_of(Policy(name, settings.policy.max_slowdown))
        found = forecast(parts, Goal(limit, TIME_EXPONENT.get(name, 0), settings.host_w, settings.limit_on == "gpu"))
        interval = [found.least_j / whole_j, found.most_j / whole_j]
        forecasts[name] = {"saving": found.saved_j / whole_j, "interval": interval, "slowdown": found.slowdown}
    return {"forecast": forecasts}


def totals(gpu: GovernedGpu, now_s: float) -> Entry:
    """Those that add up over time."""
    energy: Entry = gpu.recorder.totals(now_s, gpu.is_lost)  # first: the last readings may shake the trust in the rest
    forecasts = _forecasts(gpu, energy["energy_j"]) if gpu.is_trusted and _is_only_observed(gpu) else {}
    return {"switches": gpu.loop.meter.timeline.switches, **energy, **_savings(gpu), **forecasts}


def entry(gpu: GovernedGpu, now_s: float) -> Entry:
    recorder, meter, so_far = gpu.recorder, gpu.loop.meter, totals(gpu, now_s)
    labels = {who: symbols.readable(who.label) for who in {point.workload for point in recorder.points} if who}
    return {
        "uuid": gpu.gpu.uuid,
        "name": gpu.gpu.name,
        "vendor": gpu.gpu.vendor,
        "simulated": gpu.gpu.simulated,
        "controlled": gpu.is_controlled,
        "why_not": gpu.failure or gpu.standing_down or (None if gpu.is_controlled else gpu.refusal),
        "restored": gpu.is_restored,
        "matched_by": gpu.matched_by,
        "stock": meter.space.stock._asdict(),
        "switch_ms": 1e3 * meter.timeline.switch_s if meter.timeline.switches else None,
        **so_far,
        "timeline": [[round(at_s, 3), *sample, labels[who] if who else None] for at_s, sample, who in recorder.points],
    }


def sensor_note(gpu: GovernedGpu) -> str | None:
    name, covers = gpu.gpu.name, gpu.gpu.capabilities.power_covers
    if not gpu.recorder.energy.has_readings:
        return f"the energy of {name} is unknown: it shows no power, so the model alone says what saves energy"
    return covers and f"the energy of {name} is that of {covers}"
