"""Where clfreq keeps its files."""

import os
from pathlib import Path


def cache_dir() -> Path:
    """Analyses, fitted models and learned profiles."""
    if given := os.environ.get("CLFREQ_CACHE_DIR"):
        return Path(given).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "clfreq").absolute()


def state_dir() -> Path:
    """The journal and the keeper's socket. All jobs that set one GPU's clocks must share it."""
    if given := os.environ.get("CLFREQ_STATE_DIR"):
        return Path(given).absolute()
    if os.geteuid() == 0 and os.access("/run", os.W_OK):
        return Path("/run/clfreq")
    return Path(f"/tmp/clfreq-{os.geteuid()}")
