"""``clfreq status``."""

from __future__ import annotations

import argparse
import contextlib
import json
import logging
from typing import Any

from clfreq.core.clocks import NO_MEMORY_CLOCK
from clfreq.core.errors import printable
from clfreq.gpu import Gpu, GpuError, Sample, open_gpus
from clfreq.keeper.client import KeeperClient, KeeperGone
from clfreq.keeper.journal import Journal
from clfreq.keeper.state_folder import StateFolder
from clfreq.wire.keeper import GpuStatus

_KEEPERS = {
    "service": "The service is running.",
    "job": "A job's own keeper is running.",
    None: "No keeper is running.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def _describe(gpu: Gpu, kept: GpuStatus, is_in_journal: bool) -> dict[str, Any]:
    sample, load, is_asleep = Sample(None, None, None), None, gpu.is_asleep()
    with contextlib.suppress(GpuError):
        if not is_asleep:
            load = gpu.load()  # first, since a counter gives the power only over such a time
            sample = gpu.sample()
    identity = {"uuid": gpu.uuid, "name": gpu.name, "vendor": gpu.vendor, "pci": gpu.pci, "simulated": gpu.simulated}
    readings = {"asleep": is_asleep, **sample._asdict(), "load": load}
    is_left_behind = is_in_journal and not kept.clocks and not kept.leases
    return {**identity, **readings, **kept.to_json(), "left_behind": is_left_behind}


def _status() -> dict[str, Any]:
    gpus, keeper, kept = open_gpus(), None, {}
    with contextlib.closing(StateFolder.open()) as folder:
        before = Journal(folder).left_behind()
        with contextlib.suppress(KeeperGone), contextlib.closing(KeeperClient(start=False)) as client:
            keeper, kept = "service" if client.is_service else "job", client.status()
        stayed = set(before).intersection(Journal(folder).left_behind() if before else ())  # leases come and go
    described = [_describe(gpu, kept.get(gpu.uuid, GpuStatus()), gpu.uuid in stayed) for gpu in gpus]
    return {"format": 1, "keeper": keeper, "gpus": described}


def _mhz(clocks: dict[str, Any] | None) -> str:
    if not clocks:
        return "stock"
    memory = "" if clocks["mem_mhz"] in (None, NO_MEMORY_CLOCK) else f"/{clocks['mem_mhz']}"
    return f"{'?' if clocks['core_mhz'] is None else clocks['core_mhz']}{memory} MHz"


def _lines(gpu: dict[str, Any]) -> list[str]:
    power = "" if gpu["power_w"] is None else f", {gpu['power_w']:.0f} W"
    load = "" if gpu["load"] is None else f", {gpu['load']:.0%} busy"
    address = f", at {gpu['pci']}" if gpu["pci"] else ""
    lines = [f"{printable(gpu['name'])}{' (simulated)' * gpu['simulated']}, {gpu['uuid']}{address}"]
    lines.append("  asleep" if gpu["asleep"] else f"  now at {_mhz(gpu)}{power}{load}")
    if gpu["set"]:
        lines.append(f"  set to {_mhz(gpu['set'])}")
    for lease in gpu["leases"]:
        processes = "".join(f", process {pid}" for pid in lease["pids"])
        lines.append(f"  lease for {_mhz(lease['clocks'])}: user {lease['uid']}{processes}")
    if gpu["standing_down"]:
        lines.append(f"  standing down: {gpu['standing_down']}")
    if gpu["left_behind"]:
        lines.append("  clocks were left behind: run `clfreq reset`")
    return lines


def run(args: argparse.Namespace) -> int:
    logging.basicConfig(format="clfreq: %(message)s")
    status = _status()
    if args.json:
        print(json.dumps(status))
    else:
        print(_KEEPERS[status["keeper"]], *(line for gpu in status["gpus"] for line in _lines(gpu)), sep="\n")
    return 0
