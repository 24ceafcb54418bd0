"""Measures kernels' time and energy over a GPU's clocks, which the keeper sets and restores."""

from __future__ import annotations

import contextlib
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from clfreq.core.clocks import Clocks, ClockTable
from clfreq.core.errors import ControlError
from clfreq.gpu import Gpu, Sample, match, open_gpus, readback
from clfreq.keeper import journal
from clfreq.keeper.client import Grant, KeeperClient, is_in_journal, unrestored
from clfreq.keeper.stock_memory import UNDER_LOAD_FROM, StockMemory
from clfreq.training.calibration_bench import POLL_S, Bench, Repeater, devices, identify
from clfreq.training.calibration_folder import Folder
from clfreq.training.cases import Case
from clfreq.training.paper import SAMPLED_PAIRS, sample_pairs
from clfreq.training.sweeps import Measurement

CLOCK_TOLERANCE = 0.01
BELOW_A_CAP = 0.1  # firmware keeps this far from a highest clock, as it sees fit
REACH_S, SETTLE_S = 0.6, 0.05  # the most that a new clock takes to show, and the power's time after that
WARM_UP_S = 1.0  # before stock is read
STILL_S = 1.0  # an energy counter that stays still for so long is no counter
SENSORS_AGREE = 0.25  # within this share of each other
AVERAGED_S = 1.0  # some GPUs' power readings are an average over this time


@dataclass(frozen=True)
class Effort:
    pairs: int = SAMPLED_PAIRS
    window_s: float = 0.55  # it ends with the energy counter's next step, and those are 0.1 s apart


FULL, QUICK = Effort(), Effort(10, 0.25)
Progress = Callable[[str, int, int], None]  # a case's name, the measurements done, and all of them


def find_gpu() -> tuple[Any, Gpu]:
    """An OpenCL device and its GPU: the one that ``CLFREQ_GPU`` names, else the first."""
    gpus, found, forced = open_gpus(journal.look_up), devices(), os.environ.get("CLFREQ_GPU")
    if not found:
        raise ControlError("there is no OpenCL device")
    wanted = match(identify(found[0]), gpus, forced)[0] if forced else None
    for device in found:
        with contextlib.suppress(ControlError):
            gpu = match(identify(device), gpus)[0]
            if wanted in (None, gpu):
                return device, gpu
    return found[0], wanted or match(identify(found[0]), gpus)[0]


def _sample(gpu: Gpu) -> Sample:
    return gpu.capabilities.comparable(gpu.sample())


def _reached(gpu: Gpu, samples: Sequence[Sample], clocks: Clocks, stock: Clocks) -> bool:
    """A clock that cannot be read back is taken on trust. Stock's memory clock may run below any that is listed."""
    core, memory = (statistics.fmean(sample[i] or clocks[i] for sample in samples) / clocks[i] for i in (0, 1))
    least_memory = UNDER_LOAD_FROM if clocks.mem_mhz == stock.mem_mhz else 1 - CLOCK_TOLERANCE
    below, above = (BELOW_A_CAP, readback.CORE_ROUNDING) if gpu.capabilities.sets_a_cap else (CLOCK_TOLERANCE,) * 2
    return -below <= core - 1 <= above and least_memory <= memory <= 1 + CLOCK_TOLERANCE


def _mean_w(samples: Sequence[Sample]) -> float | None:
    watts = [sample.power_w for sample in samples if sample.power_w]
    return statistics.fmean(watts) if watts else None


def _watch(gpu: Gpu, repeater: Repeater, window_s: float) -> tuple[float, list[Sample]]:
    """The mean power, from one step of the energy counter to a later one, or else from samples."""
    samples, steps, start_s, last_j = [], list[tuple[float, float]](), time.monotonic(), gpu.energy_j()
    while True:
        time.sleep(POLL_S)
        repeater.feed()
        samples.append(_sample(gpu))
        energy_j, now_s = gpu.energy_j(), time.monotonic()
        if energy_j is not None and last_j is not None and energy_j > last_j:
            steps.append((now_s, energy_j))
            if now_s - steps[0][0] >= window_s:
                return (energy_j - steps[0][1]) / (now_s - steps[0][0]), samples
        last_j = energy_j
        if now_s - (steps[-1][0] if steps else start_s) > (window_s if energy_j is None else STILL_S):
            if sampled_w := _mean_w(samples):
                return sampled_w, samples
            raise ControlError(f"{gpu.name} reports neither its energy nor its power")


def _agrees(power_w: float, samples: Sequence[Sample]) -> bool:
    return abs(power_w / (_mean_w(samples) or power_w) - 1) <= SENSORS_AGREE


def _watch_twice(gpu: Gpu, repeater: Repeater, window_s: float) -> tuple[float, list[Sample]]:
    """A second, longer look tells a wrong sensor from a counter that jumped once, or from readings that lag."""
    power_w, samples = _watch(gpu, repeater, window_s)
    if not _agrees(power_w, samples):
        repeater.run(AVERAGED_S)
        power_w, samples = _watch(gpu, repeater, max(window_s, FULL.window_s))
    if not _agrees(power_w, samples):
        readings = f"its counter gives {power_w:.0f} W, and its power sensor {_mean_w(samples):.0f} W"
        raise ControlError(f"the energy of {gpu.name} is unknown: {readings}")
    return power_w, samples


def _alone(grant: Grant) -> Grant:
    if grant.standing_down or grant.shared:
        raise ControlError(f"calibration needs the GPU to itself: {grant.standing_down or 'another job has a lease'}")
    return grant


class _Sweeper:
    def __init__(self, gpu: Gpu, keeper: KeeperClient, effort: Effort) -> None:
        self._gpu, self._keeper, self._effort = gpu, keeper, effort
        self._grant = _alone(keeper.lease(gpu, None))
        self._memory = StockMemory(gpu.table)
        self._memory.granted(time.monotonic(), self._grant)

    def find_stock(self, repeater: Repeater) -> Clocks:
        """What the busy GPU reaches by itself."""
        repeater.run(WARM_UP_S)
        table, sample = self._gpu.table, _sample(self._gpu)
        return table.nearest(sample.core_mhz or min(table.stock, self._grant.high).core_mhz, sample.mem_mhz)

    def pairs(self, stock: Clocks) -> list[Clocks]:
        """Stock, and then the fastest first."""
        self._memory.learns_from(time.monotonic(), stock.mem_mhz)
        self._grant = self._memory.as_reached(self._grant)
        cores: dict[int, list[int]] = {}
        for pair in self._gpu.table.pairs:
            if self._grant.allows(pair):
                cores.setdefault(pair.mem_mhz, []).append(pair.core_mhz)
        sampled = sample_pairs(ClockTable.of("", "", cores), self._effort.pairs) if cores else []
        return [stock, *(pair for pair in reversed(sampled) if pair != stock)]

    def measure(self, repeater: Repeater, clocks: Clocks, stock: Clocks) -> Measurement | None:
        """None where the GPU does not hold the clocks. Stock is whatever it makes of the kernel, and always counts."""
        gpu, is_stock = self._gpu, clocks == stock
        asked = self._memory.asking(clocks) if self._grant.allows(clocks) else None
        self._grant = self._memory.as_reached(_alone(self._keeper.lease(gpu, asked, auto_boost=False)))
        if self._grant.clocks != clocks and not is_stock:
            return None
        end_s = time.monotonic() + REACH_S
        while not (reached := _reached(gpu, [_sample(gpu)], clocks, stock)) and time.monotonic() < end_s:
            repeater.run(0)
        if not reached and not is_stock:
            core_mhz = _sample(gpu).core_mhz
            _alone(self._keeper.open(gpu))
            if readback.stays_above(core_mhz, clocks.core_mhz, stock.core_mhz, readback.CORE_ROUNDING):
                raise ControlError(readback.ignored(gpu.name, "core", core_mhz, clocks.core_mhz))
            return None
        repeater.run(SETTLE_S)
        repeater.lap_ms()
        power_w, samples = _watch_twice(gpu, repeater, self._effort.window_s)
        while not (time_ms := repeater.lap_ms()):
            repeater.run(0)
        _alone(self._keeper.open(gpu))
        is_held = is_stock or _reached(gpu, samples, clocks, stock)
        return Measurement(clocks, time_ms, time_ms * power_w) if is_held else None


@contextlib.contextmanager
def _keeper_of(gpu: Gpu) -> Iterator[KeeperClient]:
    """A GPU that is not restored is greater news than whatever else has failed."""
    with contextlib.closing(KeeperClient()) as keeper:
        keeper.open(gpu)
        try:
            yield keeper
        except ControlError:
            _release(keeper, gpu)
            raise
        _release(keeper, gpu)


def _release(keeper: KeeperClient, gpu: Gpu) -> None:
    try:
        keeper.release(gpu)
    except ControlError as error:
        if is_in_journal(gpu):
            raise ControlError(unrestored(gpu, error)) from None


def calibrate(
    device: Any, gpu: Gpu, cases: Sequence[Case], folder: Folder, effort: Effort, progress: Progress | None = None
) -> None:
    """Measures what the folder still lacks. However it ends, the folder is whole and the clocks are restored."""
    if (mode := os.environ.get("CLFREQ_MODE", "").strip().lower()) not in ("", "control"):
        raise ControlError(f"calibration sets clocks, which CLFREQ_MODE={mode} forbids")
    with _keeper_of(gpu) as keeper:
        sweeper, bench = _Sweeper(gpu, keeper, effort), Bench(device)
        if not folder.stock:
            with bench.repeating(cases[0], cases[0].prepare()) as repeater:
                folder.stock = sweeper.find_stock(repeater)
        pairs = sweeper.pairs(folder.stock)
        waiting = [(case, missing) for case in cases if (missing := folder.missing(case, pairs))]
        done = len(cases) * len(pairs) - sum(len(missing) for _, missing in waiting)
        for case, missing in waiting:
            launch = case.prepare()
            description = case.describe(launch)
            with bench.repeating(case, launch) as repeater:
                for clocks in missing:
                    if progress:
                        progress(case.name, done, len(cases) * len(pairs))
                    folder.add(case, description, clocks, sweeper.measure(repeater, clocks, folder.stock))
                    done += 1
