"""The steps in their order, what each depends on, and running them."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from clfreq.core import settings
from clfreq.core.errors import ControlError, printable, say
from clfreq.keeper.client import is_in_journal, unrestored
from clfreq.selftest import clock_steps, job_steps, reading_steps
from clfreq.selftest.result import Failed, InUse, NotRun, Outcome, Result
from clfreq.selftest.session import Pace, Session
from clfreq.system.folders import is_simulated


@dataclass(frozen=True)
class Step:
    name: str
    check: Callable[[Session], str]
    needs: tuple[str, ...] = ()  # the steps that must have passed
    uses_keeper: bool = False  # even to start one may set clocks, as it undoes what an earlier one left


_FOR_A_JOB = ("clock reached", "switch time", "restored", "launches seen")  # or it would only fail by their fault
STEPS = (
    Step("gpu found", reading_steps.gpu_found),
    Step("gpu free", reading_steps.gpu_free, ("gpu found",)),
    Step("kernels run", reading_steps.kernels_run, ("gpu free",)),
    Step("stock clocks", reading_steps.stock_clocks, ("kernels run",)),
    Step("energy counter", reading_steps.energy_counter, ("kernels run",)),
    Step("launches seen", job_steps.launches_seen, ("kernels run",)),
    Step("keeper", clock_steps.keeper, ("stock clocks",), True),
    Step("clock reached", clock_steps.clock_reached, ("keeper",), True),
    Step("switch time", clock_steps.switch_time, ("clock reached",), True),
    Step("restored", clock_steps.restored, ("keeper",), True),
    Step("saving", job_steps.saving, _FOR_A_JOB, True),
    Step("restored after kill", job_steps.restored_after_kill, _FOR_A_JOB, True),
)


def _obstacle(step: Step, mode: str, earlier: Mapping[str, Outcome]) -> str | None:
    if step.uses_keeper and mode != "control":
        return f"CLFREQ_MODE={mode} forbids setting clocks"
    return next((f"it needs '{name}'" for name in step.needs if not earlier[name].passed), None)


def _run_all(session: Session, steps: Sequence[Step], mode: str, announce: Callable[[Step], None]) -> list[Outcome]:
    outcomes: dict[str, Outcome] = {}
    refusal = None
    for step in steps:
        passed: bool | None = None
        if not (detail := refusal or _obstacle(step, mode, outcomes)):
            announce(step)
            try:
                passed, detail = True, step.check(session)
            except NotRun as cause:
                detail = str(cause)
            except (Failed, ControlError, OSError) as fault:
                passed, detail = False, str(fault)
                refusal = "the GPU is in use" if isinstance(fault, InUse) else None
        outcomes[step.name] = Outcome(step.name, passed, printable(detail))
    return list(outcomes.values())


def run(announce: Callable[[Step], None], pace: Pace, steps: Sequence[Step] = STEPS) -> Result:
    """Raises InputError for a wrong variable, before any step."""
    mode = settings.parse_word("CLFREQ_MODE", os.environ.get("CLFREQ_MODE", ""), settings.MODES)
    apis = settings.parse_apis(os.environ.get("CLFREQ_APIS", ""))
    with tempfile.TemporaryDirectory(prefix="clfreq-", ignore_cleanup_errors=True) as folder:
        session = Session(apis, pace, Path(folder))
        try:
            outcomes = _run_all(session, steps, mode, announce)
        except KeyboardInterrupt:
            is_left_set = session.has_set_clocks and is_in_journal(session.gpu)
            say(unrestored(session.gpu, "interrupted") if is_left_set else "interrupted; no clock is left set")
            raise
    gpu = session.gpu.name if hasattr(session, "target") else None
    return Result(gpu, is_simulated(), session.has_set_clocks, tuple(outcomes))
