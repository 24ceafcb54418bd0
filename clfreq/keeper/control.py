"""One GPU's setter, tied to the journal and to the site's bounds."""

from __future__ import annotations

import logging
from functools import partial

from clfreq.core.clocks import Clocks
from clfreq.gpu import Gpu
from clfreq.keeper.journal import Journal
from clfreq.keeper.site import SiteRules

logger = logging.getLogger("clfreq")


class ClockControl:
    """For the holder of the state folder's lock. Takes over what the journal holds for the GPU."""

    def __init__(self, gpu: Gpu, journal: Journal, rules: SiteRules) -> None:
        self._uuid, self._rules = gpu.uuid, rules
        self._setter = gpu.setter(journal.read(gpu.uuid), partial(journal.write, gpu.uuid), rules.site_lock)
        self.is_below_stock = not self.is_as_found  # what was left behind is taken to be

    @property
    def clocks(self) -> Clocks | None:
        """In force. None is stock."""
        return self._setter.clocks

    @property
    def is_as_found(self) -> bool:
        return self._setter.snapshot is None

    def forget_bounds(self) -> None:
        """The site may have lowered or raised the GPU."""
        self._setter.forget_ceiling()

    def _highest(self) -> Clocks:
        """That the GPU reaches without clfreq."""
        ceiling, lock = self._setter.ceiling(), self._rules.site_lock
        return Clocks(min(ceiling.core_mhz, lock[1]), ceiling.mem_mhz) if lock else ceiling

    def bounds(self) -> tuple[Clocks, Clocks]:
        """The lowest and highest clocks that a lease may ask for. What the site has lowered stays lowered."""
        rules, ceiling = self._rules, self._highest()
        high_core_mhz = min(ceiling.core_mhz, rules.max_core_mhz)
        low_mem_mhz = ceiling.mem_mhz if self._setter.memory_is_fixed else min(rules.min_mem_mhz, ceiling.mem_mhz)
        low_core_mhz = max(rules.min_core_mhz, self._setter.floor_mhz())
        return Clocks(low_core_mhz, low_mem_mhz), Clocks(high_core_mhz, ceiling.mem_mhz)

    def apply(self, clocks: Clocks, auto_boost: bool = True) -> None:
        before, highest = self.clocks, self._highest()
        self._setter.apply(clocks, auto_boost)
        self.is_below_stock = self.clocks not in (None, highest)
        if self.clocks != before:
            logger.debug("%s is set to %s MHz", self._uuid, self.clocks)

    def restore(self) -> None:
        self._setter.restore()
        self.is_below_stock = False
        logger.debug("%s is restored", self._uuid)
