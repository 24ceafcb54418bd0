"""``clfreq reset``."""

from __future__ import annotations

import argparse
import contextlib
import json
import os

from clfreq.errors import ControlError, printable, say
from clfreq.gpu import Gpu, open_gpus
from clfreq.keeper.client import KeeperClient
from clfreq.keeper.control import Control
from clfreq.keeper.home import Home
from clfreq.keeper.journal import Journal
from clfreq.keeper.site import Site


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpus", metavar="LIST", help="only these, by UUID or by the N of /dev/nvidiaN, with commas")
    parser.add_argument("--json", action="store_true", help="print JSON")


def _is_named(gpu: Gpu, names: str | None) -> bool:
    own = {gpu.uuid.lower(), gpu.device_file.name.removeprefix("nvidia") if gpu.device_file else ""} - {""}
    return names is None or bool(own & {name.strip() for name in names.lower().split(",")})


def _through_keeper(gpu: Gpu) -> str:
    with contextlib.closing(KeeperClient(start=False)) as keeper:
        reply = keeper.reset(gpu)
    if not reply["clean"] and not reply["leases"]:
        raise ControlError(f"the keeper cannot restore {gpu.uuid}")
    return "in use" if reply["leases"] else "restored"


def run(args: argparse.Namespace) -> int:
    outcomes: dict[str, str] = {}
    with contextlib.closing(Home.open()) as home:
        journal = Journal(home)
        lock = home.try_lock() if journal.uuids() and home.owner == os.geteuid() else None
        gpus = {gpu.uuid: gpu for gpu in open_gpus()} if journal.uuids() else {}
        for uuid in journal.uuids():
            try:
                if uuid not in gpus and args.gpus is None:
                    raise ControlError(f"the journal names {uuid}, which NVML does not list")
                if uuid not in gpus or not _is_named(gpus[uuid], args.gpus):
                    continue
                if os.environ.get("CLFREQ_MODE", "").strip().lower() == "observe":
                    raise ControlError(f"restoring {uuid} calls a setter, which CLFREQ_MODE=observe forbids")
                if lock is None:
                    outcomes[uuid] = _through_keeper(gpus[uuid])
                else:
                    control = Control(gpus[uuid], journal, Site())
                    outcomes[uuid] = "left over from another boot" if control.is_clean else "restored"
                    control.restore()
            except ControlError as error:
                outcomes[uuid] = "failed"
                say(error)
        if lock is not None:
            os.close(lock)
    if args.json:
        print(json.dumps({"format": 1, "gpus": [{"uuid": uuid, "outcome": what} for uuid, what in outcomes.items()]}))
    else:
        print(
            *[f"{printable(uuid)}: {what}" for uuid, what in outcomes.items()] or ["Nothing was left behind."], sep="\n"
        )
    return int("failed" in outcomes.values())
