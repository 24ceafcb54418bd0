"""The keeper, kept running for every user of the machine."""

from __future__ import annotations

import contextlib
import logging
import os

from clfreq.core.errors import ControlError
from clfreq.gpu import is_named
from clfreq.keeper import metrics_file
from clfreq.keeper.client import KeeperClient
from clfreq.keeper.server import Keeper
from clfreq.keeper.site import SiteRules
from clfreq.keeper.state_folder import SERVICE_MARK, StateFolder

logger = logging.getLogger("clfreq")


def _take_over(folder: StateFolder) -> int:
    """Returns the folder's lock."""
    if (lock := folder.try_lock()) is not None:
        return lock
    is_service = False
    with contextlib.suppress(ControlError), contextlib.closing(KeeperClient(start=False)) as other:
        is_service = other.is_service
    if is_service:
        raise ControlError(f"a service already runs in {folder.name}")
    logger.info("waiting until the keeper that a job started in %s has left", folder.name)
    lock = folder.try_lock(wait=True)
    assert lock is not None
    return lock


def _mark_as_service(folder: StateFolder) -> None:
    try:
        if "CLFREQ_STATE_DIR" not in os.environ:  # a job with a strict umask may have made the folder
            os.fchmod(folder.fd, 0o755)
        (folder.path / SERVICE_MARK).touch()
    except OSError as error:
        raise ControlError(f"cannot use the state folder {folder.name}: {error.strerror}") from None


def serve(rules: SiteRules) -> None:
    """Until a signal. Raises ControlError or InputError if it cannot start."""
    if rules.metrics:
        metrics_file.check(rules.metrics)
    logger.setLevel(logging.INFO)
    os.umask(0o022)  # anyone may read the journal and the metrics
    folder = StateFolder.open(service=True)
    lock = _take_over(folder)
    with (
        contextlib.ExitStack() as after_the_restores,
        contextlib.closing(Keeper(folder, rules, is_service=True)) as keeper,
    ):
        if not keeper.gpus:
            raise ControlError("there is no GPU that can be served")
        gpus = keeper.gpus.opened()
        for name in sorted(rules.gpus or ()):
            if not any(is_named(gpu, name) for gpu in gpus):
                logger.warning("the configuration names %s, which the driver does not list", name)
        with folder.listen(0o666) as listener:
            _mark_as_service(folder)
            if rules.metrics:
                after_the_restores.callback(metrics_file.MetricsFile(rules.metrics, keeper.gpus).close)
            users = "every user" if rules.group is None else f"group {rules.group}"
            served = ", ".join(gpu.uuid for gpu in gpus if rules.serves(gpu))
            logger.info("serving %s to %s in %s", served or "no GPU", users, folder.name)
            keeper.serve(listener)
    folder.remove(SERVICE_MARK)  # after a crash it stays, and leads users to the journal
    os.close(lock)  # a porter that is stuck on a user's FUSE mount keeps the process from ending
    logger.info("stopped")
