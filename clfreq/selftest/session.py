"""What the steps share: the target, what earlier steps have found, and the means to load the GPU and set its clocks."""

from __future__ import annotations

import contextlib
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from clfreq.core.clocks import Clocks
from clfreq.gpu import Gpu
from clfreq.keeper.client import Grant, KeeperClient
from clfreq.reports import reader
from clfreq.reports.words import Entry
from clfreq.selftest import load, target, worker
from clfreq.selftest.load import Load
from clfreq.selftest.readings import Stretch
from clfreq.selftest.result import Failed, InUse
from clfreq.system.folders import cache_dir

LEASE_S = 15.0  # so that the clocks come back even if the self-test is stopped
LOOK_AGAIN_S = 0.25

Lease = Callable[[Clocks | None], Grant]  # None asks for stock


@dataclass(frozen=True)
class Pace:
    """How long things are measured and waited for."""

    warm_up_s: float = 1.2  # some power readings are an average over a second
    clock_s: float = 0.5  # at each setting
    power_s: float = 2.0  # twenty steps of the energy counter
    policy_s: float = 8.0  # for each kernel, from the first clock that the governor sets
    patience_s: float = 3.0  # for a clock to arrive, or the GPU to be free


class EnergyFrom(Enum):
    COUNTER = auto()
    POWER = auto()
    NOWHERE = auto()


class Session:
    """An attribute with no first value is set by a step that those which read it depend on."""

    target: target.Target
    stock: Stretch  # of the compute-bound kernel
    settings: list[Clocks]  # to try, with the memory left alone; the fastest first

    def __init__(self, apis: Collection[str], pace: Pace, folder: Path) -> None:
        self.apis, self.pace = apis, pace
        self.driver = ""
        self.blocks: dict[str, int] = {}  # of each kernel's launches
        self.energy_from = EnergyFrom.NOWHERE
        self.reached_mhz: dict[Clocks, int] = {}  # by setting
        self.has_set_clocks = False
        self._folder = folder
        self._pids: list[int] = []  # of the workers so far

    @property
    def gpu(self) -> Gpu:
        return self.target.gpu

    def other_user(self) -> str | None:
        return target.other_user(self.gpu, self._pids)

    def require_free(self, who_uses_it: Callable[[], str | None]) -> None:
        """A process that has just ended may still show."""
        deadline_s = time.monotonic() + self.pace.patience_s
        while cause := who_uses_it():
            if time.monotonic() > deadline_s:
                raise InUse(cause)
            time.sleep(LOOK_AGAIN_S)

    @contextlib.contextmanager
    def running(self, kernel: str, job: Mapping[str, str] | None = None) -> Iterator[Load]:
        """One at a time, since a GPU may allow one process, and the keeper stands down for a stranger."""
        self.require_free(self.other_user)
        order = worker.Repeat(self.target.api, self.target.place, kernel, self.blocks.get(kernel))
        with load.started(order, job) as running:
            started = running.answer(worker.Started)
            self.driver, self.blocks[kernel] = started.driver, started.blocks
            self._pids.append(started.pid)
            yield running

    @contextlib.contextmanager
    def job(self, kernel: str, **variables: str) -> Iterator[Job]:
        """Under the wrapper. It has the user's fitted models, but neither uses nor leaves a profile."""
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        (folder / "models").symlink_to(cache_dir() / "models")
        report = folder / "report.json"
        files = {"CLFREQ_CACHE_DIR": str(folder), "CLFREQ_REPORT": str(report).replace("%", "%%")}
        with self.running(kernel, files | variables) as running:
            yield Job(running, report)

    @contextlib.contextmanager
    def leasing(self) -> Iterator[Lease]:
        """For the latest worker. By the time that it is left, however that is, the keeper has ended the lease."""

        def lease(clocks: Clocks | None) -> Grant:
            grant = keeper.lease(self.gpu, clocks, auto_boost=False, lasts_s=LEASE_S)
            self.has_set_clocks |= grant.clocks is not None
            if grant.standing_down or grant.shared:
                raise InUse(grant.standing_down or target.ANOTHER_LEASE)
            return grant

        with contextlib.closing(KeeperClient()) as keeper:
            keeper.pids = self._pids[-1:]
            yield lease


@dataclass(frozen=True)
class Job:
    load: Load
    report_path: Path

    def finish(self) -> tuple[worker.Lap, Entry]:
        """The last lap, and the report."""
        last = self.load.finish()
        if not self.report_path.exists():
            raise Failed("the job wrote no report: set CLFREQ_LOG to a file, which then says why")
        return last, reader.skim(self.report_path)
