"""All that a device loop is told. A trace stores these, so their names and fields are a stored format.

So are the fields of ``Evidence``, and those of ``Settings`` and ``Utilisation`` in their order: a new one goes last,
with a default.
"""

from __future__ import annotations

import msgspec

from clfreq.core.clocks import Clocks
from clfreq.core.settings import Settings
from clfreq.governor.measure.profile import Profile
from clfreq.gpu import Utilisation
from clfreq.model.evidence import Evidence


class _Event(msgspec.Struct, tag_field="is", tag=str.lower, frozen=True, omit_defaults=True):
    pass


class Configured(_Event, frozen=True):
    """The settings that now hold on this GPU."""

    settings: Settings
    is_coupled: bool = False  # other GPUs of the job may be waiting for this one, and this one for them
    to_wall_s: float | None = None  # if so: added to a time, it gives the wall clock's, by which they meet


class Declared(_Event, frozen=True):
    """What a slot's launches are. A provisional one is declared again when its program has been analysed."""

    process: int
    slot: int
    name: str
    kind: str
    size: float
    evidence: Evidence
    profile: Profile | None = None
    is_provisional: bool = False
    is_exact: bool = False  # whether the driver times its launches, and not the shim's polling
    is_collective: bool = False  # then its time is spent waiting for other GPUs


class Gated(_Event, frozen=True):
    """A launch waits for its clocks."""

    process: int
    slot: int
    ticket: int


class Began(_Event, frozen=True):
    process: int
    slot: int
    queue: int
    at_s: float


class Finished(_Event, frozen=True):
    """A queue has got as far as this launch. The fields are those of ``wire.shim.End``."""

    process: int
    slot: int
    queue: int
    queued_s: float
    start_s: float
    end_s: float
    bag: tuple[tuple[int, int], ...] = ()
    more: bool = False
    ticket: int = 0
    held_s: float = 0.0
    ok: bool = True


class Stopped(_Event, frozen=True):
    """A process is no longer governed, so what it has on the GPU will not be heard of again."""

    process: int
    for_good: bool = False


class Granted(_Event, frozen=True):
    """The keeper's answer to a request that was made at ``asked_s``."""

    asked_s: float
    done_s: float
    setting: Clocks
    low: Clocks
    high: Clocks
    is_shared: bool = False  # another job, or a stranger, is using the GPU


class Refused(_Event, frozen=True):
    """The clocks cannot be controlled, now or later."""

    at_s: float


class Sampled(_Event, frozen=True):
    reached: Clocks | None


class Counted(_Event, frozen=True):
    at_s: float
    energy_j: float  # from an arbitrary zero
    memory_utilisation: float | None = None
    utilisation: Utilisation | None = None


class Flushed(_Event, frozen=True):
    """A report is wanted, so nothing is to be held back."""


Event = Configured | Declared | Gated | Began | Finished | Stopped | Granted | Refused | Sampled | Counted | Flushed
