"""Resource limits under which clfreq stands aside, since it would take what the application needs."""

import resource
from typing import NamedTuple


class Least(NamedTuple):
    resource: str
    value: int
    cause: str


LEAST_LIMITS = (
    Least("RLIMIT_NPROC", 64, "the limit on processes (ulimit -u) is below 64"),  # the helpers have about 15 threads
    Least("RLIMIT_NOFILE", 256, "the limit on open files (ulimit -n) is below 256"),  # a keeper sets 128 aside
    Least("RLIMIT_FSIZE", 512 << 10, "the limit on a file's size (ulimit -f) is below 512 KB"),  # the shim's counts
)


def too_low() -> str | None:
    """Why this process's limits leave no room for clfreq."""
    for least in LEAST_LIMITS:
        if 0 <= resource.getrlimit(getattr(resource, least.resource))[0] < least.value:
            return least.cause
    return None
