"""One line of ``clfreq doctor``."""

from __future__ import annotations

import shlex
import sys
from typing import NamedTuple

PIP = f"{shlex.quote(sys.executable)} -m pip install"


class Check(NamedTuple):
    name: str
    status: str  # ok, note or fail
    detail: str
    mend: str | None = None
