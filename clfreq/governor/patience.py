"""How long a report, and the end of a job, wait for analyses. A wait is a test of whether it is over."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable

from clfreq.governor.job import Job
from clfreq.governor.programs import Program

log = logging.getLogger(__name__)

LAST_ANALYSES_S = 2.0  # that the end of a job waits for
REPORTS_ANALYSES_S = 5.0  # the same, where a report or a saved binary needs them
MODULES_S = 1.0  # that a report waits for the features of CUDA kernels
FEW_ANALYSES = 4  # so few of those are waited for however long they take


def launched_and_pending(job: Job) -> set[Program]:
    return {slot.program for slot in job.slots if slot.program.is_pending}


def _awaits_modules(job: Job, since_s: float) -> bool:
    return job.programs.modules.is_busy and time.monotonic() - since_s < MODULES_S


def for_a_report(job: Job) -> Callable[[], bool]:
    """Until every program that has been launched so far is analysed."""
    launched, began_s = launched_and_pending(job), time.monotonic()
    return lambda: launched.isdisjoint(job.programs.pending) and not _awaits_modules(job, began_s)


def at_the_end(job: Job, writes_report: bool) -> Callable[[], bool]:
    """Until those that are pending now have been waited for long enough."""
    pending, launched = job.programs.pending, launched_and_pending(job)
    needed = {program for program in pending if program.saved_as or (writes_report and program in launched)}
    began_s = time.monotonic()
    if needed:
        log.info("the end waits for %d analyses", len(needed))

    def is_over() -> bool:
        waited_s, left = time.monotonic() - began_s, len(needed & pending)
        if left and (left <= FEW_ANALYSES or waited_s < REPORTS_ANALYSES_S):
            return False
        if writes_report and _awaits_modules(job, began_s):
            return False
        return waited_s >= LAST_ANALYSES_S or launched.isdisjoint(pending)

    return is_over
