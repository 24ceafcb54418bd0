"""Predictions for kernels that have not run: the Pareto set, and each policy's choice. Needs no GPU."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from clfreq.analysis import Kernel, analyse_file, analyse_source, launch
from clfreq.core.clocks import Clocks, ClockTable
from clfreq.core.errors import InputError
from clfreq.core.policy import POLICIES, Policy
from clfreq.gpu import catalog
from clfreq.model import library, pareto
from clfreq.model.curve import INTERVAL_90, Floats
from clfreq.model.evidence import Evidence, Work
from clfreq.reports import symbols

Interval = tuple[float, float]


@dataclass(frozen=True)
class Point:
    """Relative to stock. The intervals should hold 90% of measurements; the paper's model states none."""

    core_mhz: int
    mem_mhz: int
    speedup: float
    energy: float
    pareto: bool
    speedup_interval: Interval | None
    energy_interval: Interval | None


@dataclass(frozen=True)
class Prediction:
    name: str
    features: dict[str, float]  # the ten shares, if they are known
    basis: str
    points: list[Point] = field(repr=False)
    choices: dict[str, Clocks]
    symbol: str | None = None  # of a C++ kernel, whose name is this demangled
    # What loops' trip counts depend on but was not given, and the value taken: None where each loop counted once.
    guessed_bounds: dict[str, float | None] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "symbol": self.symbol,
            "features": dict(self.features),
            "guessed_bounds": dict(self.guessed_bounds),
            "basis": self.basis,
            "points": [
                {key: list(value) if isinstance(value, tuple) else value for key, value in vars(point).items()}
                for point in self.points
            ],
            "choices": {policy: clocks._asdict() for policy, clocks in self.choices.items()},
        }


@dataclass(frozen=True)
class Subject:
    """A kernel or a row of features."""

    name: str
    features: Mapping[str, float]
    evidence: Evidence
    symbol: str | None = None
    guessed_bounds: Mapping[str, float | None] = field(default_factory=dict)


def table_of(gpu: str | Path | None) -> ClockTable:
    if gpu is not None:
        return catalog.lookup(gpu)
    from clfreq.gpu import local_table  # NVML is loaded only where it is needed

    return local_table()


def _subject(kernel: Kernel, evidence: Evidence, guessed_bounds: Mapping[str, float | None]) -> Subject:
    demangled = symbols.demangle(kernel.name)
    symbol = kernel.name if demangled else None
    return Subject(demangled or kernel.name, kernel.shares, evidence, symbol, guessed_bounds)


def subjects(kernels: Sequence[Kernel], global_size: Sequence[int] | None, args: Mapping[str, float]) -> list[Subject]:
    """Each kernel gets those of the arguments that it has. One that no kernel has is an error."""
    if not global_size and not args:
        return [
            _subject(k, Evidence(k.shares, k.fp64_share), dict.fromkeys(launch.guessed_bounds(k, None, {})))
            for k in kernels
        ]
    strays = set(args).difference(*map(launch.scalars_of, kernels))
    found = []
    for kernel in kernels:
        own = {name: value for name, value in args.items() if name in strays or name in launch.scalars_of(kernel)}
        shares, fp64_share, work = launch.describe(kernel, global_size, own)
        guesses = launch.guessed_bounds(kernel, global_size, own)
        found.append(_subject(kernel, Evidence(shares, fp64_share, Work(**work)), guesses))
    return found


def _intervals(values: Floats, sd: Floats) -> Sequence[Interval | None]:
    factor = np.exp(INTERVAL_90 * sd)
    return (
        list(zip((values / factor).tolist(), (values * factor).tolist(), strict=True)) if sd.any() else [None] * len(sd)
    )


def predict_one(
    subject: Subject, table: ClockTable, model: library.Model, max_slowdown: float | None = None
) -> Prediction:
    curve = model.predict(subject.evidence, table)
    columns = curve.speedup.tolist(), curve.energy.tolist(), pareto.front(curve).tolist()
    intervals = _intervals(curve.speedup, curve.speedup_sd), _intervals(curve.energy, curve.energy_sd)
    points = [Point(*pair, *values) for pair, *values in zip(table.pairs, *columns, *intervals, strict=True)]
    choices = {name: pareto.choose(curve, Policy(name, max_slowdown)) for name in POLICIES}
    features, guesses = dict(subject.features), dict(subject.guessed_bounds)
    return Prediction(subject.name, features, curve.basis, points, choices, subject.symbol, guesses)


def predict(
    source: str | bytes | Path,
    gpu: str | Path | None = None,
    *,
    options: str = "",
    global_size: Sequence[int] | int | None = None,
    args: Mapping[str, float] | None = None,
    model: str | Path = "default",
) -> list[Prediction]:
    """One prediction for each kernel of some OpenCL C, or of the file at a ``Path``.

    ``gpu`` is a known GPU's name or a ``device.json``; without it, the GPU in the machine. ``global_size`` and the
    scalar ``args``, by names such as ``n`` or ``p.steps``, describe a launch. Raises ``InputError`` with the cause.
    """
    table = table_of(gpu)
    found = library.find(table, model)
    kernels = analyse_file(source, options) if isinstance(source, Path) else analyse_source(source, options)
    sizes = None if global_size is None else [int(size) for size in np.atleast_1d(global_size)]
    for name, value in (args or {}).items():
        if not isinstance(value, numbers.Real):
            raise InputError(f"the argument {name} is {value!r}, not a number")
    return [predict_one(subject, table, found) for subject in subjects(kernels, sizes, args or {})]
