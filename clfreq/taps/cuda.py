"""Gets the shim between a Python program and CUDA's driver, where it was not preloaded."""

from __future__ import annotations

import contextlib
import os

from clfreq.core.errors import ControlError
from clfreq.system import spawn
from clfreq.taps import jobs, shim

_OBSTACLES = (  # by the shim's tap_attachment
    None,
    "CUDA had started before clfreq.install(), so it is not governed: install before its first use, or use clfreq run",
    "this system does not let clfreq.install() intercept CUDA, so it is not governed: use clfreq run",
)


def attach() -> str | None:
    """Returns why CUDA's launches will not be seen. Does nothing on a machine with no driver."""
    attach_api = shim.controls().attach_api
    return _OBSTACLES[attach_api(b"cuda") if attach_api else 0]


def arm(family: str, folder: str) -> None:
    """The governor starts only if the program then uses CUDA."""
    with contextlib.suppress(ControlError):
        if shim.controls().arm:
            shim.controls().arm(*map(os.fsencode, (jobs.of_family(family, os.environ), spawn.governor_script(folder))))
            attach()
