"""Which GPU is tested, through which device, and whether anyone else is using it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from clfreq.core.errors import ControlError
from clfreq.gpu import Device, Gpu, match, open_gpus
from clfreq.keeper import journal
from clfreq.keeper.client import KeeperClient
from clfreq.selftest import load, worker
from clfreq.selftest.result import Failed

API_NAMES = {"cuda": "CUDA", "opencl": "OpenCL"}  # in the order in which they are tried
ANOTHER_LEASE = "another job has a lease on its clocks"
_CERTAIN = ("uuid", "pci")


@dataclass(frozen=True)
class Target:
    gpu: Gpu
    api: str
    place: int  # of the device, in the worker's list
    device: Device
    matched_by: str
    is_under_mps: bool

    @property
    def runs_on_gpu(self) -> bool:
        """False where a simulated GPU lends its sensors to another device, whose speed ignores its clocks."""
        return not self.gpu.simulated or self.matched_by in _CERTAIN


def _candidates(api: str, gpus: Sequence[Gpu], wanted: Gpu | None) -> Iterator[Target]:
    """A device that is known to be another GPU is never taken for the wanted one."""
    with load.started(worker.ListDevices(api)) as listing:
        listed = listing.answer(worker.Devices)
    for place, device in enumerate(listed.devices):
        try:
            gpu, matched_by = match(device, gpus)
        except ControlError:
            if not wanted:
                continue
            gpu, matched_by = wanted, "CLFREQ_GPU"
        target = Target(gpu, api, place, device, matched_by, listed.is_under_mps)
        if wanted in (None, gpu):
            yield target
        elif wanted and matched_by not in _CERTAIN:
            yield replace(target, gpu=wanted, matched_by="CLFREQ_GPU")


def find(apis: Collection[str]) -> Target:
    """The GPU that ``CLFREQ_GPU`` names, or else the first that an API offers. Raises ControlError or Failed."""
    gpus, forced = open_gpus(journal.look_up), os.environ.get("CLFREQ_GPU", "").strip()
    if not gpus:
        raise Failed("no driver lists a GPU: see clfreq doctor")
    wanted = match(Device(""), gpus, forced)[0] if forced else None
    uncertain, causes = [], []
    for api in filter(apis.__contains__, API_NAMES):
        try:
            for target in _candidates(api, gpus, wanted):
                if target.matched_by in _CERTAIN:
                    return target
                uncertain.append(target)
            causes.append(f"{API_NAMES[api]} lists no device that is {wanted.name if wanted else 'a GPU here'}")
        except Failed as error:
            causes.append(f"{API_NAMES[api]}: {error}")
    if not uncertain:
        raise Failed(f"{'; '.join(causes)}: see clfreq doctor")
    return uncertain[0]


def _is_leased(gpu: Gpu) -> bool:
    """Asking starts no keeper."""
    with contextlib.suppress(ControlError), contextlib.closing(KeeperClient(start=False)) as keeper:
        return bool((status := keeper.status().get(gpu.uuid)) and status.leases)
    return False


def other_user(gpu: Gpu, own_pids: Collection[int]) -> str | None:
    """Ask while no worker runs: in a container the driver's PIDs are the host's, and ours would look strange."""
    if strangers := [pid for pid in gpu.computing_pids() if pid not in own_pids]:
        return f"process {strangers[0]} is using it"
    return ANOTHER_LEASE if _is_leased(gpu) else None
