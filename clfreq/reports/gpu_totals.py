"""The figures of a GPU that several ranks have reported."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from clfreq.reports.words import NO_BASIS, Entry

DIGITS = 6  # of joules and seconds: the shares of a whole number are to add up to it


class _Mean:
    """Weighted by energy. Where there is none, by time, and failing that equally."""

    def __init__(self) -> None:
        self.energy_j = 0.0
        self._time_s = self._count = 0.0
        self._sums: dict[str, tuple[float, float, float]] = {}

    def __bool__(self) -> bool:
        return bool(self._count)

    def add(self, window: Entry, **values: float) -> None:
        energy_j, time_s = window["energy_j"] or 0, window["time_s"]
        self.energy_j += energy_j
        self._time_s += time_s
        self._count += 1
        for name, value in values.items():
            by_energy, by_time, equally = self._sums.get(name, (0, 0, 0))
            self._sums[name] = by_energy + energy_j * value, by_time + time_s * value, equally + value

    def __getitem__(self, name: str) -> float:
        weighted = zip(self._sums[name], (self.energy_j, self._time_s, self._count), strict=True)
        return next(sum_ / weight for sum_, weight in weighted if weight)


class _Totals:
    def __init__(self) -> None:
        self._found: Entry = {"controlled": False, "why_not": None, "switches": 0, "energy_j": None, "counter_j": None}
        self._sums: dict[str, float] = defaultdict(float)
        self._is_timed = True
        self._bases: set[str | None] = set()
        self._forecasts: dict[str, _Mean] = defaultdict(_Mean)
        self._predicted = _Mean()

    def add(self, window: Entry) -> None:
        found = self._found
        found["controlled"] |= window["controlled"]
        found["why_not"] = found["why_not"] or window.get("why_not")
        found["switches"] += window.get("switches", 0)
        if "restored" in window:
            found["restored"] = found.get("restored", True) and window["restored"]
        if "began_unix_s" in window:
            found.setdefault("began_unix_s", window["began_unix_s"])
        else:
            self._is_timed = False
        self._sums["time_s"] += window["time_s"]
        if window["energy_j"] is not None:
            self._sums["energy_j"] += window["energy_j"]
            if window.get("energy_from") and found.get("energy_from") != "power":
                found["energy_from"] = window["energy_from"]
        self._add_saving(window)

    def _add_saving(self, window: Entry) -> None:
        if "saved_j" in window:
            self._sums["saved_j"] += window["saved_j"]
            self._sums["low_j"] += window["saved_interval_j"][0]
            self._sums["high_j"] += window["saved_interval_j"][1]
            slowdown: float = window.get("slowdown", 0)
            self._found["slowdown"] = max(self._found.get("slowdown", slowdown), slowdown)
            self._bases.add(window.get("savings_basis"))
        if saving := window.get("saving"):
            low, high = saving["interval"]
            self._predicted.add(window, saving=saving["share"], low=low, high=high)
        for policy, forecast in window.get("forecast", {}).items():
            low, high = forecast["interval"]
            self._forecasts[policy].add(
                window, saving=forecast["saving"], low=low, high=high, slowdown=forecast["slowdown"]
            )

    def _forecast(self, mean: _Mean) -> Entry:
        """As a share of all the GPU's energy, so that of jobs which have no forecast counts as not saved."""
        energy_j = self._sums.get("energy_j")
        part = mean.energy_j / energy_j if energy_j else 1
        interval = [part * mean["low"], part * mean["high"]]
        return {"saving": part * mean["saving"], "interval": interval, "slowdown": mean["slowdown"]}

    def result(self) -> Entry:
        found, sums = dict(self._found), {name: round(value, DIGITS) for name, value in self._sums.items()}
        found["energy_j"] = sums.get("energy_j")
        if self._is_timed:
            found["time_s"] = sums["time_s"]
        if self._bases:
            claimed = self._bases - {NO_BASIS}
            basis = "measured" if claimed == {"measured"} else "predicted" if claimed else NO_BASIS
            interval_j = [sums["low_j"], sums["high_j"]]
            found |= {"saved_j": sums["saved_j"], "saved_interval_j": interval_j, "savings_basis": basis}
        if mean := self._predicted:
            found["saving"] = {"share": mean["saving"], "interval": [mean["low"], mean["high"]], "basis": "predicted"}
        if self._forecasts:
            found["forecast"] = {policy: self._forecast(mean) for policy, mean in self._forecasts.items()}
        return found


def add_up(windows: Iterable[Entry]) -> Entry:
    """The windows come in the order of their starts, each cut down to its share."""
    totals = _Totals()
    for window in windows:
        totals.add(window)
    return totals.result()
