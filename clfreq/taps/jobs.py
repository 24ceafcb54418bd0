"""A job's name, which is the address of its governor."""

import zlib
from collections.abc import Mapping

VARIABLE = "_CLFREQ_JOB"
_READ_ONCE = [
    f"CLFREQ_{name}" for name in "NVML SYSFS GPU REPORT CLANG CACHE_DIR STATE_DIR LOOKAHEAD LOG TRACE".split()
]


def _signature(env: Mapping[str, str]) -> str:
    return f"{zlib.crc32(ascii([env.get(name, '') for name in _READ_ONCE]).encode()):08x}"


def name(owner: str, env: Mapping[str, str]) -> str:
    return f"clfreq-{owner}-{_signature(env)}"


def inherited(env: Mapping[str, str]) -> str | None:
    """The job of a parent, unless a variable that its governor has already read is now different."""
    job = env.get(VARIABLE, "")
    return job if job.endswith(_signature(env)) else None


def of_family(family: str, env: Mapping[str, str]) -> str:
    return inherited(env) or name(family, env)
