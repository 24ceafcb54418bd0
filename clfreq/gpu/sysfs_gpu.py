"""What AMD's and Intel's back ends share: a card's identity, and its capabilities as its owner has set it."""

from __future__ import annotations

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from clfreq.core.clocks import NO_MEMORY_CLOCK, Clocks, ClockTable
from clfreq.gpu import sysfs
from clfreq.gpu.base import (
    Capabilities,
    CoreRange,
    ErrorKind,
    GpuError,
    ReadSnapshot,
    SaveSnapshot,
    Snapshot,
    Utilisation,
)
from clfreq.gpu.drm_clients import DrmClients
from clfreq.gpu.sysfs_setter import Control, Dial, SysfsSetter, Value, Values, found_in
from clfreq.system.folders import boot_id, state_dir

STEP_MHZ = 50  # Intel's own steps are of 50 MHz or a third of that, so it rounds none of these
HIGHEST_MHZ = 10_000  # a file that names more is odd
ANY_CLOCK = (200, 3000)  # for observing a card that names none of its own


class Unsettable(GpuError):
    def __init__(self, why: str, mend: str | None = None) -> None:
        super().__init__(ErrorKind.UNSUPPORTED, why)
        self.mend = mend


def steps(low_mhz: int, high_mhz: int) -> list[int]:
    """Round numbers, so that two processes agree on them even if they found different ends."""
    return [*range(max(-(-low_mhz // STEP_MHZ), 1) * STEP_MHZ, high_mhz, STEP_MHZ), high_mhz]


class SysfsGpu(ABC):
    """Making one wakes no card."""

    vendor: str

    def __init__(self, card: sysfs.Card, name: str, journal: ReadSnapshot) -> None:
        self.card, self.name, self._journal = card, name, journal
        # Cards have no UUID. The boot's ID tells nodes apart in a merged report, and is the same inside a container.
        self.uuid = f"GPU-{self.vendor}-{card.address.replace(':', '-').replace('.', '-')}-{boot_id()[:8]}"
        self.pci: str | None = card.address.partition(".")[0]
        self.simulated = card.simulated
        self.device_file: Path | None = (state_dir() if card.simulated else Path("/dev/dri")) / card.node
        self._table: ClockTable | None = None
        self._clients = DrmClients(card.folder.parent / "proc" if card.simulated else Path("/proc"), card.address)

    @property
    @abstractmethod
    def dials(self) -> Mapping[str, Dial]:
        """All that it may have. Their names are stored in the journal."""

    @abstractmethod
    def _survey(self, found: Values) -> Control: ...

    @abstractmethod
    def _listed_mhz(self) -> list[int]:
        """The core clocks of a card that cannot be controlled, as far as it names them."""

    @abstractmethod
    def _power_limit_w(self) -> float | None: ...

    def _memory_mhz(self) -> int | None:
        return None

    def _described(self, capabilities: Capabilities) -> Capabilities:
        return capabilities

    def _as_found(self, name: str, found: Values) -> Value:
        read = self.dials[name].read
        assert read
        return found[name] if name in found else read()

    def _table_of(self, cores: Iterable[int]) -> ClockTable:
        table = ClockTable.of(self.name, self.card.driver, {self._memory_mhz() or NO_MEMORY_CLOCK: cores})
        return replace(table, power_limit_w=self._power_limit_w())

    def _check_range(self, path: Path, low_mhz: int, high_mhz: int) -> None:
        if not low_mhz < high_mhz <= HIGHEST_MHZ:
            raise Unsettable(f"{path} leaves no core clocks to choose from: {low_mhz} to {high_mhz} MHz")

    def control(self, found: Values) -> Control:
        control = self._survey(found)
        self._table = control.table
        return control

    def _owners_control(self) -> Control:
        """Another job may have lowered the card, now or in the course of the survey. Then the journal knows better."""
        if found := found_in(self._journal(self.uuid)):
            return self.control(found)
        try:
            control = self.control({})
        except Unsettable:
            control = None
        found = found_in(self._journal(self.uuid))
        return control if control and not found else self.control(found)

    def _wake(self) -> None:
        """Newer kernels refuse to read a sleeping card. It stays awake for seconds after its device file was open."""
        with contextlib.suppress(OSError):
            if self.device_file and self.is_asleep():
                os.close(os.open(self.device_file, os.O_RDWR | os.O_NONBLOCK))

    def _controllable(self, control: Control) -> Capabilities:
        paths = [self.dials[name].path for name in control.capped_at(control.ceiling_mhz)]
        ceiling = Clocks(control.ceiling_mhz, control.table.top.mem_mhz)
        is_writable = all(os.access(path, os.W_OK) for path in paths)
        return Capabilities(control.table, True, ceiling, None, may_set_here=is_writable, sets_a_cap=True)

    def _observable(self, error: GpuError) -> Capabilities:
        self._table = self._table_of(self._listed_mhz() or steps(*ANY_CLOCK))
        mend = error.mend if isinstance(error, Unsettable) else None
        return Capabilities(self._table, True, self._table.top, None, str(error), mend=mend)

    @cached_property
    def capabilities(self) -> Capabilities:
        self._wake()
        try:
            found = self._controllable(self._owners_control())
        except GpuError as error:
            if error.kind is ErrorKind.LOST:
                raise
            found = self._observable(error)
        return self._described(replace(found, energy_moves_in_steps=False, may_sleep=self.card.may_sleep()))

    @property
    def table(self) -> ClockTable:
        return self._table or self.capabilities.table

    def is_asleep(self) -> bool:
        return self.card.is_asleep()

    def is_partitioned(self) -> bool:
        return sysfs.read_if_there(self.card.device / "sriov_numvfs") not in ("", "0")

    def memory_utilisation(self) -> float | None:
        """Nothing shows that these cards' figures follow a kernel's speed, as a limit that rests on them needs."""
        return None

    def utilisation(self) -> Utilisation | None:
        """The model has learned from NVIDIA's counters alone."""
        return None

    def computing_pids(self) -> list[int]:
        return self._clients.busy_pids()

    def service_rights(self) -> list[str]:
        paths = {dial.path.resolve() for dial in self.dials.values() if dial.write}
        # A card's number may change from boot to boot, so the folder above it stands for the files below.
        stable = {next((above for above in path.parents if self._is_numbered(above)), path) for path in paths}
        module = f"modprobe@{self.card.driver}.service"
        return [f"Wants={module}", f"After={module}", *(f'ReadWritePaths="-{path}"' for path in sorted(stable))]

    def _is_numbered(self, folder: Path) -> bool:
        return folder == self.card.device.resolve() / "drm"

    def setter(self, left_behind: Snapshot | None, save: SaveSnapshot, site_lock: CoreRange | None) -> SysfsSetter:
        return SysfsSetter(self, left_behind, save)
