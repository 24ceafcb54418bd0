"""Lowers a card's highest core clock through settings that can be read back, and puts back exactly what was found.

A back end names its card's settings, as ``Dial``s, and says in a ``Control`` which values cap the clock. The journal
holds the values that were found and those that may be ours. Any other value is someone else's, and stays.
"""

from __future__ import annotations

import contextlib
import logging
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from clfreq.core.clocks import Clocks, ClockTable
from clfreq.gpu.base import CHANGED_NOTHING, ErrorKind, GpuError, Overruled, SaveSnapshot, Snapshot

Value = int | str
Values = Mapping[str, Value]  # by the names of dials
PASSING_S = 0.02  # xe lowers its maximum for a moment, or fails to show it, while it flushes a cache

logger = logging.getLogger("clfreq")


@dataclass(frozen=True)
class Dial:
    """One setting. Both calls raise GpuError."""

    path: Path
    read: Callable[[], Value] | None  # None where the driver does not show it
    write: Callable[[Value], None] | None  # None where it is only watched
    is_mode: bool = False  # the others hold only while this one does, and putting it back erases them


@dataclass(frozen=True)
class Control:
    """How a card is capped, given what was found."""

    table: ClockTable
    floor_mhz: int
    ceiling_mhz: int
    found: Values
    capped_at: Callable[[int], Values]  # in the order in which they are to be written


class Surveyed(Protocol):
    name: str

    @property
    def dials(self) -> Mapping[str, Dial]: ...

    def control(self, found: Values) -> Control:
        """Reads what ``found`` lacks. Raises GpuError where the card cannot be controlled."""


def found_in(snapshot: Snapshot | None) -> Values:
    """Nothing, for a damaged one."""
    found = (snapshot or {}).get("found")
    is_sound = isinstance(found, dict) and all(isinstance(value, int | str) for value in found.values())
    return found if found and is_sound else {}


def _look(dial: Dial, expected: list[Value]) -> Value:
    """Only a second look shows that something else is there to stay."""
    assert dial.read
    with contextlib.suppress(GpuError):
        if (value := dial.read()) in expected:
            return value
    time.sleep(PASSING_S)
    return dial.read()


class SysfsSetter:
    memory_is_fixed = True

    def __init__(self, gpu: Surveyed, left_behind: Snapshot | None, save: SaveSnapshot) -> None:
        self.clocks: Clocks | None = None
        self.snapshot = left_behind
        self._gpu, self._save = gpu, save
        self._control: Control | None = None

    # Bounds.

    def _surveyed(self) -> Control:
        self._control = self._control or self._gpu.control(found_in(self.snapshot))
        return self._control

    def floor_mhz(self) -> int:
        return self._surveyed().floor_mhz

    def ceiling(self) -> Clocks:
        control = self._surveyed()
        return Clocks(control.ceiling_mhz, control.table.top.mem_mhz)

    def forget_ceiling(self) -> None:
        if self.snapshot is None:
            self._control = None

    # The journal.

    @property
    def _ours(self) -> dict[str, list[Value]]:
        """For each dial that was written, the values that it may hold because of that, the latest last."""
        return dict((self.snapshot or {}).get("ours", {}))

    def _record(self, ours: Mapping[str, list[Value]] | None) -> None:
        snapshot = None if ours is None else {"found": dict(self._surveyed().found), "ours": ours}
        if snapshot != self.snapshot:
            self._save(snapshot)
            self.snapshot = snapshot

    def _is_damaged(self) -> bool:
        found, ours = found_in(self.snapshot), (self.snapshot or {}).get("ours")
        if not isinstance(ours, dict) or not all(isinstance(values, list) for values in ours.values()):
            return True
        return not found or not set(ours) <= set(found) <= set(self._gpu.dials)

    # Lowering.

    def apply(self, clocks: Clocks, auto_boost: bool) -> None:
        if self.snapshot is not None and not self.clocks:
            self.restore()
        self.forget_ceiling()
        control = self._surveyed()
        self._check_undisturbed()
        if clocks == self.clocks:
            return
        if not control.floor_mhz <= clocks.core_mhz <= control.ceiling_mhz:
            raise GpuError(ErrorKind.INVALID, f"{self._gpu.name} is no longer set to allow {clocks.core_mhz} MHz")
        wanted = control.capped_at(clocks.core_mhz)
        for path in (self._gpu.dials[name].path for name in wanted):
            if not os.access(path, os.W_OK):
                raise GpuError(ErrorKind.PERMISSION, f"cannot write to {path}")
        for name, value in wanted.items():
            if value != self._ours.get(name, [control.found[name]])[-1]:
                self._turn(name, value)
        self._record(self._ours)
        self.clocks = clocks

    def _check_undisturbed(self) -> None:
        for name, found in self._surveyed().found.items():
            dial, expected = self._gpu.dials[name], self._ours.get(name, [found])
            if dial.read and (value := _look(dial, expected)) not in expected:
                raise Overruled(f"someone else has set {dial.path} to {value}, which clfreq leaves as it is")

    def _turn(self, name: str, value: Value) -> None:
        """Journal, then write, then journal what the driver made of it."""
        dial, before = self._gpu.dials[name], self._ours
        assert dial.write
        self._record(before | {name: [*before.get(name, []), value]})
        try:
            dial.write(value)
        except GpuError as error:
            if error.kind in CHANGED_NOTHING:
                self._record(before or None)
            raise
        shown = _look(dial, [value]) if dial.read else value
        self._record(before | {name: [shown, value] if shown != value else [value]})

    # Restoring.

    def restore(self) -> None:
        self.clocks = None
        is_damaged = self.snapshot is not None and self._is_damaged()
        if not is_damaged:
            self._put_back(found_in(self.snapshot), self._ours)
        self._save(None)
        self.snapshot = self._control = None
        if is_damaged:  # no value is safe to guess: it might raise a clock that the owner had lowered
            files = ", ".join(sorted({str(dial.path) for dial in self._gpu.dials.values() if dial.path.exists()}))
            raise GpuError(ErrorKind.FAILED, f"the journal of {self._gpu.name} was damaged: check {files} by hand")

    def _is_theirs(self, name: str, expected: list[Value]) -> bool:
        """What cannot be read is taken to be as clfreq left it."""
        dial = self._gpu.dials[name]
        try:
            return bool(dial.read) and _look(dial, expected) not in expected
        except GpuError:
            return False

    def _put_back(self, found: Values, ours: Mapping[str, list[Value]]) -> None:
        dials = self._gpu.dials
        modes = {name for name in found if dials[name].is_mode}
        if any(self._is_theirs(name, ours.get(name, [found[name]])) for name in modes):
            return  # the driver dropped our cap as the mode changed
        # One that shows what was found is written all the same: amdgpu shows a value before it has been committed.
        theirs = {name for name in found if self._is_theirs(name, [*ours.get(name, []), found[name]])}
        for name in theirs:
            logger.info("leaving %s as someone else has set it", dials[name].path)
        failure = None
        for name in reversed(list(ours)):
            write = dials[name].write
            if write and name not in theirs and not (theirs and name in modes):
                try:
                    write(found[name])
                    failure = None if name in modes else failure
                except GpuError as error:
                    failure = error
        if failure:
            raise failure
