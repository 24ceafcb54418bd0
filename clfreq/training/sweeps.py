"""Measured clock sweeps: a folder with ``device.json``, ``workloads.csv`` and ``sweep.csv``."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TypeVar

from clfreq.core.clocks import Clocks, ClockTable
from clfreq.core.errors import InputError, say
from clfreq.core.features import FEATURES, shares
from clfreq.gpu.catalog import is_simulated, plain_name, read_device
from clfreq.model.evidence import UTILISATIONS, Evidence, Observation, Work
from clfreq.system.tables import Row, read_table
from clfreq.training import plausibility

T = TypeVar("T")

NAMES_SHOWN = 5


@dataclass(frozen=True)
class Workload:
    name: str
    role: str  # micro or app
    evidence: Evidence  # whichever features its row has


@dataclass(frozen=True)
class Measurement:
    clocks: Clocks
    time_ms: float
    energy_mj: float

    @property
    def observation(self) -> Observation:
        return Observation(self.clocks, self.time_ms, self.energy_mj / self.time_ms, is_reached=False)


@dataclass(frozen=True, eq=False)
class Sweep:
    name: str
    table: ClockTable
    workloads: list[Workload]
    measurements: dict[str, list[Measurement]]
    simulated: bool = False

    @property
    def is_of_programs(self) -> bool:
        """Whether its workloads are whole programs, which have no features."""
        return all(workload.evidence == Evidence() for workload in self.workloads)


def _given(row: Row, columns: Iterable[str]) -> dict[str, float]:
    return {column: value for column in columns if (value := row.optional(column)) is not None}


def _evidence(row: Row) -> Evidence:
    counts = _given(row, FEATURES)
    if counts and (lost := [name for name in FEATURES if row.cells.get(name) and name not in counts]):
        raise row.error(
            f"{lost[0]} is {row.cells[lost[0]]!r} beside other shares: give a number, or leave it empty for 0"
        )
    work = _given(row, (field.name for field in fields(Work)))
    fractions = _given(row, (*UTILISATIONS, "fp64_share"))
    for column, value in fractions.items():
        if value > 1.5:  # counters overshoot a little
            raise row.error(f"{column} is {value:g}: give a fraction, or write {value:g}%")
    fp64_share = fractions.pop("fp64_share", None)
    return Evidence(
        shares=shares(counts) if any(counts.values()) else None,
        fp64_share=fp64_share,
        work=Work(**work) if "dram_bytes" in work else None,
        utilisation=fractions or None,
    )


def read_workloads(path: Path) -> list[Workload]:
    workloads: dict[str, Workload] = {}
    for row in read_table(path, ["workload"]):
        name, role = row.text("workload"), row.cells.get("role", "").lower() or "app"
        if name in workloads:
            raise row.error(f"the workload {name!r} is listed twice")
        if role not in ("micro", "app"):
            raise row.error(f"role is {role!r}, not micro or app")
        workloads[name] = Workload(name, role, _evidence(row))
    return list(workloads.values())


def _clocks(row: Row, table: ClockTable) -> Clocks:
    """The memory clock may be left out, for stock's."""
    mem_mhz = row.positive("mem_mhz") if "mem_mhz" in row.columns else table.stock.mem_mhz
    clocks = Clocks(round(row.positive("core_mhz")), round(mem_mhz))
    if clocks.core_mhz not in table.cores.get(clocks.mem_mhz, ()):
        raise row.error(f"{table.name} has no clock pair {clocks} MHz; the nearest is {table.nearest(*clocks)}")
    return clocks


def _rows(path: Path, table: ClockTable) -> list[Row]:
    rows = read_table(path, ["workload", "core_mhz", *["mem_mhz"] * (len(table.cores) > 1), "time_ms"])
    if not {"power_w", "energy_mj"} & rows[0].columns.keys():
        raise InputError(f"{path}, line {rows[0].header_line}: no column named power_w or energy_mj")
    return rows


def _observation(row: Row, table: ClockTable) -> Observation:
    clocks = _clocks(row, table)
    time_ms, power_w, energy_mj = (
        None if row.optional(column) is None else row.positive(column) for column in ("time_ms", "power_w", "energy_mj")
    )
    if energy_mj and time_ms:
        power_w = energy_mj / time_ms
    if power_w:
        plausibility.check_power(row, power_w, table, is_from_energy=bool(energy_mj and time_ms))
    return Observation(clocks, time_ms, power_w, is_reached=False)


def _read_rows(path: Path, table: ClockTable) -> dict[str, list[tuple[Row, Observation]]]:
    by_workload: dict[str, list[tuple[Row, Observation]]] = {}
    for row in _rows(path, table):
        by_workload.setdefault(row.text("workload"), []).append((row, _observation(row, table)))
    for rows in by_workload.values():
        plausibility.check_times(rows)
    return by_workload


def read_observations(path: Path, table: ClockTable) -> dict[str, list[Observation]]:
    """The rows of each workload, whose time or power may be empty."""
    return {name: [seen for _, seen in rows] for name, rows in _read_rows(path, table).items()}


def _measurement(row: Row, seen: Observation) -> Measurement:
    time_ms, power_w = seen.time_ms or row.positive("time_ms"), seen.power_w or row.positive("power_w")
    return Measurement(seen.clocks, time_ms, time_ms * power_w)


def read_measurements(path: Path, table: ClockTable) -> dict[str, list[Measurement]]:
    """The rows of each workload. Energy is time × power where it is not given."""
    return {name: [_measurement(*row) for row in rows] for name, rows in _read_rows(path, table).items()}


def match_rows(rows: Mapping[str, list[T]], names: Sequence[str], path: Path) -> dict[str, list[T]]:
    """The rows of these workloads, in any case of letters where that leaves no doubt. One line names the others."""
    alike: dict[str, list[str]] = {}
    for name in names:
        alike.setdefault(name.casefold(), []).append(name)
    matched: dict[str, list[T]] = {}
    strays = []
    for given, own_rows in rows.items():
        candidates = alike.get(given.casefold(), [])
        if given in candidates or len(candidates) == 1:
            matched.setdefault(given if given in candidates else candidates[0], []).extend(own_rows)
        else:
            strays.append(given)
    if not matched:
        raise InputError(f"{path} has no row whose workload is {' or '.join(names[:3])}; it has {_some_of(strays)}")
    if strays:
        say(f"{path}: passing over the rows of {_some_of(strays)}, since the workloads are {_some_of(names)}")
    return matched


def _some_of(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name[:60]) for name in names[:NAMES_SHOWN])
    return f"{shown} and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else shown


def read_sweep(folder: Path) -> Sweep:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    table = read_device(folder / "device.json")
    workloads = read_workloads(folder / "workloads.csv")
    path = folder / "sweep.csv"
    measurements = match_rows(read_measurements(path, table), [workload.name for workload in workloads], path)
    return Sweep(folder.resolve().name, table, workloads, measurements, is_simulated(folder / "device.json"))


def read_power_curves(folder: Path) -> Sweep:
    """A sweep with no ``workloads.csv``, less the rows that ``throttled.csv`` says missed their clock."""
    table = read_device(folder / "device.json")
    listed = read_table(path, ["workload", "core_mhz"]) if (path := folder / "throttled.csv").exists() else []
    throttled = {(row.text("workload"), row.positive("core_mhz")) for row in listed}
    measurements = {
        name: [row for row in rows if (name, row.clocks.core_mhz) not in throttled]
        for name, rows in read_measurements(folder / "sweep.csv", table).items()
    }
    workloads = [Workload(name, "app", Evidence()) for name in measurements]
    return Sweep(folder.resolve().name, table, workloads, measurements)


def folders_in(paths: Iterable[Path]) -> list[Path]:
    """Each path is a sweep's folder, or a folder of those."""
    found = []
    for path in paths:
        if not path.is_dir():
            raise InputError(f"{path} is not a folder")
        inside = sorted(file.parent for file in path.glob("*/sweep.csv"))
        found += [path] if (path / "sweep.csv").exists() or not inside else inside
    return found


def _merged(first: Sweep, second: Sweep) -> Sweep:
    if first.simulated != second.simulated:
        raise InputError(f"of {first.name} and {second.name}, one is a simulated {first.table.name} and one a real one")
    pairs = tuple(sorted({*first.table.pairs, *second.table.pairs}, key=lambda pair: pair[::-1]))
    names = {workload.name for workload in first.workloads}
    workloads = [*first.workloads, *(workload for workload in second.workloads if workload.name not in names)]
    rows = {w.name: [*first.measurements.get(w.name, ()), *second.measurements.get(w.name, ())] for w in workloads}
    return replace(first, table=replace(first.table, pairs=pairs), workloads=workloads, measurements=rows)


def read_sweeps(paths: Iterable[Path]) -> list[Sweep]:
    """One sweep of kernels and one of whole programs for each GPU, however many folders they were measured into."""
    sweeps: dict[tuple[str, bool], Sweep] = {}
    for sweep in map(read_sweep, dict.fromkeys(folders_in(paths))):
        gpu = plain_name(sweep.table.name), sweep.is_of_programs
        sweeps[gpu] = _merged(sweeps[gpu], sweep) if gpu in sweeps else sweep
    return list(sweeps.values())
