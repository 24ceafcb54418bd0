"""Gets the shim between a Python program and CUDA's driver, where it was not preloaded."""

from __future__ import annotations

import contextlib
import os

from clfreq.core.errors import ControlError
from clfreq.system import spawn
from clfreq.taps import jobs, shim


def attach() -> None:
    """Does nothing on a machine with no driver. Raises ControlError if the program has started CUDA already."""
    attach_api = shim.controls().attach_api
    if attach_api and not attach_api(b"cuda"):
        raise ControlError(
            "CUDA had started before clfreq.install(), so its launches cannot be seen: "
            "install before the first use of the GPU, or use clfreq run"
        )


def arm(family: str, folder: str) -> None:
    """The governor starts only if the program then uses CUDA."""
    with contextlib.suppress(ControlError):
        if shim.controls().arm:
            shim.controls().arm(*map(os.fsencode, (jobs.of_family(family, os.environ), spawn.governor_script(folder))))
            attach()
