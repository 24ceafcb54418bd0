"""The analyses of program binaries and of CUDA modules, by the hash that the shim gives them."""

from __future__ import annotations

import contextlib
import json
import os
from dataclasses import asdict
from pathlib import Path

from clfreq.analysis.cache import Cache, own_code
from clfreq.analysis.types import Analysis
from clfreq.system.files import MB, check_format, read_json, write_atomically

FORMAT = 1
MAX_BINARIES = 4096


class Binaries:
    """The source may never be seen again, so the counts outlive an upgrade. The plans are of one release only."""

    def __init__(self, cache: Cache, folder_name: str = "binaries") -> None:
        self._folder = cache.folder / folder_name

    def _path(self, binary_hash: str) -> Path:
        return self._folder / f"{os.path.basename(binary_hash)}.json"

    def load(self, binary_hash: str) -> Analysis | None:
        path = self._path(binary_hash)
        try:
            entry = read_json(path, 64 * MB)
            check_format(entry["format"], FORMAT, path)
            kernels = [
                {
                    "name": str(kernel["name"]),
                    "counts": {name: abs(int(count)) for name, count in kernel["counts"].items()},
                    "fp64": int(kernel["fp64"]),
                    "plan": kernel["plan"] if entry["code"] == own_code() else None,
                }
                for kernel in entry["kernels"]
            ]
            return Analysis.of(str(entry["digest"]), kernels)
        except (ValueError, LookupError, TypeError, AttributeError):
            return None

    def save(self, binary_hash: str, analysis: Analysis) -> None:
        path = self._path(binary_hash)
        with contextlib.suppress(OSError):  # the cache has said so already, if it cannot be written
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, json.dumps({"format": FORMAT, "code": own_code(), **asdict(analysis)}).encode())
            if len(paths := list(path.parent.iterdir())) > MAX_BINARIES:
                for old in sorted(paths, key=os.path.getmtime)[:-MAX_BINARIES]:
                    old.unlink()
