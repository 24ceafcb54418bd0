"""Which processes keep a card busy, by the time on its engines that DRM shows in ``/proc/PID/fdinfo``.

Only those are seen whose descriptors this process may look at.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from clfreq.gpu import sysfs

SEARCH_EVERY_S = 5.0  # through every descriptor of every process
SHORTEST_S = 0.2  # between two looks that are compared
# The share of the time from which an engine counts as busy. A desktop at rest draws with less.
BUSY_FROM = {"compute": 0.01, "ccs": 0.01, "gfx": 0.1, "render": 0.1, "rcs": 0.1}

Use = dict[tuple[int, str, str], tuple[int, int]]  # by process, descriptor and engine: the time used, and the time now


class DrmClients:
    def __init__(self, proc: Path, address: str) -> None:
        self._proc, self._address = proc, address
        self._descriptors: list[tuple[int, str]] = []
        self._searched_s = self._looked_s = -math.inf
        self._use: Use = {}
        self._busy: list[int] = []

    def _search(self) -> Iterator[tuple[int, str]]:
        """By name alone, since a look at the files themselves may block."""
        for folder in self._proc.glob("[0-9]*"):
            with contextlib.suppress(OSError):
                for fd in os.listdir(folder / "fd"):
                    with contextlib.suppress(OSError):
                        if os.readlink(f"{folder}/fd/{fd}").startswith("/dev/dri/"):
                            yield int(folder.name), fd

    def _read(self) -> Use:
        """amdgpu and i915 count nanoseconds. xe counts cycles, beside those of a clock that never stops."""
        use: Use = {}
        for pid, fd in self._descriptors:
            text = sysfs.read_if_there(self._proc / f"{pid}/fdinfo/{fd}")
            if not re.search(rf"^drm-pdev:\s*{re.escape(self._address)}$", text, re.MULTILINE):
                continue
            counts = {key: int(count) for key, count in re.findall(r"^drm-([\w-]+):\s*(\d+)", text, re.MULTILINE)}
            for engine in BUSY_FROM:
                if f"engine-{engine}" in counts:
                    use[pid, fd, engine] = counts[f"engine-{engine}"], time.monotonic_ns()
                elif f"cycles-{engine}" in counts:
                    use[pid, fd, engine] = counts[f"cycles-{engine}"], counts.get(f"total-cycles-{engine}", 0)
        return use

    def busy_pids(self) -> list[int]:
        """Since the last look. The first one finds none."""
        now_s = time.monotonic()
        if now_s - self._looked_s < SHORTEST_S:
            return self._busy
        if now_s - self._searched_s >= SEARCH_EVERY_S:
            self._descriptors, self._searched_s = list(self._search()), now_s
        before = self._use if now_s - self._looked_s < SEARCH_EVERY_S else {}
        self._use, self._looked_s = self._read(), now_s
        busy = set()
        for key in self._use.keys() & before.keys():
            pid, _, engine = key
            used, passed = (now - then for now, then in zip(self._use[key], before[key], strict=True))
            if used > BUSY_FROM[engine] * passed:
                busy.add(pid)
        self._busy = sorted(busy)
        return self._busy
