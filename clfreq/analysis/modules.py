"""The kernels of CUDA modules, counted as they are asked for. A module's PTX waits in a file, and not in memory."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict

from clfreq.analysis.binaries import Binaries
from clfreq.analysis.cache import Cache, own_code
from clfreq.analysis.disposable import Worker
from clfreq.analysis.types import Analysis, Kernel, PackedPtx
from clfreq.system.files import MB

MAX_KEPT_BYTES = 512 * MB


class ModuleAnalyser:
    """One thread may ``keep`` while another has kernels counted. Raises OSError if there is no temporary folder."""

    def __init__(self, cache: Cache) -> None:
        self.cpu_s = 0.0  # that its workers have used
        self._stored = Binaries(cache, "modules")
        self._file = tempfile.TemporaryFile(prefix="clfreq-", buffering=0)  # noqa: SIM115
        self._kept_bytes = 0
        self._worker = Worker("clfreq.analysis.module_worker", keep_fds=[self._file.fileno()])
        self._workers_cpu_s = 0.0  # of the present one

    def keep(self, packed: bytes, packing: str, unpacked_bytes: int) -> PackedPtx | None:
        """None once the file is full."""
        ptx = PackedPtx(self._file.fileno(), self._kept_bytes, len(packed), packing, unpacked_bytes)
        if ptx.offset + ptx.length > MAX_KEPT_BYTES or os.pwrite(ptx.fd, packed, ptx.offset) < ptx.length:
            return None
        self._kept_bytes += ptx.length
        return ptx

    def stored(self, module_hash: str) -> dict[str, Kernel]:
        """Those that have been asked for, in any run. One that is not in the PTX has no counts."""
        analysis = self._stored.load(self._key(module_hash))
        return dict(analysis.by_name) if analysis else {}

    def count(self, module_hash: str, ptx: PackedPtx, names: Sequence[str]) -> dict[str, Kernel]:
        """Adds these to the stored ones, and returns them all. Raises InputError."""
        began_s = time.monotonic()
        try:
            reply = self._worker.ask({"ptx": asdict(ptx), "names": names})
        except Exception:
            self.cpu_s += time.monotonic() - began_s  # it cannot say
            raise
        self.cpu_s += reply["cpu_s"] - (self._workers_cpu_s if self._worker.served > 1 else 0)
        self._workers_cpu_s = reply["cpu_s"]
        kernels = self.stored(module_hash) | {name: Kernel(name, {}, 0) for name in names}
        kernels |= Analysis.of(module_hash, reply["kernels"]).by_name
        self._stored.save(self._key(module_hash), Analysis(module_hash, list(kernels.values())))
        return kernels

    @staticmethod
    def _key(module_hash: str) -> str:
        return f"{module_hash}-{own_code()[:12]}"

    def end_worker(self) -> None:
        self._worker.close()

    def close(self) -> None:
        self.end_worker()
        self._file.close()
