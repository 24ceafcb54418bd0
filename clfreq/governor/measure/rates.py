"""Rates that drift together, such as one workload's speed at each setting, estimated from readings of mixtures.

A Kalman filter. Heat or a busy host moves all the rates by one factor, so a ratio of two is told by readings that lie
close in time, and stays good while the level wanders. Variances are kept in units of the readings' own scatter, which
is learned: how noisy a program is changes the errors, and never which readings count.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

Shares = Mapping[Any, float]  # by the key of each rate

UNKNOWN_VARIANCE = 2e3  # of a new rate, against that of one reading
UNKNOWN_ERROR = 0.5  # and its relative error at least, however steady the readings are
UNREAD_READINGS = 100  # the variance that a rate which was never read adds to a mixture, against that of the reading
FIRST_GUESS_READINGS = 2  # what the guess at the scatter counts for
SCATTER_READINGS = 60  # how many are remembered
DRIFT_READINGS = 4  # the level holds for at least this many
LONGEST_ABSENCE_S = 20.0  # the level drifts no further
SURPRISE_DEVIATIONS = 3.5
SURPRISE_AFTER_READINGS = 3  # before that, the scatter is too little known
WIDEST_SCATTER = 5  # deviations that one reading counts for at most, or a wild one would hide every later step
SLIVER = 0.05  # of a reading; a rate with less evidence rests on when a switch came, and any reading may overrule it
WARMER = 0.015  # a first rate that is this much higher when it is read again was still warming up
WORST_ERROR = 0.3  # a ratio that is less sure is as good as unknown


class Ratio(NamedTuple):
    value: float
    error: float  # the standard error, relative to the value


@dataclass(frozen=True)
class Noise:
    """What is assumed of a kind of reading. All but the time are relative to the reading."""

    first_guess: float  # at the scatter of one
    least: float
    holds_s: float  # the time in which the level drifts by as much as the error of the mean over that time
    tolerance: float  # a smaller step is followed as drift
    starts_late: bool = False  # whether a rate's first readings can hide what it is, as when a backlog builds up
    fastest: Hashable = None  # a rate that no other exceeds, where the very first readings can be too low


class Reading(NamedTuple):
    shares: Shares  # of its time
    rate: float
    seconds: float
    at_s: float
    coarseness: float = 0.0  # the relative error that it is known to have at least

    @property
    def main(self) -> Hashable:
        main: Hashable = max(self.shares, key=self.shares.__getitem__)
        return main


class Rates:
    def __init__(self, noise: Noise, most: int) -> None:
        self.seconds: dict[Hashable, float] = {}  # of clean readings that each rate's evidence is worth
        self.suspect: Reading | None = None  # held back until the next one tells a step from an outlier
        self._noise, self._most = noise, most
        self._places: dict[Hashable, int] = {}
        self._unproven: set[Hashable] = set()  # new since an older rate last showed that the level holds
        self._mean, self._covariance = np.zeros(0), np.zeros((0, 0))
        self._read_s = -math.inf
        self._usual: Hashable = None  # the main rate of the last reading that was taken in, and unmixed
        self._main: Hashable = None  # of the last reading
        self._may_be_cold = False  # the fastest rate came first, and has not been read again after another
        self._squares = self._readings = 0.0  # for the scatter
        self._least_variance = 0.0

    @property
    def _variance(self) -> float:
        """The relative variance of a reading that lasts one second."""
        return max(self._squares / self._readings, self._least_variance)

    def _unknown(self, reading_s: float) -> float:
        """The relative variance of a rate that could be anything."""
        return max(UNKNOWN_VARIANCE / reading_s, UNKNOWN_ERROR**2 / self._variance if self._readings else 0)

    def observe(self, reading: Reading) -> float:
        """Returns the relative size of a step in the level, if this reading confirms one, and otherwise zero."""
        self._drift(reading)
        self._check_warmth(reading)
        surprise = self._surprise(reading)
        unproven = reading.shares.keys() - (self._places.keys() - self._unproven)
        is_step = self.suspect is not None and surprise * self._surprise(self.suspect) > 0
        if self.suspect and not is_step and not self._can_judge(reading, self.suspect, unproven):
            self._update(reading)
            return 0.0
        suspect, self.suspect = self.suspect, None
        if suspect and is_step:
            if self._noise.starts_late and self._usual != suspect.main == reading.main:
                self._forget({reading.main}, reading.seconds)  # it came with the change, so the ratio was wrong
            else:
                self.forget_level(reading.seconds)
                self._forget(self._unproven, reading.seconds)
            self._update(reading)
            return surprise
        if not unproven and not surprise:
            self._unproven.clear()
        if suspect:
            self._update(suspect)
        if surprise and not suspect:
            self.suspect = reading
        else:
            self._update(reading)
        return 0.0

    def _can_judge(self, reading: Reading, suspect: Reading, unproven: Set[Hashable]) -> bool:
        """A rate that is barely known would take up the difference, and an unproven one may have done so already."""
        others = unproven - {suspect.main}
        if reading.main != suspect.main:
            return not others
        return all(self.seconds.get(key, 0) >= reading.seconds * reading.shares[key] for key in others)

    def _check_warmth(self, reading: Reading) -> None:
        """A warm-up can last through all the first readings of the fastest rate, and the others then seem as fast."""
        fastest, is_change = self._noise.fastest, reading.main != self._main
        self._main = reading.main
        if not self._places:
            self._may_be_cold = reading.main == fastest
        if not self._may_be_cold or not (first := self.value({fastest: 1})):
            return
        scatter = math.sqrt(self._variance / reading.seconds)
        warm = first * (1 + max(self._noise.tolerance, SURPRISE_DEVIATIONS * scatter))
        if reading.main != fastest and reading.rate > warm:
            self._discard({key for key in self._places if self.value({key: 1}) <= warm}, reading.seconds)
        elif reading.main == fastest and is_change and (expected := self.value(reading.shares)):
            self._may_be_cold = False
            if reading.rate > expected * (1 + WARMER):
                self._discard({fastest}, reading.seconds)

    def _discard(self, keys: Set[Hashable], reading_s: float) -> None:
        """These rates count as never read."""
        self._forget(keys, reading_s)
        self.seconds.update(dict.fromkeys(keys, 0.0))
        if self.suspect and self.suspect.main in keys:
            self.suspect = None

    def _drift(self, reading: Reading) -> None:
        passed_s = min(max(reading.at_s - self._read_s, 0), LONGEST_ABSENCE_S)
        holds_s = max(self._noise.holds_s, DRIFT_READINGS * reading.seconds)
        self._covariance += self._mean[:, None] * (self._mean * (passed_s / holds_s**2))
        self._read_s = reading.at_s

    def forget_level(self, reading_s: float) -> None:
        self._covariance += np.outer(self._mean, self._mean) * self._unknown(reading_s)

    def _forget(self, keys: Iterable[Hashable], reading_s: float) -> None:
        """A new rate may have been read before a step or after it, or its own first readings were the odd ones."""
        for key in keys:
            place = self._places[key]
            self._covariance[place, place] += self._mean[place] ** 2 * self._unknown(reading_s)

    def _surprise(self, reading: Reading) -> float:
        """Its relative difference from what was expected, or zero if chance or drift explains that."""
        expected = self.value(reading.shares)
        if not expected:
            return 0.0
        difference = reading.rate / expected - 1
        is_early = self._readings < FIRST_GUESS_READINGS + SURPRISE_AFTER_READINGS
        may_be_warming = self._noise.fastest is not None and difference > 0
        if is_early and not may_be_warming:  # a cold start must not be learned as scatter
            return 0.0
        if abs(difference) < self._noise.tolerance or self.seconds[reading.main] < SLIVER * reading.seconds:
            return 0.0
        doubt = self._covary(reading.shares, reading.shares) / expected**2 + 1 / reading.seconds
        return difference if difference**2 > SURPRISE_DEVIATIONS**2 * doubt * self._variance else 0.0

    def _update(self, reading: Reading) -> None:
        for key in reading.shares:
            if key not in self._places:
                self._admit(key, reading)
        self._credit(reading)
        if len(reading.shares) == 1:
            self._usual = reading.main
        row = np.zeros(len(self._mean))
        for key, share in reading.shares.items():
            row[self._places[key]] = share
        expected = float(row @ self._mean)
        spread = self._covariance @ row
        own = max(expected, reading.rate / 2) ** 2 / reading.seconds
        total = max(float(row @ spread), 0) + own
        self._mean += spread * ((reading.rate - expected) / total)
        self._covariance -= spread[:, None] * (spread / total)
        self._learn_scatter(reading, (reading.rate - expected) ** 2 / total, is_repeat=total < 10 * own)

    def _credit(self, reading: Reading) -> None:
        """A mixture tells of one rate only as far as the others in it are known."""
        least_s = reading.seconds / UNREAD_READINGS
        doubts = {key: share**2 / max(self.seconds[key], least_s) for key, share in reading.shares.items()}
        for key, share in reading.shares.items():
            self.seconds[key] += share**2 / (1 / reading.seconds + sum(doubts.values()) - doubts[key])

    def _learn_scatter(self, reading: Reading, square: float, is_repeat: bool) -> None:
        least = max(self._noise.least, reading.coarseness) ** 2 * reading.seconds
        if not self._readings:
            self._readings, self._least_variance = FIRST_GUESS_READINGS, least
            self._squares = FIRST_GUESS_READINGS * self._noise.first_guess**2 * reading.seconds
        if is_repeat:
            keep = 1 - 1 / SCATTER_READINGS
            self._squares = keep * self._squares + min(square, WIDEST_SCATTER**2 * self._variance)
            self._readings = keep * self._readings + 1
            self._least_variance += (least - self._least_variance) / self._readings

    def _admit(self, key: Hashable, reading: Reading) -> None:
        if len(self._places) >= self._most:
            self._evict(min(self._places.keys() - reading.shares.keys(), key=self._worth))
        if self._places:
            self._unproven.add(key)
        self._places[key], self.seconds[key] = len(self._mean), 0.0
        self._mean = np.append(self._mean, reading.rate)
        covariance = np.zeros((len(self._mean), len(self._mean)))
        covariance[:-1, :-1] = self._covariance
        covariance[-1, -1] = reading.rate**2 * self._unknown(reading.seconds)
        self._covariance = covariance

    def _worth(self, key: Hashable) -> tuple[bool, float, int]:
        """The newer half is kept, so that a newcomer gets its chance."""
        place = self._places[key]
        return place >= self._most // 2, self.seconds[key], place

    def _evict(self, key: Hashable) -> None:
        place = self._places.pop(key)
        del self.seconds[key]
        self._unproven.discard(key)
        self._places = {other: i for i, other in enumerate(self._places)}
        self._mean = np.delete(self._mean, place)
        self._covariance = np.delete(np.delete(self._covariance, place, 0), place, 1)

    def value(self, shares: Shares) -> float:
        """Of a mixture. Zero if one of its rates has never been read."""
        total = 0.0
        for key, share in shares.items():
            if key not in self._places:
                return 0.0
            total += share * self._mean.item(self._places[key])
        return max(total, 0.0)

    def _covary(self, these: Shares, those: Shares) -> float:
        places, covariance = self._places, self._covariance.item
        return sum(a * b * covariance(places[i], places[j]) for i, a in these.items() for j, b in those.items())

    def error(self, shares: Shares) -> float:
        """The relative standard error of ``value``."""
        value = self.value(shares)
        return math.sqrt(max(self._covary(shares, shares), 0) * self._variance) / value if value else math.inf

    def total(self, factors: Shares) -> tuple[float, float]:
        """Of rates by these factors, which may be negative, and its standard error. Zeros if one was never read."""
        if not factors or not factors.keys() <= self._places.keys():
            return 0.0, 0.0
        total = sum(factor * self._mean.item(self._places[key]) for key, factor in factors.items())
        return total, math.sqrt(max(self._covary(factors, factors), 0) * self._variance)

    def ratio(self, above: Shares, below: Shares) -> Ratio | None:
        top, bottom = self.value(above), self.value(below)
        if not top or not bottom:
            return None
        difference = {key: share / top for key, share in above.items()}
        for key, share in below.items():
            difference[key] = difference.get(key, 0) - share / bottom
        error = math.sqrt(max(self._covary(difference, difference), 0) * self._variance)
        return Ratio(top / bottom, error) if error < WORST_ERROR else None
