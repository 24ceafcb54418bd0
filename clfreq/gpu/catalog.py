"""GPUs known by name, and ``device.json`` files that describe others."""

import json
import re
import unicodedata
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from clfreq.core.clocks import Clocks, ClockTable
from clfreq.core.errors import InputError, printable
from clfreq.system.files import MB, read_edited_json

DATA = Path(__file__).parents[1] / "data"
MAX_PAIRS = 20_000
MAX_CLOCK_MHZ, MAX_POWER_W = 50_000, 5000  # far beyond any GPU, and below any value in kHz or mW
FACTS = ("fp32_lanes", "bus_bits", "power_limit_w")


@cache
def _entries() -> dict[str, Any]:
    entries: dict[str, Any] = json.loads((DATA / "gpus.json").read_bytes())["gpus"]
    return entries


def names() -> list[str]:
    return sorted(_entries())


@cache
def plain_name(name: str) -> str:
    """NVML's names add a vendor and a memory size: ``Tesla V100-SXM2-16GB`` is a ``Tesla V100-SXM2``."""
    return re.sub(r"nvidia|geforce|tesla|\b\d+ ?gb|[\W_]", "", name.lower())


@cache
def board(name: str) -> str:
    """One name for the GPUs that share their curves. NVML calls the H100 SXM an ``H100 80GB HBM3`` or an ``H100``."""
    return re.sub(r"^h100(sxm5?|hbm\de?)$", "h100", plain_name(name))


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


@cache
def named(name: str) -> ClockTable:
    entry = _entry(name)
    cores = {int(mem): _expand(runs) for mem, runs in entry["core_mhz_at"].items()}
    stock = Clocks(*entry["stock"]) if "stock" in entry else None
    table = ClockTable.of(entry["name"], entry["architecture"], cores, stock)
    return replace(table, **{fact: entry[fact] for fact in FACTS})


def default_application_clocks(name: str) -> Clocks:
    """What the driver lists as the default, which can lie well below the clock that a busy GPU reaches."""
    entry = _entry(name)
    return Clocks(*entry["default"]) if "default" in entry else named(name).stock


def _whole(value: object, what: str) -> int:
    match = re.fullmatch(r"\s*(\d{1,6}(\.\d*)?)\s*(mhz|w|bits?)?\s*", str(value), re.IGNORECASE)
    if not match or float(match[1]) < 10:
        raise InputError(f"{str(value)[:40]!r} is not {what}")
    return round(float(match[1]))


def _mhz(value: object) -> int:
    if (mhz := _whole(value, "a clock in MHz")) > MAX_CLOCK_MHZ:
        raise InputError(f"no GPU runs at {mhz:,} MHz: is that in kHz?")
    return mhz


def _lower_keys(value: object, what: str) -> dict[str, Any]:
    if not isinstance(value, dict) or not value:
        raise InputError(f"{what} is missing or is not an object")
    return {key.strip().lower(): item for key, item in value.items()}


def read_device(path: Path) -> ClockTable:
    """What the file leaves out of the architecture and ``FACTS`` comes from the known GPU of its name, if any."""
    raw = read_edited_json(path, MB)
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
        facts = {f: _whole(device[f], f"a value for {f!r}") for f in FACTS if device.get(f) not in (None, "")}
        if facts.get("power_limit_w", 0) > MAX_POWER_W:
            raise InputError(f"no GPU has a power limit of {facts['power_limit_w']:,} W: is that in mW?")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    name = printable(device.get("name") or path.resolve().parent.name)
    known: dict[str, Any] = next((e for e in _entries().values() if plain_name(e["name"]) == plain_name(name)), {})
    architecture = str(device.get("architecture") or known.get("architecture", ""))
    architecture = "".join(re.findall(r"\w+", unicodedata.normalize("NFKC", architecture))[:1])  # "Ada Lovelace"
    filled: dict[str, Any] = {fact: facts.get(fact, known.get(fact)) for fact in FACTS}
    return replace(ClockTable.of(name, architecture, cores, stock), **filled)


def is_simulated(path: Path) -> bool:
    """Whether a ``device.json`` that ``read_device`` accepts says so."""
    return str(_lower_keys(read_edited_json(path, MB), "'clocks'").get("simulated")).strip().lower() == "true"


def lookup(gpu: str | Path) -> ClockTable:
    """A known GPU's name, a ``device.json``, or a folder that holds one."""
    path = Path(gpu)
    if str(gpu).strip().lower() in _entries() or not (path.exists() or path.suffix == ".json"):
        return named(str(gpu))
    return read_device(path / "device.json" if path.is_dir() else path)
