"""``clfreq reset``."""

from __future__ import annotations

import argparse
import contextlib
import json
import logging
import os
import time

from clfreq.core.errors import ControlError, InputError, printable, say
from clfreq.gpu import Gpu, is_named, open_gpus
from clfreq.keeper import site
from clfreq.keeper.client import PATIENCE_S, KeeperClient, KeeperGone
from clfreq.keeper.control import ClockControl
from clfreq.keeper.journal import Journal
from clfreq.keeper.state_folder import StateFolder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gpus", metavar="LIST", help="only these, with commas: UUIDs, PCI addresses, or the N of /dev/nvidiaN"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def _named(gpus: list[Gpu], names: str) -> list[str]:
    wanted = names.lower().replace(",", " ").split()
    known = {name: gpu.uuid for name in wanted for gpu in gpus if is_named(gpu, name)}
    known |= {gpu.device_file.name.removeprefix("nvidia"): gpu.uuid for gpu in gpus if gpu.device_file}
    if unknown := [name for name in wanted if name not in known]:
        if len(unknown) == len(wanted):
            raise InputError(f"--gpus names {unknown[0]}, which the driver does not list")
        say(
            f"passing over {', '.join(unknown)}, which the driver does not list"
        )  # a lost GPU must not hold up the others
    return [known[name] for name in wanted if name in known]


def _directly(gpu: Gpu, folder: StateFolder) -> str:
    rules = site.SiteRules()
    with contextlib.suppress(InputError):  # only a damaged entry needs the site's lock
        rules = site.read_site()
    control = ClockControl(gpu, Journal(folder), rules)
    outcome = "left over from another boot" if control.is_as_found else "restored"
    control.restore()
    return outcome


def _unlisted(uuid: str, folder: StateFolder) -> str:
    """A card may have had another UUID in another boot."""
    journal = Journal(folder)
    if journal.read(uuid) is not None:
        raise ControlError(f"the journal names {uuid}, which the driver does not list")
    journal.write(uuid, None)
    return "left over from another boot"


def _through_keeper(gpu: Gpu) -> str:
    with contextlib.closing(KeeperClient(start=False)) as keeper:
        reply = keeper.reset(gpu)
    if not reply.clean and not reply.leases:
        raise ControlError(f"the keeper cannot restore {gpu.uuid}")
    return "in use" if reply.leases else "restored"


def _reset(gpu: Gpu, folder: StateFolder) -> str:
    if os.environ.get("CLFREQ_MODE", "").strip().lower() == "observe":
        raise ControlError(f"restoring {gpu.uuid} calls a setter, which CLFREQ_MODE=observe forbids")
    deadline = time.monotonic() + PATIENCE_S
    while True:
        try:
            return _through_keeper(gpu)
        except KeeperGone:
            if folder.owner != os.geteuid():
                raise ControlError(
                    f"only user {folder.owner} can undo the journal in {folder.name}: use sudo"
                ) from None
            if time.monotonic() > deadline:
                raise
        if (lock := folder.try_lock()) is not None:
            try:
                return _directly(gpu, folder)
            finally:
                os.close(lock)
        time.sleep(0.01)  # a keeper is just starting or leaving


def run(args: argparse.Namespace) -> int:
    logging.basicConfig(format="clfreq: %(message)s")
    outcomes: dict[str, str] = {}
    with contextlib.closing(StateFolder.open()) as folder:
        uuids = Journal(folder).uuids()
        gpus = {gpu.uuid: gpu for gpu in open_gpus()} if uuids else {}
        if uuids and args.gpus is not None:
            uuids = sorted(set(uuids).intersection(_named([*gpus.values()], args.gpus)))
        for uuid in uuids:
            try:
                outcomes[uuid] = _reset(gpus[uuid], folder) if uuid in gpus else _unlisted(uuid, folder)
            except ControlError as error:
                outcomes[uuid] = "failed"
                say(error)
    if args.json:
        print(json.dumps({"format": 1, "gpus": [{"uuid": uuid, "outcome": what} for uuid, what in outcomes.items()]}))
    else:
        print("\n".join(f"{printable(uuid)}: {what}" for uuid, what in outcomes.items()) or "Nothing was left behind.")
    return int("failed" in outcomes.values())
