"""What the model makes of a workload's launches and of its comparisons with stock."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import NamedTuple

import numpy as np

from clfreq.core.clocks import Clocks
from clfreq.core.features import FEATURES
from clfreq.governor.measure.clock_space import ClockSpace
from clfreq.governor.measure.comparison import Comparison
from clfreq.governor.measure.launches import Launch
from clfreq.governor.measure.rates import Ratio
from clfreq.model.curve import Curve
from clfreq.model.evidence import Evidence, Observation, Work

ANALYSED = 0.7  # of a mix's time must have features for the mix to have any
MAX_OBSERVED = 16  # settings that the model is given
LEAST_NOISE = 0.001
USELESS_ENERGY_ERROR = 0.12
VAGUER = 1.3  # a time whose error is this many times its energy's is not divided into that
SURER, MOVED = 1.3, 0.7  # the model is asked again when an error has changed by this factor, or a value by this of it


class Share(NamedTuple):
    """A launch's part in a workload."""

    launch: Launch
    launches: float
    seconds: float


def blend(shares: Sequence[Share]) -> Evidence:
    """That of the average launch."""
    if len(shares) == 1:
        return shares[0].launch.evidence
    known = [share for share in shares if share.launch.evidence.shares]
    if not known or sum(share.seconds for share in known) < ANALYSED * sum(share.seconds for share in shares):
        return Evidence()
    rows = [[(share.launch.evidence.shares or {})[name] for name in FEATURES] for share in known]
    features = np.average(rows, axis=0, weights=[share.seconds + 1e-12 for share in known])
    launches = sum(share.launches for share in shares)
    works = [np.multiply(astuple(work), share.launches) for share in known if (work := share.launch.evidence.work)]
    work = Work(*(np.sum(works, axis=0) / launches).tolist()) if works else None
    return Evidence(dict(zip(FEATURES, features.tolist(), strict=True)), work=work)


def has_changed(old: Ratio | None, new: Ratio | None) -> bool:
    if not old or not new:
        return old != new
    error = max(new.error, 2 * LEAST_NOISE)
    is_surer = not 1 / SURER < max(old.error, 2 * LEAST_NOISE) / error < SURER
    return is_surer or abs(new.value / old.value - 1) > MOVED * error


@dataclass(frozen=True, eq=False)
class Estimate:
    """A snapshot, so its curves are the same whenever they are asked for."""

    space: ClockSpace
    stock: Clocks
    evidence: Evidence
    launch_s: float | None = None  # of the average launch at stock, where it was timed with the GPU to itself
    stock_w: Ratio | None = None
    comparisons: Mapping[Clocks, Comparison] = field(default_factory=dict)  # by the clocks that were reached
    powers: Mapping[Clocks, Ratio] = field(default_factory=dict)  # against stock's, where the speed is yet to show
    _curves: dict[bool, Curve] = field(default_factory=dict)

    def prior(self) -> Curve:
        """Before any reading."""
        return self.space.predict(self.evidence, self.stock)

    def curve(self, on_gpu_alone: bool = False) -> Curve:
        if on_gpu_alone not in self._curves:
            self._curves[on_gpu_alone] = self._fit(on_gpu_alone)
        return self._curves[on_gpu_alone]

    def with_draws(self, draws: int) -> Curve:
        """From what stock alone has shown."""
        return replace(self, powers={})._predict({}, {}, draws)

    def ratios(self, setting: Clocks, on_gpu_alone: bool = False) -> tuple[Ratio, Ratio]:
        """Of time and of energy, by the curve."""
        curve, place = self.curve(on_gpu_alone), self.space.place(setting, self.stock)
        time = Ratio(1 / curve.speedup.item(place), curve.speedup_sd.item(place))
        return time, Ratio(curve.energy.item(place), curve.energy_sd.item(place))

    def _fit(self, on_gpu_alone: bool) -> Curve:
        """The model multiplies a time by a power, so an energy is handed to it as those two.

        Progress can tell an energy well and the time poorly. The power is then taken over the model's own time, or the
        product would lose what is known.
        """
        timed = {at: time for at, one in self.comparisons.items() if (time := one.time(on_gpu_alone))}
        times = dict(sorted(timed.items(), key=lambda item: item[1].error)[:MAX_OBSERVED])
        energies = {at: e for at in times if (e := self.comparisons[at].energy) and e.error < USELESS_ENERGY_ERROR}
        vague = {at: energy for at, energy in energies.items() if times[at].error > VAGUER * energy.error}
        if not vague:
            return self._predict(times, energies)
        by_times = self._predict(times, {})
        for at, energy in vague.items():
            times[at] = Ratio(1 / by_times.speedup.item(self.space.place(at, self.stock)), energy.error / 2)
        return replace(self._predict(times, energies), speedup=by_times.speedup, speedup_sd=by_times.speedup_sd)

    def _predict(self, times: Mapping[Clocks, Ratio], energies: Mapping[Clocks, Ratio], draws: int = 0) -> Curve:
        """The model takes readings for independent, so what all the ratios' errors share is given to stock's."""
        stock_ms, observations = 1e3 * (self.launch_s or 1), []
        if times or self.launch_s:
            for at, time in _with_stock(times, self.stock).items():
                observations.append(Observation(at, time_ms=stock_ms * time.value, noise=time.error))
        if self.stock_w:
            powers = {**self.powers, **{at: _power(energy, times[at]) for at, energy in energies.items()}}
            for at, power in _with_stock(powers, self.stock).items():
                observations.append(Observation(at, power_w=self.stock_w.value * power.value, noise=power.error))
        evidence = replace(self.evidence, observations=observations, times_are_relative=not self.launch_s)
        return self.space.predict(evidence, self.stock, draws)


def _power(energy: Ratio, time: Ratio) -> Ratio:
    return Ratio(energy.value / time.value, math.sqrt(max(energy.error**2 - time.error**2, energy.error**2 / 4)))


def _with_stock(ratios: Mapping[Clocks, Ratio], stock: Clocks) -> dict[Clocks, Ratio]:
    shared = max(min((ratio.error for ratio in ratios.values()), default=0.01) / math.sqrt(2), LEAST_NOISE)
    own = {
        at: Ratio(ratio.value, max(math.sqrt(max(ratio.error**2 - shared**2, 0)), LEAST_NOISE))
        for at, ratio in ratios.items()
    }
    return {**own, stock: Ratio(1, shared)}
