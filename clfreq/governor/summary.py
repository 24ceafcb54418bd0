"""The report of a job so far. docs/reports.md describes its keys."""

from __future__ import annotations

import contextlib
import math
import socket
import time
from collections.abc import Callable
from functools import cache, partial

from clfreq import __version__
from clfreq.core.clocks import Clocks
from clfreq.core.errors import ControlError
from clfreq.core.settings import Settings
from clfreq.governor.card import STOCK
from clfreq.governor.job import Job
from clfreq.governor.kinds import Kind
from clfreq.governor.planner import MEASURING, TRYING
from clfreq.governor.slots import Slot
from clfreq.governor.station import Station
from clfreq.governor.subject import Subject, blend
from clfreq.model import pareto
from clfreq.model.curve import INTERVAL_90, Curve
from clfreq.reports import FORMAT
from clfreq.reports.words import TOO_BRIEF, Entry
from clfreq.system import ranks

Decide = Callable[[Subject, Station, Settings], Entry]
CURVE_POINTS, KERNELS_WITH_CURVES = 48, 100
MOSTLY = 0.75  # of the time away from stock; the saving rests on measurements if the kernels that took it have some


def _subjects(station: Station) -> list[Subject]:
    auto = station.auto
    return [s for s in (*station.each.kernels.values(), *auto.kernels.values(), *auto.phases.known) if s.spent]


def _label(subject: Subject) -> str:
    names = list(dict.fromkeys(kind.name for kind in sorted(subject.mix, key=subject.mix.__getitem__, reverse=True)))
    return " + ".join(names[:3]) + (f" + {len(names) - 3} more" if len(names) > 3 else "")


def _choice(subject: Subject, station: Station, settings: Settings) -> tuple[Clocks, str]:
    """What the governor settled on, or else what it would choose now, and why that is not in force."""
    has_moved = any(setting != STOCK for setting in subject.spent)
    if not (has_moved or subject.cells.keys() - {STOCK} or settings.clocks or any(map(_is_analysed, subject.mix))):
        return STOCK, "not analysed"
    if not has_moved and not _is_controlled(station):
        return subject.best(settings), "not controlled" if settings.mode == "control" else "observing only"
    if subject.reason not in (MEASURING, TRYING):
        return subject.target, subject.reason
    if settings.clocks:
        return subject.best(settings), "CLFREQ_CLOCKS"
    return subject.best(settings), "still learning" if has_moved else TOO_BRIEF


def _is_analysed(kind: Kind) -> bool:
    return bool(kind.evidence.shares)


def _is_controlled(station: Station) -> bool:
    return station.is_open and not station.failure and not station.standing_down


def _measured(subject: Subject, setting: Clocks) -> Entry:
    cell, stock = subject.cells.get(setting), subject.cells.get(STOCK)
    if not cell:
        return {}
    figures: Entry = {"core_mhz": cell.reached_mhz and round(cell.reached_mhz)}
    if stock and subject.has_measured(STOCK) and subject.has_measured(setting):
        figures |= {"speedup": 1 / cell.ratio if setting != STOCK else 1.0, "power_w": cell.power_w}
        figures["energy"] = (
            cell.power_w / stock.power_w / figures["speedup"] if cell.power_w and stock.power_w else None
        )
    return {name: value for name, value in figures.items() if value is not None}


def _points(curve: Curve, chosen: int) -> list[list[float]]:
    front, count = pareto.front(curve), len(curve.table.pairs)
    on_front = front.nonzero()[0].tolist()
    kept = {
        chosen,
        *range(0, count, -(-2 * count // CURVE_POINTS)),
        *on_front[:: -(-2 * len(on_front) // CURVE_POINTS)],
    }
    return [
        [*curve.table.pairs[i], round(float(curve.speedup[i]), 4), round(float(curve.energy[i]), 4), int(front[i])]
        for i in sorted(kept)
    ]


def _decision(subject: Subject, station: Station, settings: Settings, with_curve: bool) -> Entry:
    setting, reason = _choice(subject, station, settings)
    chosen, curve = subject.index(setting), subject.curve(settings.host_w)
    is_refined = curve.basis == "measured"
    prior = subject.card.predict(blend(subject.mix)[0], subject.stock, settings.host_w) if is_refined else curve
    energy, spread = float(curve.energy[chosen]), math.exp(INTERVAL_90 * float(curve.energy_sd[chosen]))
    measured = _measured(subject, setting)
    return {
        "choice": curve.table.pairs[chosen]._asdict(),
        "stock": subject.stock._asdict(),
        "reason": reason + (", remembered" if subject.remembered else ""),
        "predicted": {
            "speedup": float(prior.speedup[chosen]),
            "energy": float(prior.energy[chosen]),
            "basis": prior.basis,
        },
        "measured": measured or None,
        "saving": {
            "share": 1 - energy,
            "interval": [1 - energy * spread, 1 - energy / spread],
            "basis": "measured" if "energy" in measured else "predicted",
        },
        "curve": _points(curve, chosen) if with_curve else None,
    }


def _kernel(slots: list[Slot], homes: dict[Kind, Subject], phases: list[Subject], decide: Decide) -> Entry:
    main = max(reversed(slots), key=lambda slot: (slot.station is not None, _busy_s(slot), slot.launches))
    program, kernel = main.program, main.program.kernel(main.name)
    entry: Entry = {
        "name": main.name,
        "program": program.digest[:12],
        "launches": sum(slot.launches for slot in slots),
        "analysed": kernel is not None,
        "features": kernel.shares if kernel else None,
        "error": program.error,
        "gpu": main.station.gpu.uuid if main.station else None,
        "phase": None,
        **dict.fromkeys(("choice", "stock", "predicted", "measured", "saving", "curve")),
        "reason": "no GPU",
    }
    if station := main.station:
        kind, settings = main.launch(station).kind, main.settings
        subject = (
            homes.get(kind) or station.auto.kernels.get(kind) or Subject(station.card, {kind: 1.0}, is_phase=False)
        )
        if settings.switch == "launch" and not subject.spent:
            subject = station.each.choose(kind, settings)
        entry |= decide(subject, station, settings)
        entry["phase"] = phases.index(subject) if subject.is_phase else None
    timed = sum(slot.timed for slot in slots)
    if total_s := sum(map(_busy_s, slots)):
        times = {"time_ms": 1e3 * total_s / (entry["launches"] or 1), "timed_launches": timed}
        entry["measured"] = {**times, **(entry["measured"] or {})}
    return entry


def _busy_s(slot: Slot) -> float:
    return slot.launches * slot.mean_s


def _savings(station: Station, totals: Entry) -> Entry:
    """Against a run at stock that did not take place, so these are estimates even where they rest on measurements."""
    saved_j = doubt_j = away_s = compared_s = 0.0
    lost_s = station.auto.ledger.lost_s
    mean_w = (totals["energy_j"] or 0) / max(totals["time_s"], 1e-9)
    outside_ledger = set(station.each.kernels.values())
    for subject in _subjects(station):
        was_compared = any("energy" in _measured(subject, setting) for setting in subject.cells.keys() - {STOCK})
        for setting in subject.spent.keys() - {STOCK}:
            curve, i, spent_s = subject.curve(0), subject.index(setting), subject.spent[setting]
            used_j = spent_s * ((subject.has_measured(setting) and subject.cells[setting].power_w) or mean_w)
            at_stock_j = used_j / float(curve.energy[i])
            saved_j += at_stock_j - used_j
            doubt_j += at_stock_j * INTERVAL_90 * float(curve.energy_sd[i])
            lost_s += spent_s * (1 - float(curve.speedup[i])) * (subject in outside_ledger)
            away_s += spent_s
            compared_s += spent_s * was_compared
    return {
        "saved_j": saved_j,
        "saved_interval_j": [saved_j - doubt_j, saved_j + doubt_j],
        "slowdown": lost_s / max(totals["time_s"] - lost_s, 1e-9),
        "savings_basis": "measured" if compared_s >= MOSTLY * away_s else "predicted",
    }


def _gpu(station: Station) -> Entry:
    recorder = station.recorder
    with contextlib.suppress(ControlError):
        recorder.sample(time.monotonic(), None)
        recorder.read_energy_j()
    totals: Entry = recorder.totals()
    labels: dict[object, str] = {
        who: _label(who) for who in {p[2] for p in recorder.points} if isinstance(who, Subject)
    }
    return {
        "uuid": station.gpu.uuid,
        "name": station.gpu.name,
        "simulated": station.gpu.simulated,
        "controlled": _is_controlled(station),
        "why_not": station.failure or station.standing_down,
        "matched_by": station.matched_by,
        "stock": station.card.stock._asdict(),
        "switches": station.switches,
        "switch_ms": 1e3 * station.auto.timeline.switch_s if station.switches else None,
        **totals,
        **_savings(station, totals),
        "timeline": [[round(at_s, 3), *sample, labels.get(who)] for at_s, sample, who in recorder.points],
    }


def summarise(job: Job, pid: int) -> Entry:
    for tap in job.taps:
        tap.count_launches()
    homes: dict[Kind, Subject] = {}  # where each kind spent most of its time
    phases: list[tuple[Station, Subject]] = []
    for station in job.stations.values():
        station.auto.phases.flush()
        subjects = _subjects(station)
        shares = [(sum(s.spent.values()) * s.mix[k] / sum(s.mix.values()), k, s) for s in subjects for k in s.mix]
        homes |= {kind: subject for _, kind, subject in sorted(shares, key=lambda share: share[0])}
        phases += [(station, subject) for subject in subjects if subject.is_phase]
    groups: dict[tuple[str, str], list[Slot]] = {}
    for slot in job.slots:
        if slot.launches:
            groups.setdefault((slot.program.digest, slot.name), []).append(slot)
    busiest = set(sorted(groups, key=lambda key: -sum(map(_busy_s, groups[key])))[:KERNELS_WITH_CURVES])
    settings, numbered = job.settings, [phase for _, phase in phases]
    # Cached, since all the kernels of a phase share its decision.
    with_curve, without_curve = (cache(partial(_decision, with_curve=wanted)) for wanted in (True, False))
    return {
        "format": FORMAT,
        "clfreq": __version__,
        "policy": settings.policy.name,
        "max_slowdown": settings.policy.cap,
        "mode": settings.mode,
        "switch": settings.switch,
        "ranks": [{"rank": ranks.rank(), "host": socket.gethostname(), "pid": pid, "job": ranks.job()}],
        "switches": sum(station.switches for station in job.stations.values()),
        "gpus": [_gpu(station) for station in job.stations.values()],
        "kernels": [
            _kernel(slots, homes, numbered, with_curve if key in busiest else without_curve)
            for key, slots in groups.items()
        ],
        "phases": [
            {
                "name": _label(phase),
                "gpu": station.gpu.uuid,
                "time_s": sum(phase.spent.values()),
                **without_curve(phase, station, station.auto.settings),
            }
            for station, phase in phases
        ],
        "notes": job.notes,
    }
