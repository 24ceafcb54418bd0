"""What clfreq needs of a GPU, whoever makes it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from clfreq.core.clocks import Clocks, ClockTable
from clfreq.core.errors import ControlError

# What a back end needs in order to put a GPU back, as JSON values. Only that back end understands it. The journal
# keeps the names "format", "boot_id" and "uuid" for itself, and gives back an empty snapshot for a damaged entry.
Snapshot = Mapping[str, Any]
# Writes the GPU's entry in the journal, or removes it for None. Raises ControlError, after which nothing may be set.
SaveSnapshot = Callable[[Snapshot | None], None]
ReadSnapshot = Callable[[str], Snapshot | None]  # the journal's entry for a UUID
CoreRange = tuple[int, int]  # the lowest and the highest core clock, in MHz
SENSORS_AGREE = 0.15  # to within this, the energy counter and the power reading; each is good to about 5%
MEMORY_LAG_S = 0.42  # a GPU's memory utilisation shows a change after this long


class ErrorKind(str, Enum):
    """The values are words of the keeper's protocol. Only after LOST and FAILED may a setter have changed something."""

    UNSUPPORTED = "unsupported"
    PERMISSION = "permission"
    INVALID = "invalid"
    LOST = "lost"
    FAILED = "failed"
    REFUSED = "refused"  # by the keeper
    DROPPED = "dropped"  # by the keeper, which has also hung up


CHANGED_NOTHING = (ErrorKind.UNSUPPORTED, ErrorKind.PERMISSION, ErrorKind.INVALID)


class GpuError(ControlError):
    def __init__(self, kind: ErrorKind, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class Overruled(GpuError):
    """Someone else has changed the setting that a setter was using."""

    def __init__(self, message: str) -> None:
        super().__init__(ErrorKind.REFUSED, message)


class Sample(NamedTuple):
    core_mhz: int | None
    mem_mhz: int | None
    power_w: float | None


class Utilisation(NamedTuple):
    """How busy a GPU's parts have been."""

    over_s: float  # up to now
    busy: float  # the share of that time in which it ran a kernel
    shares: dict[str, float]  # from 0 to 1, by any of the model's UTILISATIONS
    late_s: float = 0.0  # all of that time may lie this much further back


@dataclass(frozen=True)
class Capabilities:
    """A GPU as it was when this was first asked for."""

    table: ClockTable
    memory_is_fixed: bool  # False where only trying tells
    ceiling: Clocks | None  # the clocks to which a site has lowered the GPU
    default_core_mhz: int | None  # at which the GPU may rest without having boosted
    why_unsettable: str | None = None  # where it is plain, without trying, that nobody can set its clocks
    needs_root: bool = True  # to set them
    mend: str | None = None  # a command against ``why_unsettable``
    may_set_here: bool | None = None  # whether this process may, where that shows without trying
    sets_a_cap: bool = False  # rather than a clock, so that a busy GPU may run somewhat below what was set
    core_is_nominal: bool = False  # the table's core clocks are in order, but are not those that the sensor shows
    energy_moves_in_steps: bool = True  # ten times a second, and not all the time
    power_lag_s: float = 0.0  # for which its sampled power still shows what was before
    may_sleep: bool = False  # when it is idle, unless readings keep it awake
    power_covers: str | None = None  # where that is not the whole card and nothing else
    has_power_sensor: bool = True  # else a sample's power is only the energy counter's pace

    def comparable(self, sample: Sample) -> Sample:
        """Without the clocks that say nothing of what was set."""
        core_mhz = None if self.core_is_nominal else sample.core_mhz
        return Sample(core_mhz, sample.mem_mhz if len(self.table.cores) > 1 else None, sample.power_w)


class Gpu(Protocol):
    """Readings are None where the GPU does not support them. Any call may raise GpuError."""

    vendor: str  # in lower case
    uuid: str
    name: str
    pci: str | None  # domain:bus:device in hexadecimal, as in 0000:3b:00
    simulated: bool
    device_file: Path | None  # a job that may use the GPU can open this

    @property
    def capabilities(self) -> Capabilities: ...

    @property
    def table(self) -> ClockTable: ...

    def is_asleep(self) -> bool:
        """Then its readings, capabilities and table would wake it. This does not."""

    def sample(self) -> Sample: ...

    def energy_j(self) -> float | None: ...

    def load(self) -> float | None:
        """The share of the time in which it is busy. It may take a moment to find out."""

    def memory_utilisation(self) -> float | None:
        """From 0 to 1."""

    def utilisation(self) -> Utilisation | None:
        """It may cover the time since the last call, and be None if that was too short."""

    def computing_pids(self) -> list[int]:
        """The processes that have just kept it busy, computing or drawing, by the host's PIDs."""

    def is_partitioned(self) -> bool:
        """Whether it is split into instances that share one clock."""

    def service_rights(self) -> list[str]:
        """The settings that the service's systemd unit needs for this GPU, beyond those that it is shipped with."""

    def setter(self, left_behind: Snapshot | None, save: SaveSnapshot, site_lock: CoreRange | None) -> Setter:
        """For the keeper alone. Sets nothing yet.

        ``left_behind`` is what an earlier keeper saved. ``site_lock`` is the site's own range of core clocks, to go
        back to on a GPU whose settings cannot be read.
        """


class Setter(Protocol):
    """Changes one GPU's clocks, from one thread at a time. Before each change it saves a snapshot that undoes it."""

    clocks: Clocks | None  # as applied; None is stock

    @property
    def snapshot(self) -> Snapshot | None:
        """None while the GPU is as it was found."""

    @property
    def memory_is_fixed(self) -> bool:
        """As far as trying has shown."""

    def floor_mhz(self) -> int:
        """The lowest core clock that the GPU's settings, as they were found, allow."""

    def ceiling(self) -> Clocks:
        """The highest core and memory clocks that the GPU's settings, as they were found, allow."""

    def forget_ceiling(self) -> None:
        """The site may have changed those settings."""

    def apply(self, clocks: Clocks, auto_boost: bool) -> None:
        """Sets listed clocks, or only the core clock where the memory clock turns out to be fixed.

        Without ``auto_boost``, a GPU that would rise above them by itself is kept from it until it is restored.
        Raises Overruled, and sets nothing, if it finds a setting of someone else's in place of its own.
        """

    def restore(self) -> None:
        """Takes every step back even if one fails. Then the snapshot stays, and this can be called again."""
