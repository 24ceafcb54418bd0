"""The report of a job so far. docs/reports.md describes its keys."""

from __future__ import annotations

import math
import socket
from collections.abc import Callable, Hashable
from functools import cache, partial

from clfreq import __version__
from clfreq.core.clocks import Clocks
from clfreq.core.settings import Settings
from clfreq.governor.control.choice import policy_choice, with_host
from clfreq.governor.control.decision import Reason
from clfreq.governor.governed_gpu import GovernedGpu
from clfreq.governor.job import Job
from clfreq.governor.kernels import KernelTotal
from clfreq.governor.measure.clock_space import STOCK
from clfreq.governor.measure.launches import Kind, Launch
from clfreq.governor.measure.record import Record
from clfreq.governor.measure.savings import COMPARED, stock_power_w
from clfreq.governor.measure.workload import Workload
from clfreq.model import pareto
from clfreq.model.curve import INTERVAL_90, Curve
from clfreq.reports import FORMAT, symbols
from clfreq.reports.words import Entry, no_saving
from clfreq.system import ranks

Decide = Callable[[Workload, GovernedGpu, Settings], Entry]
CURVE_POINTS, KERNELS_WITH_CURVES = 48, 100
MOST_PREDICTED = 500  # different kernels that have no workload; each costs about a millisecond
MOSTLY = 0.75  # of the time away from stock; the saving rests on measurements if the kernels that took it have some


def _choice(workload: Workload, gpu: GovernedGpu, settings: Settings) -> tuple[Clocks, Reason]:
    """What the governor held for the longest, or else what it would choose now, and why that is not in force."""
    record = workload.record
    if not (workload.away_s or record.comparisons or settings.clocks or workload.is_analysed):
        return STOCK, Reason.NOT_ANALYSED
    is_in_control = settings.mode == "control" and gpu.is_controlled
    if (is_in_control or workload.away_s) and (choices := gpu.loop.choices.get(workload)):
        spent_s = {setting: record.spent[setting].busy_s if setting in record.spent else 0 for setting in choices}
        longest = max(reversed(choices), key=spent_s.__getitem__)
        return longest, choices[longest]
    setting = policy_choice(record, record.estimate.curve(on_gpu_alone=settings.limit_on == "gpu"), settings)
    if not workload.away_s and not is_in_control:
        return setting, Reason.NOT_CONTROLLED if settings.mode == "control" else Reason.OBSERVING
    if settings.clocks:
        return setting, Reason.FIXED
    return setting, Reason.STILL_LEARNING if workload.away_s else Reason.TOO_BRIEF


def _measured(record: Record, setting: Clocks) -> Entry:
    figures: Entry = {}
    if setting in record.reached_mhz:
        figures["core_mhz"] = round(record.reached_mhz[setting])
    found, stock_w = record.comparisons.get(setting), record.stock_w
    if setting == STOCK and record.has_measured(STOCK):
        figures |= {"speedup": 1.0, "energy": 1.0, "power_w": stock_w.value} if stock_w else {"speedup": 1.0}
    elif found and found.wall_time.error < COMPARED:
        figures["speedup"] = (
            1 / (found.gpu_time if found.gpu_time and found.gpu_time.error < COMPARED else found.wall_time).value
        )
        if found.energy and found.energy.error < 2 * COMPARED and stock_w:
            power_w = stock_w.value * found.energy.value / found.wall_time.value
            figures |= {"energy": found.energy.value, "power_w": power_w}
    return figures


def _points(curve: Curve, chosen: int) -> list[list[float]]:
    """Half of them evenly over the table, and half along the Pareto set."""
    front, count = pareto.front(curve), len(curve.table.pairs)
    on_front = front.nonzero()[0].tolist()
    spread = range(0, count, math.ceil(2 * count / CURVE_POINTS))
    kept = {chosen, *spread, *on_front[:: math.ceil(2 * len(on_front) / CURVE_POINTS)]}
    return [
        [*curve.table.pairs[i], round(float(curve.speedup[i]), 4), round(float(curve.energy[i]), 4), int(front[i])]
        for i in sorted(kept)
    ]


def _decision(workload: Workload, gpu: GovernedGpu, settings: Settings, with_curve: bool) -> Entry:
    record, estimate = workload.record, workload.record.estimate
    if not gpu.is_trusted:
        unknown = dict.fromkeys(("choice", "predicted", "measured", "saving", "curve"))
        return {**unknown, "stock": estimate.stock._asdict(), "reason": "unknown: see the notes"}
    setting, reason = _choice(workload, gpu, settings)
    chosen = estimate.space.place(setting, estimate.stock)
    curve, prior = (with_host(one, record, settings.host_w) for one in (estimate.curve(), estimate.prior()))
    energy, spread = float(curve.energy[chosen]), math.exp(INTERVAL_90 * float(curve.energy_sd[chosen]))
    measured = _measured(record, setting)
    return {
        "choice": curve.table.pairs[chosen]._asdict(),
        "stock": estimate.stock._asdict(),
        "reason": reason.words(settings.policy.name) + (", remembered" if record.is_remembered else ""),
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


def _main_workloads(workloads: list[Workload]) -> dict[Kind, Workload]:
    """Where each kind spent most of its time."""
    most: dict[Kind, tuple[float, Workload]] = {}
    for workload in workloads:
        scale = workload.busy_s / sum(workload.mix.values())
        for kind, seconds in workload.mix.items():
            if kind not in most or seconds * scale > most[kind][0]:
                most[kind] = seconds * scale, workload
    return {kind: workload for kind, (_, workload) in most.items()}


class _Workloads:
    """Whose decision each kernel shows. Ask for the busiest kernels first."""

    def __init__(self, known: list[Workload]) -> None:
        self._main = _main_workloads(known)
        self._made: dict[Hashable, Workload] = {}

    def of(self, gpu: GovernedGpu, launch: Launch) -> Workload | None:
        """Launches that have had no time booked share a prediction if the model cannot tell them apart."""
        if workload := self._main.get(launch.kind):
            return workload
        evidence = launch.evidence
        alike = gpu, tuple((evidence.shares or {}).items()), evidence.fp64_share, evidence.work
        if alike not in self._made and len(self._made) < MOST_PREDICTED:
            self._made[alike] = gpu.loop.meter.on_its_own(launch)
        return self._made.get(alike)


def _kernel(
    total: KernelTotal, all_kernels_s: float, workloads: _Workloads, phases: dict[Workload, int], decide: Decide
) -> Entry:
    kernel, demangled = total.program.kernel(total.name), symbols.demangle(total.name)
    entry: Entry = {
        "name": demangled or total.name,
        "symbol": total.name if demangled else None,
        "api": total.api,
        "program": total.program.digest[:12],
        "launches": total.launches,
        "time_share": total.busy_s / (all_kernels_s or 1),
        "analysed": kernel is not None,
        "features": kernel.shares if kernel else None,
        "guessed_bounds": total.guessed_bounds,
        "error": total.program.error,
        "gpu": total.gpu.gpu.uuid if total.gpu else None,
        "phase": None,
        **dict.fromkeys(("choice", "stock", "predicted", "measured", "saving", "curve")),
        "reason": "no GPU",
    }
    if total.gpu and total.launch:
        if workload := workloads.of(total.gpu, total.launch):
            entry |= {**decide(workload, total.gpu, total.settings), "phase": phases.get(workload)}
        else:
            entry["reason"] = "among the least used, so not predicted"
    if total.busy_s:
        times = {"time_ms": 1e3 * total.busy_s / total.launches, "timed_launches": total.watched}
        entry["measured"] = {**times, **(entry["measured"] or {})}
    return entry


def _share_saved(gpu: GovernedGpu) -> Entry:
    """Of the kernels' energy, on a GPU whose power is only assumed. Joules would be made up, but that cancels here."""
    meter = gpu.loop.meter
    saved_j, doubt_j, slowdown, _ = meter.savings.totals()
    stock_j = sum(one.busy_s * stock_power_w(one.record) for one in meter.workloads) / (1 + slowdown) or math.inf
    share, doubt = saved_j / stock_j, doubt_j / stock_j
    return {"share": share, "interval": [share - doubt, share + doubt], "basis": "predicted"}


def _savings(gpu: GovernedGpu) -> Entry:
    if not gpu.is_trusted:
        return no_saving()
    saved_j, doubt_j, slowdown, compared = gpu.loop.meter.savings.totals()
    if not gpu.recorder.energy.has_readings:
        return {**no_saving(), "slowdown": slowdown, "savings_basis": "predicted", "saving": _share_saved(gpu)}
    return {
        "saved_j": saved_j,
        "saved_interval_j": [saved_j - doubt_j, saved_j + doubt_j],
        "slowdown": slowdown,
        "savings_basis": "measured" if compared >= MOSTLY else "predicted",
    }


def _gpu(gpu: GovernedGpu, now_s: float) -> Entry:
    recorder, meter = gpu.recorder, gpu.loop.meter
    energy = recorder.totals(now_s, gpu.is_lost)  # first, since the last readings may shake the trust in the rest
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
        "switches": meter.timeline.switches,
        "switch_ms": 1e3 * meter.timeline.switch_s if meter.timeline.switches else None,
        **energy,
        **_savings(gpu),
        "timeline": [[round(at_s, 3), *sample, labels[who] if who else None] for at_s, sample, who in recorder.points],
    }


def _kernels(totals: list[KernelTotal], workloads: _Workloads, phases: dict[Workload, int]) -> list[Entry]:
    # Cached, since all the kernels of a phase share its decision.
    with_curve, without_curve = (cache(partial(_decision, with_curve=wanted)) for wanted in (True, False))
    all_kernels_s, entries = sum(total.busy_s for total in totals), {}
    for rank, total in enumerate(sorted(totals, key=lambda total: (-total.busy_s, -total.launches))):
        decide = with_curve if rank < KERNELS_WITH_CURVES else without_curve
        entries[id(total)] = _kernel(total, all_kernels_s, workloads, phases, decide)
    return [entries[id(total)] for total in totals]


def summarise(job: Job, now_s: float) -> Entry:
    totals, gpus, settings = list(job.kernel_totals().values()), job.gpus.values(), job.settings
    workloads = _Workloads([workload for gpu in gpus for workload in gpu.loop.meter.workloads])
    phases = [(gpu, phase) for gpu in gpus for phase in gpu.loop.meter.phases.known if phase.busy_s]
    numbers = {phase: number for number, (_, phase) in enumerate(phases)}
    return {
        "format": FORMAT,
        "clfreq": __version__,
        "policy": settings.policy.name,
        "max_slowdown": settings.policy.cap,
        "mode": settings.mode,
        "switch": settings.switch,
        "ranks": [{"rank": ranks.rank(), "host": socket.gethostname(), "pid": job.first_pid, "job": ranks.job()}],
        "switches": sum(gpu.loop.meter.timeline.switches for gpu in gpus),
        "gpus": [_gpu(gpu, now_s) for gpu in gpus],
        "kernels": _kernels(totals, workloads, numbers),
        "phases": [
            {
                "name": symbols.readable(phase.label),
                "gpu": gpu.gpu.uuid,
                "time_s": phase.busy_s,
                **_decision(phase, gpu, gpu.settings, with_curve=False),
            }
            for gpu, phase in phases
        ],
        "notes": job.notices.notes,
    }
