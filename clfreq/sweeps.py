"""Measured clock sweeps: a folder with ``device.json``, ``workloads.csv`` and ``sweep.csv``."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from clfreq.catalog import read_device
from clfreq.clocks import Clocks, ClockTable
from clfreq.errors import InputError
from clfreq.features import FEATURES, shares
from clfreq.tables import read_table


@dataclass(frozen=True)
class Workload:
    name: str
    role: str  # micro or app
    shares: dict[str, float] | None


@dataclass(frozen=True)
class Measurement:
    clocks: Clocks
    time_ms: float
    energy_mj: float


@dataclass(frozen=True)
class Sweep:
    name: str
    table: ClockTable
    workloads: list[Workload]
    measurements: dict[str, list[Measurement]]


def read_workloads(path: Path) -> list[Workload]:
    workloads: dict[str, Workload] = {}
    for row in read_table(path, ["workload"]):
        name, role = row.text("workload"), row.cells.get("role", "").lower() or "app"
        if name in workloads:
            raise row.error(f"the workload {name!r} is listed twice")
        if role not in ("micro", "app"):
            raise row.error(f"role is {role!r}, not micro or app")
        counts = {feature: value for feature in FEATURES if (value := row.optional(feature)) is not None}
        if counts and (missing := [feature for feature in FEATURES if feature not in row.cells]):
            raise row.error(f"some of the ten shares are given, but not {', '.join(missing)}")
        workloads[name] = Workload(name, role, shares(counts) if counts else None)
    return list(workloads.values())


def read_measurements(path: Path, table: ClockTable) -> dict[str, list[Measurement]]:
    """The rows of each workload. Energy is time × power where it is not given."""
    listed = set(table.pairs)
    measurements: dict[str, list[Measurement]] = {}
    for row in read_table(path, ["workload", "core_mhz", "mem_mhz", "time_ms"]):
        clocks = Clocks(round(row.positive("core_mhz")), round(row.positive("mem_mhz")))
        if clocks not in listed:
            raise row.error(f"{table.name} has no clock pair {clocks} MHz; the nearest is {table.nearest(*clocks)}")
        time_ms = row.positive("time_ms")
        energy_mj = row.optional("energy_mj") or time_ms * row.positive("power_w")
        measurements.setdefault(row.text("workload"), []).append(Measurement(clocks, time_ms, energy_mj))
    return measurements


def read_sweep(folder: Path) -> Sweep:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    table = read_device(folder / "device.json")
    workloads = read_workloads(folder / "workloads.csv")
    return Sweep(folder.resolve().name, table, workloads, read_measurements(folder / "sweep.csv", table))
