"""The steps that run the kernels as a job, under the wrapper. A step returns its detail, or raises Failed or NotRun."""

from __future__ import annotations

import statistics
import time
from dataclasses import dataclass
from functools import partial

from clfreq.core.policy import BALANCED_SLOWDOWN
from clfreq.keeper.client import is_in_journal
from clfreq.reports import words
from clfreq.reports.words import Entry
from clfreq.selftest import clock_steps
from clfreq.selftest.kernels import BOUND_BY, SPIN, STREAM
from clfreq.selftest.readings import Stretch, comes_true, watch
from clfreq.selftest.result import Failed, NotRun
from clfreq.selftest.session import EnergyFrom, Session

JOB_SETS_WITHIN_S = 20.0  # its governor has to start first
GRACE_S = 0.1  # that the slowdown limit grants a job
TIME_ERROR, ENERGY_ERROR = 0.02, 0.03  # of one comparison with stock, beyond the drift that is seen
LEAST_SAVING = 0.01


def _notes(report: Entry) -> str:
    return "".join(f"; {note}" for note in report.get("notes", ()))


def _own_gpu(session: Session, report: Entry) -> Entry:
    for entry in report["gpus"]:
        if entry["uuid"] == session.gpu.uuid:
            return dict(entry)
    raise Failed(f"the job did not find its GPU{_notes(report)}")


def launches_seen(session: Session) -> str:
    with session.job(STREAM, CLFREQ_MODE="observe") as job:
        time.sleep(session.pace.clock_s)
        last, report = job.finish()
    seen = sum(kernel["launches"] for kernel in report["kernels"])
    detail = f"clfreq run saw {seen} of {last.launches} launches"
    if seen != last.launches:
        raise Failed(detail + _notes(report))
    _own_gpu(session, report)
    is_analysed = all(kernel.get("analysed") for kernel in report["kernels"])
    return f"{detail}, found the GPU, and {'analysed' if is_analysed else 'did not analyse'} the kernel"


@dataclass(frozen=True)
class _Change:
    """Under ``balanced``, against the mean of a stretch at stock before it and one after."""

    kernel: str
    mean_core_mhz: float
    time: float | None  # -0.2 is 20% less; None where the kernels do not run on the GPU
    energy: float | None  # without a time, that of the power
    drift: float  # of the time, between the two stretches at stock

    def __str__(self) -> str:
        figures = {"power" if self.time is None else "energy": self.energy, "time": self.time}
        known = [f"{name} {words.percent(share, '+.1f')}" for name, share in figures.items() if share is not None]
        return ", ".join([f"{BOUND_BY[self.kernel]}: {self.mean_core_mhz:.0f} MHz on average", *known])


def _at_stock(session: Session, kernel: str) -> Stretch:
    with session.running(kernel) as load:
        time.sleep(session.pace.warm_up_s)
        return watch(session.gpu, load, session.pace.power_s)


def _under_balanced(session: Session, kernel: str) -> Stretch:
    """The whole job, as the limit is of that. On a busy host its governor is slow to start, so it then lasts longer."""
    with session.job(kernel, CLFREQ_POLICY="balanced") as job:
        seen = watch(session.gpu, job.load, session.pace.policy_s, has_begun=partial(is_in_journal, session.gpu))
        _, report = job.finish()
    if not (entry := _own_gpu(session, report))["controlled"]:
        raise Failed(f"the job did not control the GPU: {entry.get('why_not') or 'its governor did not get that far'}")
    return seen


def _ratio(before: float | None, governed: float | None, after: float | None) -> float | None:
    return governed / statistics.fmean([before, after]) if before and governed and after else None


def _change(session: Session, kernel: str) -> _Change:
    stretches = _at_stock(session, kernel), _under_balanced(session, kernel), _at_stock(session, kernel)
    before, governed, after = stretches
    time_ratio = _ratio(*(one.launch_s for one in stretches)) if session.target.runs_on_gpu else None
    power_ratio = {
        EnergyFrom.COUNTER: _ratio(*(one.counted_w for one in stretches)),
        EnergyFrom.POWER: _ratio(*(one.sampled_w for one in stretches)),
    }.get(session.energy_from)
    return _Change(
        kernel,
        governed.mean_core_mhz,
        time=time_ratio - 1 if time_ratio else None,
        energy=power_ratio * (time_ratio or 1) - 1 if power_ratio else None,
        drift=abs(after.launch_s / before.launch_s - 1),
    )


def saving(session: Session) -> str:
    """By the self-test's own readings, and not by the job's report."""
    changes = [_change(session, kernel) for kernel in (STREAM, SPIN)]
    detail = "; ".join(map(str, changes))
    limit = BALANCED_SLOWDOWN + GRACE_S / session.pace.policy_s + TIME_ERROR
    for change in changes:
        if change.time is not None and change.time > limit + change.drift:
            raise Failed(f"balanced broke its limit of {BALANCED_SLOWDOWN:.0%}; {detail}")
        if change.energy is not None and change.energy > ENERGY_ERROR + change.drift:
            raise Failed(f"balanced wasted energy; {detail}")
    if not (energies := [change.energy for change in changes if change.energy is not None]):
        raise NotRun(f"the energy is unknown; {detail}")
    if min(energies) > -LEAST_SAVING:  # on a GTX Titan X, only the compute-bound one has anything to save
        raise Failed(f"balanced saved nothing; {detail}")
    return detail


def restored_after_kill(session: Session) -> str:
    low = session.settings[-1]
    has_arrived = partial(clock_steps.is_nearer, session, session.reached_mhz[low], session.stock.core_mhz or 0)
    with session.job(SPIN, CLFREQ_CLOCKS=str(low.core_mhz)) as job:
        if not comes_true(lambda: is_in_journal(session.gpu) and has_arrived(), JOB_SETS_WITHIN_S):
            raise Failed(f"a job with CLFREQ_CLOCKS={low.core_mhz} did not get that clock{_notes(job.finish()[1])}")
        killed_s = time.monotonic()
        job.load.kill()
        clock_steps.require_clean_journal(session)
        took_s = time.monotonic() - killed_s
    with session.running(SPIN):
        state = clock_steps.require_stock(session)
    return f"{words.seconds(took_s)} after SIGKILL to a job at {low.core_mhz} MHz, {state}"
