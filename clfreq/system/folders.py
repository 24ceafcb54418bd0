"""Where clfreq keeps its files."""

import os
import re
import zlib
from functools import cache
from pathlib import Path

SYSTEM_STATE_DIR = Path("/run/clfreq")


def own_tmp_dir(name: str, mode: int) -> Path:
    """A folder in /tmp that only this user can write to. Raises OSError."""
    folder = Path(f"/tmp/clfreq-{name}-{os.geteuid()}")
    folder.mkdir(mode, exist_ok=True)
    if (status := folder.lstat()).st_uid != os.geteuid() or status.st_mode & 0o022:
        raise PermissionError(0, f"another user can write to {folder}")
    return folder


def cache_dir() -> Path:
    """Analyses, fitted models and learned profiles."""
    if given := os.environ.get("CLFREQ_CACHE_DIR"):
        return Path(given).absolute()
    for base in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
        if os.path.isabs(base) and base != "/.cache":  # an unknown home stays "~", and an empty one becomes "/"
            return Path(base, "clfreq")
    try:
        return own_tmp_dir("cache", 0o700)
    except OSError:
        return Path(os.devnull, "clfreq")  # which is a cache that cannot be written


def simulated_gpus() -> str | None:
    """The names after ``sim:`` in ``CLFREQ_NVML``."""
    scheme, _, names = os.environ.get("CLFREQ_NVML", "").strip().lower().partition(":")
    return names or "?" if scheme == "sim" else None


def simulated_cards() -> Path | None:
    """The folder that stands in for ``/sys/class/drm``."""
    given = os.environ.get("CLFREQ_SYSFS", "").strip()
    return Path(os.path.realpath(given)) if given else None


def is_simulated() -> bool:
    return bool(simulated_gpus() or simulated_cards())


@cache
def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def state_dir() -> Path:
    """The journal and the keeper's socket. Simulated GPUs have a folder, and so a keeper, of their own."""
    names, cards = simulated_gpus(), simulated_cards()
    below = "sim-" + re.sub(r"[^\w,-]", "_", names)[:200] if names else ""
    if cards:
        below = f"{below or 'sim'}-cards-{zlib.crc32(bytes(cards)):08x}"
    if given := os.environ.get("CLFREQ_STATE_DIR"):
        return Path(given, below).absolute()
    as_root = os.geteuid() == 0 and os.access(SYSTEM_STATE_DIR.parent, os.W_OK)
    if as_root or os.path.exists(SYSTEM_STATE_DIR / below / "service"):
        return SYSTEM_STATE_DIR / below
    return Path(f"/tmp/clfreq-{os.geteuid()}", below)
