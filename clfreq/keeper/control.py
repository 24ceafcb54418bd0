"""One GPU's clocks: journal, set, and put back."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from clfreq.core.clocks import Clocks
from clfreq.core.errors import ControlError
from clfreq.gpu import Gpu, GpuError
from clfreq.keeper.journal import Journal, Undo, log
from clfreq.keeper.site import Site

_CHANGED_NOTHING = ("unsupported", "permission", "invalid")
_NOTHING = Undo()


class Control:
    def __init__(self, gpu: Gpu, journal: Journal, site: Site) -> None:
        self.gpu = gpu
        self.clocks: Clocks | None = None  # in force
        self._journal = journal
        self._site = site
        self._undo = journal.read(gpu.uuid, site.site_lock)
        self._can_lock = self._can_lock_memory = True  # until the GPU says otherwise
        self._ceiling: Clocks | None = None

    @property
    def is_clean(self) -> bool:
        return self._undo == _NOTHING

    def look_again(self) -> None:
        """The site may have changed its application clocks."""
        self._ceiling = None

    def _find_ceiling(self) -> Clocks:
        gpu, site = self.gpu, self._site
        core_mhz, mem_mhz = max(gpu.table.pairs).core_mhz, gpu.table.top.mem_mhz
        found, default = self._undo.application_clocks or gpu.application_clocks(), gpu.application_clocks(default=True)
        if found and default:
            core_mhz = found[0] if found[0] < default.core_mhz else core_mhz
            mem_mhz = found[1] if found[1] < default.mem_mhz else mem_mhz
        return Clocks(min(core_mhz, site.max_core_mhz, site.site_lock[1] if site.site_lock else core_mhz), mem_mhz)

    def limits(self) -> tuple[Clocks, Clocks]:
        """The lowest and highest clocks that a lease may ask for. What the site has lowered stays lowered."""
        high = self._ceiling = self._ceiling or self._find_ceiling()
        is_fixed = self._can_lock and (self.gpu.memory_is_fixed or not self._can_lock_memory)
        low_mem_mhz = high.mem_mhz if is_fixed else min(self._site.min_mem_mhz, high.mem_mhz)
        return Clocks(self._site.min_core_mhz, low_mem_mhz), high

    def apply(self, clocks: Clocks, auto_boost: bool = True) -> None:
        """Where the memory clock turns out to be fixed, only the core clock is set."""
        if not auto_boost and self._undo.auto_boost is None and self.gpu.auto_boost():
            self._try(lambda: self.gpu.set_auto_boost(False), auto_boost=True)
        if clocks == self.clocks:
            return
        core_mhz = clocks.core_mhz
        if self._can_lock and (self.clocks is None or core_mhz != self.clocks.core_mhz):
            site_lock = self._site.site_lock
            self._can_lock = self._try(
                lambda: self.gpu.lock_core(core_mhz, core_mhz), core_lock=True, site_lock=site_lock
            )
        if self._can_lock:
            clocks = Clocks(core_mhz, self._apply_memory(clocks.mem_mhz))
        else:
            self._apply_application_clocks(clocks)
        self.clocks = clocks
        log.debug("%s is set to %s MHz", self.gpu.uuid, clocks)

    def _apply_memory(self, mem_mhz: int) -> int:
        found_mhz = self.limits()[1].mem_mhz
        if mem_mhz == found_mhz:
            if self._undo.memory_lock:
                self.gpu.unlock_memory()
                self._record(memory_lock=False)
        elif self._can_lock_memory and not (self.clocks and self.clocks.mem_mhz == mem_mhz):
            self._can_lock_memory = self._try(lambda: self.gpu.lock_memory(mem_mhz), memory_lock=True)
        return mem_mhz if self._can_lock_memory else found_mhz

    def _apply_application_clocks(self, clocks: Clocks) -> None:
        found = self._undo.application_clocks or self.gpu.application_clocks()
        if not found or not self._try(lambda: self.gpu.set_application_clocks(clocks), application_clocks=found):
            raise ControlError(f"{self.gpu.name} supports neither locked clocks nor application clocks")
        if self.gpu.application_clocks() != clocks:
            raise ControlError(f"{self.gpu.name} has no locked clocks, and its driver ignores application clocks")

    def _record(self, **changes: Any) -> None:
        if any(getattr(self._undo, name) != value for name, value in changes.items()):
            undo = replace(self._undo, **changes)
            self._journal.write(self.gpu.uuid, undo)
            self._undo = undo

    def _try(self, setter: Callable[[], None], **undo: Any) -> bool:
        """Journal, then set. False where the GPU lacks the setter."""
        before = {name: getattr(self._undo, name) for name in undo}
        self._record(**undo)
        try:
            setter()
        except GpuError as error:
            if error.kind in _CHANGED_NOTHING:
                self._record(**before)  # a needless reset would erase someone else's lock
            if error.kind != "unsupported":
                raise
            return False
        return True

    def restore(self) -> None:
        """Takes every step even if one fails. Then the journal stays, and this can be called again."""
        gpu, undo = self.gpu, self._undo
        self.clocks = None
        steps: list[tuple[object, Callable[[], None]]] = [
            (undo.memory_lock, gpu.unlock_memory),
            (undo.core_lock, lambda: gpu.lock_core(*undo.site_lock) if undo.site_lock else gpu.unlock_core()),
            (undo.application_clocks, lambda: gpu.set_application_clocks(Clocks(*undo.application_clocks or (0, 0)))),
            (undo.auto_boost is not None, lambda: gpu.set_auto_boost(bool(undo.auto_boost))),
        ]
        failure = None
        for needed, step in steps:
            try:
                if needed:
                    step()
            except GpuError as error:
                failure = failure if error.kind == "unsupported" else error
        if failure:
            raise failure
        self._journal.write(gpu.uuid, _NOTHING)
        self._undo = _NOTHING
        log.debug("%s is restored", gpu.uuid)
