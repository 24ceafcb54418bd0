"""The keeper with a back end that is not NVIDIA's: one whose setting can be read back, as through sysfs."""

import contextlib
import os
import threading

import pytest

from clfreq.core.clocks import Clocks, ClockTable
from clfreq.keeper.callers import Caller, Proof
from clfreq.keeper.journal import Journal
from clfreq.keeper.leases import Client, Leases
from clfreq.keeper.site import SiteRules
from clfreq.keeper.state_folder import StateFolder
from clfreq.keeper.tally import Tally
from clfreq.wire import keeper as wire


class CappedGpu:
    uuid, name, device_file = "GPU-capped", "A capped GPU", None
    vendor, pci, simulated = "other", None, True
    table = ClockTable.of(name, "", {1000: range(300, 2001, 100)})
    max_mhz = 1800  # its owner's setting

    def is_partitioned(self):
        return False

    def computing_pids(self):
        return []

    def setter(self, left_behind, save, site_lock):
        return CapSetter(self, left_behind, save)


class CapSetter:
    memory_is_fixed = True

    def __init__(self, gpu, left_behind, save):
        self.gpu, self.snapshot, self.save, self.clocks = gpu, left_behind, save, None

    def floor_mhz(self):
        return 0

    def ceiling(self):
        return Clocks(self.snapshot["max_mhz"] if self.snapshot else self.gpu.max_mhz, 1000)

    def forget_ceiling(self):
        """It remembers none."""

    def apply(self, clocks, auto_boost):
        if self.snapshot is None:
            self.save(found := {"max_mhz": self.gpu.max_mhz})
            self.snapshot = found
        self.gpu.max_mhz, self.clocks = clocks.core_mhz, clocks

    def restore(self):
        self.gpu.max_mhz = self.snapshot["max_mhz"]
        self.save(None)
        self.snapshot = self.clocks = None


@pytest.fixture
def journal():
    with contextlib.closing(StateFolder.open()) as folder:
        yield Journal(folder)


def leases_of(gpu, journal):
    return Leases(gpu, journal, SiteRules(), Tally(gpu, threading.Event()))


def lease(leases, core_mhz, proof=None):
    client = Client(Caller(os.getpid(), os.geteuid(), frozenset()))
    return leases.answer(client, wire.Lease(leases.gpu.uuid, Clocks(core_mhz, 1000)), proof)


def test_the_next_keeper_restores_a_back_ends_own_snapshot(journal):
    gpu = CappedGpu()
    leases = leases_of(gpu, journal)
    assert "outside" in lease(leases, 1900).error and not journal.left_behind()
    assert lease(leases, 900).high == (1800, 1000)
    assert gpu.max_mhz == 900 and journal.read(gpu.uuid) == {"max_mhz": 1800}
    leases_of(gpu, journal).recover()
    assert gpu.max_mhz == 1800 and not journal.uuids()


def test_a_descriptor_that_cannot_be_examined_is_no_proof(journal, tmp_path):
    gpu = CappedGpu()
    gpu.device_file = tmp_path
    assert "not this job's GPU" in lease(leases_of(gpu, journal), 900, proof=Proof.of(1 << 30)).error
