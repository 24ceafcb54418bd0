"""The report of a job so far. docs/reports.md describes its keys."""

from __future__ import annotations

import math
import socket
from collections.abc import Callable, Hashable
from functools import cache, partial

from clfreq import __version__
from clfreq.core.clocks import Clocks
from clfreq.core.policy import Policy
from clfreq.core.settings import Settings
from clfreq.governor import gpu_summary, host
from clfreq.governor.control.choice import policy_choice, with_host
from clfreq.governor.control.decision import Reason
from clfreq.governor.governed_gpu import GovernedGpu
from clfreq.governor.job import Job
from clfreq.governor.kernels import OTHERS, KernelTotal
from clfreq.governor.measure.clock_space import STOCK
from clfreq.governor.measure.launches import Kind, Launch
from clfreq.governor.measure.record import Record
from clfreq.governor.measure.savings import COMPARED
from clfreq.governor.measure.workload import Workload
from clfreq.model import pareto
from clfreq.model.curve import INTERVAL_90, Curve
from clfreq.model.evidence import Evidence
from clfreq.reports import FORMAT, symbols
from clfreq.reports.words import FIXED, Entry, count
from clfreq.system import ranks

Decide = Callable[[Workload, GovernedGpu, Settings], Entry]
CURVE_POINTS, KERNELS_WITH_CURVES = 48, 100
MOST_PREDICTED = 500  # different kernels that have no workload; each costs about a millisecond
DIGITS = 12  # of a program's digest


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
    front, pairs = pareto.front(curve), len(curve.table.pairs)
    on_front = front.nonzero()[0].tolist()
    spread = range(0, pairs, math.ceil(2 * pairs / CURVE_POINTS))
    kept = {chosen, *spread, *on_front[:: math.ceil(2 * len(on_front) / CURVE_POINTS)]}
    return [
        [*curve.table.pairs[i], round(float(curve.speedup[i]), 4), round(float(curve.energy[i]), 4), int(front[i])]
        for i in sorted(kept)
    ]


def _basis(prior: Curve, evidence: Evidence) -> str:
    """How well the model knows the GPU matters only once it knows something of the kernel."""
    if evidence.shares:
        return prior.basis
    return "counters" if evidence.utilisation else "generic"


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
            "basis": _basis(prior, estimate.evidence),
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
        "program": total.program.digest[:DIGITS],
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


def _kernels(totals: list[KernelTotal], workloads: _Workloads, phases: dict[Workload, int]) -> list[Entry]:
    # Cached, since all the kernels of a phase share its decision.
    with_curve, without_curve = (cache(partial(_decision, with_curve=wanted)) for wanted in (True, False))
    all_kernels_s, entries = sum(total.busy_s for total in totals), {}
    for rank, total in enumerate(sorted(totals, key=lambda total: (-total.busy_s, -total.launches))):
        decide = with_curve if rank < KERNELS_WITH_CURVES else without_curve
        entries[id(total)] = _kernel(total, all_kernels_s, workloads, phases, decide)
    return [entries[id(total)] for total in totals]


def _phases(job: Job) -> list[tuple[GovernedGpu, Workload]]:
    return [(gpu, phase) for gpu in job.gpus.values() for phase in gpu.loop.meter.phases.known if phase.busy_s]


def _settings(settings: Settings) -> Entry:
    policy = Policy(FIXED) if settings.clocks else settings.policy
    return {"policy": policy.name, "max_slowdown": policy.cap, "mode": settings.mode, "switch": settings.switch}


def _sourceless_note(totals: list[KernelTotal]) -> str | None:
    """A CUDA kernel without PTX is nothing unusual."""
    programs = [total.program for total in totals if total.api == "opencl" and total.name != OTHERS]
    if not (bare := sum(not (one.analysis or one.error or one.is_pending) for one in programs)):
        return None
    return (
        f"{bare:,} of {count(len(programs), 'OpenCL kernel')} came without source, so measurement stands in for "
        "the analysis. If the application keeps a cache of binaries, clear it once, and clfreq will remember them"
    )


def summarise(job: Job, now_s: float) -> Entry:
    totals, gpus, phases = list(job.kernel_totals().values()), job.gpus.values(), _phases(job)
    workloads = _Workloads([workload for gpu in gpus for workload in gpu.loop.meter.workloads])
    numbers = {phase: number for number, (_, phase) in enumerate(phases)}
    entries = [gpu_summary.entry(gpu, now_s) for gpu in gpus]
    job.notices.only_for_the_report = [*filter(None, (*map(gpu_summary.sensor_note, gpus), _sourceless_note(totals)))]
    return {
        "format": FORMAT,
        "clfreq": __version__,
        "command": job.command,
        "user": host.user(),
        **_settings(job.settings),
        "ranks": [{"rank": ranks.rank(), "host": socket.gethostname(), "pid": job.first_pid, "job": ranks.job()}],
        "switches": sum(gpu.loop.meter.timeline.switches for gpu in gpus),
        "gpus": entries,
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
        "notes": job.notices.all,
    }


def mark(job: Job, now_s: float) -> Entry:
    """The running totals, as ``reports.block`` takes them."""
    totals = job.kernel_totals().values()
    programs = {*(total.program for total in totals), *(slot.program for slot in job.slots)}
    return {
        **_settings(job.settings),
        "gpus": {
            uuid: {**gpu_summary.totals(gpu, now_s), "working_s": gpu.loop.meter.savings.time_s}
            for uuid, gpu in job.gpus.items()
        },
        "kernels": [[one.program.digest[:DIGITS], one.name, one.launches, one.watched, one.busy_s] for one in totals],
        "digests": {program.identity[:DIGITS]: program.digest[:DIGITS] for program in programs},
        "phases": {f"{gpu.gpu.uuid} {phase.number}": phase.busy_s for gpu, phase in _phases(job)},
    }
