"""Setting an NVIDIA GPU's clocks: by locks, else by application clocks.

A lock cannot be read back, and a reset erases anyone's. So the snapshot says which locks may have been set, and grows
just before each setter is called.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from clfreq.core.clocks import Clocks
from clfreq.core.errors import ControlError
from clfreq.gpu.base import CHANGED_NOTHING, CoreRange, ErrorKind, Gpu, GpuError, SaveSnapshot, Snapshot
from clfreq.gpu.nvml import ARCHITECTURES, NvmlDevice

WITHOUT_LOCKS = ("kepler", "maxwell", "pascal")
_NOT_TO_BE_HAD = (ErrorKind.UNSUPPORTED, ErrorKind.PERMISSION)

logger = logging.getLogger("clfreq")


def _mhz_pair(value: list[int]) -> tuple[int, int]:
    if not all(type(mhz) is int and 0 < mhz < 1 << 20 for mhz in value):
        raise ValueError
    return value[0], value[1]


@dataclass(frozen=True)
class Undo:
    """NVIDIA's snapshot. Journals of format 1 hold these fields by name."""

    core_lock: bool = False
    memory_lock: bool = False
    site_lock: CoreRange | None = None  # the core lock to go back to, in place of none
    application_clocks: Clocks | None = None  # as found
    auto_boost: bool | None = None  # as found

    @classmethod
    def of(cls, snapshot: Snapshot) -> Undo:
        """Raises LookupError, TypeError or ValueError for a damaged one."""
        site_lock, application_clocks = snapshot["site_lock"], snapshot["application_clocks"]
        return cls(
            bool(snapshot["core_lock"]),
            bool(snapshot["memory_lock"]),
            None if site_lock is None else _mhz_pair(site_lock),
            None if application_clocks is None else Clocks(*_mhz_pair(application_clocks)),
            snapshot["auto_boost"],
        )

    def snapshot(self) -> Snapshot | None:
        return None if self == _NOTHING else dict(vars(self))


_NOTHING = Undo()


class NvidiaSetter:
    def __init__(
        self,
        gpu: Gpu,
        device: NvmlDevice,
        left_behind: Snapshot | None,
        save: SaveSnapshot,
        site_lock: CoreRange | None,
    ) -> None:
        self.clocks: Clocks | None = None
        self._gpu, self._nvml, self._save, self._site_lock = gpu, device, save, site_lock
        self._can_lock = self._can_lock_memory = True  # until the GPU says otherwise
        self._ceiling: Clocks | None = None
        self._is_guesswork = False  # whether the snapshot may name locks that this GPU does not have
        try:
            self._undo = _NOTHING if left_behind is None else Undo.of(left_behind)
        except (LookupError, TypeError, ValueError):
            logger.warning("the journal of %s is damaged: locks can be undone, but application clocks cannot", gpu.uuid)
            self._undo = Undo(core_lock=True, memory_lock=True, site_lock=site_lock)
            self._is_guesswork = True

    @property
    def snapshot(self) -> Snapshot | None:
        return self._undo.snapshot()

    @property
    def memory_is_fixed(self) -> bool:
        """Application clocks, which serve where there are no locks, always include the memory clock."""
        return self._can_lock and (self._gpu.capabilities.memory_is_fixed or not self._can_lock_memory)

    def floor_mhz(self) -> int:
        return 0

    def ceiling(self) -> Clocks:
        self._ceiling = self._ceiling or self._find_ceiling()
        return self._ceiling

    def forget_ceiling(self) -> None:
        self._ceiling = None

    def _find_ceiling(self) -> Clocks:
        core_mhz, mem_mhz = max(self._gpu.table.pairs).core_mhz, self._gpu.table.top.mem_mhz
        found, default = self._found_application_clocks(), self._nvml.default_application_clocks()
        if found and default:
            core_mhz = found.core_mhz if found.core_mhz < default.core_mhz else core_mhz
            mem_mhz = found.mem_mhz if found.mem_mhz < default.mem_mhz else mem_mhz
        return Clocks(core_mhz, mem_mhz)

    def _found_application_clocks(self) -> Clocks | None:
        return self._undo.application_clocks or self._nvml.application_clocks()

    def apply(self, clocks: Clocks, auto_boost: bool) -> None:
        if not auto_boost and self._undo.auto_boost is None and self._nvml.auto_boost():
            self._set(partial(self._nvml.set_auto_boost, False), replace(self._undo, auto_boost=True))
        if clocks == self.clocks:
            return
        refusal = self._lock_core(clocks.core_mhz) if self._can_lock else None
        if self._can_lock and not refusal:
            self.clocks = Clocks(clocks.core_mhz, self._lock_memory(clocks.mem_mhz))
        else:
            self._set_application_clocks(clocks, refusal)
            self.clocks, self._can_lock = clocks, False

    def _lock_core(self, core_mhz: int) -> GpuError | None:
        """Returns the refusal, where application clocks may still serve."""
        if self.clocks and self.clocks.core_mhz == core_mhz:
            return None
        undo = replace(self._undo, core_lock=True, site_lock=self._site_lock)
        return self._set(partial(self._nvml.lock_core, core_mhz, core_mhz), undo)

    def _lock_memory(self, mem_mhz: int) -> int:
        """Returns the memory clock that is then in force."""
        unlocked_mhz = self.ceiling().mem_mhz
        is_in_force = self.clocks and self.clocks.mem_mhz == mem_mhz
        if mem_mhz == unlocked_mhz:
            if self._undo.memory_lock:
                self._nvml.unlock_memory()
                self._record(replace(self._undo, memory_lock=False))
        elif self._can_lock_memory and not is_in_force:
            undo = replace(self._undo, memory_lock=True)
            self._can_lock_memory = not self._set(partial(self._nvml.lock_memory, mem_mhz), undo)
        return mem_mhz if self._can_lock_memory else unlocked_mhz

    def _set_application_clocks(self, clocks: Clocks, locks_refusal: GpuError | None) -> None:
        found, refusal = self._found_application_clocks(), None
        if found:
            undo = replace(self._undo, application_clocks=found)
            refusal = self._set(partial(self._nvml.set_application_clocks, clocks), undo)
        if not found or refusal:
            for error in (locks_refusal, refusal):
                if error and error.kind is ErrorKind.PERMISSION:
                    raise error
            raise ControlError(f"{self._gpu.name} supports neither locked clocks nor application clocks")
        if self._nvml.application_clocks() != clocks:
            raise ControlError(f"{self._gpu.name} takes no locked clocks, and its driver ignores application clocks")

    def _record(self, undo: Undo) -> None:
        if undo != self._undo:
            self._save(undo.snapshot())
            self._undo = undo

    def _set(self, call: Callable[[], None], undo: Undo) -> GpuError | None:
        """Journal, then set. Returns the refusal of a call that the GPU lacks or forbids, and has not taken before."""
        before = self._undo
        self._record(undo)
        try:
            call()
        except GpuError as error:
            if error.kind in CHANGED_NOTHING:
                self._record(before)  # a needless reset would erase someone else's lock
            if error.kind not in _NOT_TO_BE_HAD or undo == before:
                raise
            return error
        return None

    def _undo_lock(self, call: Callable[[], None]) -> None:
        """A keeper can be killed between the journal and learning that the GPU has no locks."""
        try:
            call()
        except GpuError as error:
            has_none = self._is_guesswork or ARCHITECTURES.get(self._nvml.query("GetArchitecture")) in WITHOUT_LOCKS
            if error.kind is not ErrorKind.UNSUPPORTED or not has_none:
                raise

    def _undo_application_clocks(self, found: Clocks) -> None:
        """From Pascal on, setting them turns boost off, even at the defaults. Only a reset turns it on again."""
        if found == self._nvml.default_application_clocks():
            self._nvml.reset_application_clocks()
        else:
            self._nvml.set_application_clocks(found)

    def _steps_back(self) -> Iterator[Callable[[], None]]:
        nvml, undo = self._nvml, self._undo
        if undo.memory_lock:
            yield partial(self._undo_lock, nvml.unlock_memory)
        if undo.core_lock:
            unlock = partial(nvml.lock_core, *undo.site_lock) if undo.site_lock else nvml.unlock_core
            yield partial(self._undo_lock, unlock)
        if undo.application_clocks:
            yield partial(self._undo_application_clocks, undo.application_clocks)
        if undo.auto_boost is not None:
            yield partial(nvml.set_auto_boost, bool(undo.auto_boost))

    def restore(self) -> None:
        self.clocks = None
        failure = None
        for step in self._steps_back():
            try:
                step()
            except GpuError as error:
                failure = error
        if failure:
            raise failure
        self._save(None)
        self._undo, self._is_guesswork = _NOTHING, False
