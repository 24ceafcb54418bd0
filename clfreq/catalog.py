"""GPUs known by name, and ``device.json`` files that describe others."""

import json
import re
from functools import cache
from pathlib import Path
from typing import Any

from clfreq.clocks import Clocks, ClockTable
from clfreq.errors import InputError
from clfreq.files import MB, read_json

DATA = Path(__file__).parent / "data"
MAX_PAIRS = 20_000


@cache
def _entries() -> dict[str, Any]:
    entries: dict[str, Any] = json.loads((DATA / "gpus.json").read_bytes())["gpus"]
    return entries


def names() -> list[str]:
    return sorted(_entries())


def _expand(runs: str) -> list[int]:
    """``"135-150/7.5 405"`` is 135, 142, 150 and 405."""
    clocks: list[int] = []
    for run in runs.split():
        first, last, step = map(float, re.split("[-/]", run if "/" in run else f"{run}-{run}/1"))
        clocks += [int(first + i * step) for i in range(round((last - first) / step) + 1)]
    return clocks


def _entry(name: str) -> dict[str, Any]:
    entry: dict[str, Any] | None = _entries().get(name.strip().lower())
    if entry is None:
        raise InputError(f"unknown GPU {name!r}: give a device.json or one of {', '.join(names())}")
    return entry


def named(name: str) -> ClockTable:
    entry = _entry(name)
    cores = {int(mem): _expand(runs) for mem, runs in entry["core_mhz_at"].items()}
    stock = Clocks(*entry["stock"]) if "stock" in entry else None
    return ClockTable.of(entry["name"], entry["architecture"], cores, stock)


def default_application_clocks(name: str) -> Clocks:
    """What the driver lists as the default, which can lie well below the clock that a busy GPU reaches."""
    entry = _entry(name)
    return Clocks(*entry["default"]) if "default" in entry else named(name).stock


def _mhz(value: object) -> int:
    match = re.fullmatch(r"\s*(\d{1,6})(\.0*)?\s*(mhz)?\s*", str(value), re.IGNORECASE)
    if not match or not int(match[1]):
        raise InputError(f"{str(value)[:40]!r} is not a clock in MHz")
    return int(match[1])


def _lower_keys(value: object, what: str) -> dict[str, Any]:
    if not isinstance(value, dict) or not value:
        raise InputError(f"{what} is missing or is not an object")
    return {key.strip().lower(): item for key, item in value.items()}


def read_device(path: Path) -> ClockTable:
    raw = read_json(path, MB)
    try:
        device = _lower_keys(raw, "'clocks'")
        listed = _lower_keys(device.get("clocks"), "'clocks'")
        if not all(isinstance(cores, list) and cores for cores in listed.values()):
            raise InputError("'clocks' must give a list of core clocks for each memory clock")
        if sum(map(len, listed.values())) > MAX_PAIRS:
            raise InputError(f"it lists more than {MAX_PAIRS} clock pairs")
        stock = None
        if device.get("stock") is not None:
            given = _lower_keys(device["stock"], "'stock'")
            if not given.keys() >= set(Clocks._fields):
                raise InputError("'stock' needs 'core_mhz' and 'mem_mhz'")
            stock = Clocks(_mhz(given["core_mhz"]), _mhz(given["mem_mhz"]))
        cores = {_mhz(mem): [_mhz(core) for core in listed[mem]] for mem in listed}
        if stock:
            cores.setdefault(stock.mem_mhz, []).append(stock.core_mhz)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    name = str(device.get("name") or path.resolve().parent.name).strip()
    return ClockTable.of(name, str(device.get("architecture") or "").strip(), cores, stock)


def lookup(gpu: str | Path) -> ClockTable:
    """A known GPU's name, a ``device.json``, or a folder that holds one."""
    path = Path(gpu)
    if str(gpu).strip().lower() in _entries() or not (path.exists() or path.suffix == ".json"):
        return named(str(gpu))
    return read_device(path / "device.json" if path.is_dir() else path)
