"""The totals of a GPU that several ranks have reported, each for a window of time, with every joule counted once."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

from clfreq.reports.words import NO_BASIS, Entry, no_saving


def _covered(spans: Iterable[tuple[float, float, float]]) -> float:
    """Each span is a start, an end, and an amount spread evenly between them. An overlap is counted once."""
    total, reached = 0.0, -math.inf
    for start, end, amount in sorted(spans):
        if end > reached:
            total += amount if start >= reached else amount * (end - reached) / (end - start)
            reached = end
    return total


def _times(window: Entry) -> tuple[float, float]:
    return window["began_unix_s"], window["began_unix_s"] + window["time_s"]


def _stretches(windows: Sequence[Entry]) -> Iterator[list[Entry]]:
    """Windows that overlap. Between two stretches, a reload of the driver may have set the counter back."""
    stretch: list[Entry] = []
    reached = -math.inf
    for window in sorted(windows, key=_times):
        if stretch and _times(window)[0] > reached:
            yield stretch
            stretch = []
        stretch.append(window)
        reached = max(reached, _times(window)[1])
    yield stretch


def _energy_j(stretch: Sequence[Entry]) -> float:
    if all(window.get("counter_j") for window in stretch):
        return _covered((first, last, last - first) for first, last in (window["counter_j"] for window in stretch))
    return _covered((*_times(window), window["energy_j"]) for window in stretch)


def totals(windows: Sequence[Entry]) -> Entry:
    read = [window for window in windows if window["energy_j"] is not None]
    found: Entry = {"energy_j": max((window["energy_j"] for window in read), default=None), "counter_j": None}
    if all("began_unix_s" in window and "time_s" in window for window in windows):
        found["began_unix_s"] = min(window["began_unix_s"] for window in windows)
        found["time_s"] = _covered((*_times(window), window["time_s"]) for window in windows)
        found["energy_j"] = sum(map(_energy_j, _stretches(read))) if read else None
    if sources := {window["energy_from"] for window in read if window.get("energy_from")}:
        found["energy_from"] = "power" if "power" in sources else "counter"
    found["switches"] = sum(window.get("switches", 0) for window in windows)
    if saving := [window for window in windows if "saved_j" in window]:
        # Ranks that ran side by side each claim the same saving, so it shrinks as the energy did.
        share = (found["energy_j"] or 0) / (sum(window["energy_j"] for window in read) or 1)
        intervals = [window.get("saved_interval_j", [window["saved_j"]] * 2) for window in saving]
        found["saved_j"] = share * sum(window["saved_j"] for window in saving)
        found["saved_interval_j"] = [share * sum(ends) for ends in zip(*intervals, strict=True)]
        found["slowdown"] = max(window.get("slowdown", 0) for window in saving)
        bases = {window.get("savings_basis") for window in saving}
        found["savings_basis"] = "measured" if bases == {"measured"} else "predicted"
        if NO_BASIS in bases:  # what one rank has found out about the GPU holds for them all
            found |= no_saving()
    return found
