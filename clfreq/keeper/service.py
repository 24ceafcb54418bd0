"""The keeper, kept running for every user of the machine."""

from __future__ import annotations

import contextlib
import logging
import os

from clfreq.core.errors import ControlError
from clfreq.keeper.client import KeeperClient
from clfreq.keeper.home import SERVICE_MARK, Home
from clfreq.keeper.journal import log
from clfreq.keeper.server import Keeper
from clfreq.keeper.site import Site


def _take_over(home: Home) -> None:
    """The lock is held from here until the process ends."""
    if home.try_lock() is not None:
        return
    is_service = False
    with contextlib.suppress(ControlError), contextlib.closing(KeeperClient(start=False)) as other:
        is_service = other.is_service
    if is_service:
        raise ControlError(f"a service already runs in {home.name}")
    log.info("waiting until the keeper that a job started in %s has left", home.name)
    home.try_lock(wait=True)


def serve(rules: Site) -> None:
    """Until a signal. Raises ControlError if it cannot start."""
    log.setLevel(logging.INFO)
    os.umask(0o022)  # anyone may read the journal
    home = Home.open(service=True)
    _take_over(home)
    keeper = Keeper(home, rules, is_service=True)
    if not keeper.gpus:
        raise ControlError("NVML lists no GPU that can be served")
    for uuid in sorted((rules.gpus or frozenset()) - {uuid.lower() for uuid in keeper.gpus}):
        log.warning("the configuration names %s, which NVML does not list", uuid)
    with home.listen(0o666) as listener:
        try:
            if "CLFREQ_STATE_DIR" not in os.environ:  # a job with a strict umask may have made the folder
                os.fchmod(home.fd, 0o755)
            (home.path / SERVICE_MARK).touch()
        except OSError as error:
            raise ControlError(f"cannot use the state folder {home.name}: {error.strerror}") from None
        users = "every user" if rules.group is None else f"group {rules.group}"
        served = [uuid for uuid in keeper.gpus if rules.gpus is None or uuid.lower() in rules.gpus]
        log.info("serving %s to %s in %s", ", ".join(served) or "no GPU", users, home.name)
        try:
            keeper.serve(listener)
        finally:
            home.remove(SERVICE_MARK)
    log.info("stopped")
