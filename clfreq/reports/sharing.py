"""Each rank on a GPU reports all of that GPU's energy. Here every joule goes to one of them, or is split among them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from clfreq.reports.words import NO_BASIS, Entry, no_saving

Span = tuple[float, float, float]  # a start, an end, and an amount that is spread evenly between them


class Claim(NamedTuple):
    """The little of a window that the split needs, since all that overlap are in memory at once."""

    key: int
    began_unix_s: float | None
    time_s: float
    energy_j: float | None
    first_j: float  # the counter at both ends; equal where there is none
    last_j: float
    is_void: bool  # the rank found that no saving can be claimed

    @classmethod
    def of(cls, key: int, window: Entry) -> Claim:
        began_unix_s = window.get("began_unix_s") if "time_s" in window else None
        first_j, last_j = window.get("counter_j") or (0, 0)
        is_void = window.get("savings_basis") == NO_BASIS and bool(window.get("switches", 1))  # else it only observed
        return cls(key, began_unix_s, window.get("time_s", 0), window["energy_j"], first_j, last_j, is_void)


class Share(NamedTuple):
    """What is left of a claim."""

    key: int
    time_s: float
    energy_j: float | None
    is_void: bool  # what one rank has found out about the GPU holds for all that ran beside it

    def of(self, window: Entry) -> Entry:
        """The window's figures, fit to be added up. Its saving shrinks as its energy does, or else as its time."""
        own = window | {"time_s": self.time_s, "energy_j": self.energy_j}
        if "saved_j" not in window:
            return own
        if self.is_void:
            return own | no_saving()
        measure = next((key for key in ("energy_j", "time_s") if window.get(key)), None)
        part = own[measure] / window[measure] if measure else 1
        interval_j = window.get("saved_interval_j", [window["saved_j"]] * 2)
        return own | {"saved_j": part * window["saved_j"], "saved_interval_j": [part * end for end in interval_j]}


def _covered(spans: Sequence[Span]) -> float:
    """Their total, with an overlap counted once. A span that holds another stands for both."""
    total, reached = 0.0, -math.inf
    for start, end, amount in sorted(spans, key=lambda span: (span[0], -span[1], -span[2])):
        if end > reached:
            total += amount if start >= reached else amount * (end - reached) / (end - start)
            reached = end
    return total


def _split(spans: Sequence[Span]) -> list[float]:
    """Each one's part of the total. Where n overlap, each keeps an nth of its amount."""
    changes = Counter(start for start, _, _ in spans)
    changes.subtract(end for _, end, _ in spans)
    kept_up_to: dict[float, float] = {}  # the length that a span from the very start would have kept
    kept, overlapping, previous = 0.0, 0, 0.0
    for edge in sorted(changes):
        kept += (edge - previous) / overlapping if overlapping else 0
        kept_up_to[edge], overlapping, previous = kept, overlapping + changes[edge], edge
    parts = [
        amount * (kept_up_to[end] - kept_up_to[start]) / (end - start) if end > start else amount
        for start, end, amount in spans
    ]
    scale = _covered(spans) / (sum(parts) or 1)  # 1, unless their amounts disagree about an overlap
    return [scale * part for part in parts]


def _times(claim: Claim) -> tuple[float, float]:
    if claim.began_unix_s is None:
        return 0, math.inf
    return claim.began_unix_s, claim.began_unix_s + claim.time_s


def _stretches(claims: Iterable[Claim]) -> Iterator[list[Claim]]:
    """Claims that overlap. Between two stretches, a reload of the driver may have set the counter back."""
    stretch: list[Claim] = []
    reached = -math.inf
    for claim in claims:
        start, end = _times(claim)
        if stretch and start >= reached:
            yield stretch
            stretch = []
        stretch.append(claim)
        reached = max(reached, end)
    yield stretch


def _share_out(stretch: Sequence[Claim]) -> Iterator[Share]:
    def in_time(claim: Claim, amount: float) -> Span:
        """Without times, all are taken to have run at once, so the largest figure stands."""
        return (0, 1, amount) if stretch[0].began_unix_s is None else (*_times(claim), amount)

    times_s = _split([in_time(claim, claim.time_s) for claim in stretch])
    read = [claim for claim in stretch if claim.energy_j is not None]
    if len(read) > 1 and all(claim.first_j < claim.last_j for claim in read):
        energies_j = iter(_split([(claim.first_j, claim.last_j, claim.last_j - claim.first_j) for claim in read]))
    else:
        energies_j = iter(_split([in_time(claim, claim.energy_j or 0) for claim in read]))
    is_void = any(claim.is_void for claim in stretch)
    for claim, time_s in zip(stretch, times_s, strict=True):
        yield Share(claim.key, time_s, None if claim.energy_j is None else next(energies_j), is_void)


def shares(claims: Iterable[Claim]) -> Iterator[Share]:
    """Of one GPU. The claims come in the order of their starts, and those without one first."""
    for stretch in _stretches(claims):
        yield from _share_out(stretch)
