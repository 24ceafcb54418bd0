"""Asking the keeper for clocks. A lease ends with its connection, however the process ends."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from clfreq.core.clocks import Clocks
from clfreq.core.errors import ControlError, InputError
from clfreq.gpu import ErrorKind, Gpu, GpuError
from clfreq.keeper import protocol, site
from clfreq.keeper.state_folder import SOCKET, StateFolder
from clfreq.system import ranks, spawn

PATIENCE_S = 10.0


class KeeperGone(ControlError):
    pass


@dataclass(frozen=True)
class Grant:
    clocks: Clocks | None  # in force, which another job's faster wish can decide; None is stock
    low: Clocks  # the bounds of what may be asked for
    high: Clocks
    shared: bool
    standing_down: str | None

    def allows(self, clocks: Clocks) -> bool:
        return all(self.low[i] <= clocks[i] <= self.high[i] for i in (0, 1))


def _start_keeper(folder: StateFolder) -> None:
    if (lock := folder.try_lock()) is None:  # one is just starting or leaving
        return time.sleep(0.01)
    try:
        site.from_environment()
        with folder.listen(0o600) as listener:
            fds = [folder.fd, listener.fileno()]
            spawn.detach("clfreq.keeper.server", fds, [*fds, lock])
    except (InputError, OSError) as error:
        raise ControlError(f"cannot start the keeper: {error}") from None
    finally:
        os.close(lock)


class KeeperClient:
    """Connects to the state folder's keeper, and starts one if there is none. Raises ControlError."""

    def __init__(self, start: bool = True) -> None:
        self.pids: Sequence[int] = [os.getpid()]  # the processes whose use of a GPU is ours
        self._opened: set[str] = set()
        self._socket = socket.socket(socket.AF_UNIX)
        self.is_service = False
        deadline = time.monotonic() + PATIENCE_S
        try:
            with contextlib.closing(StateFolder.open()) as folder:
                while not self._connect(folder):
                    if not start or time.monotonic() > deadline:
                        raise KeeperGone(f"no keeper answers in {folder.name}")
                    _start_keeper(folder)
        except BaseException:
            self._socket.close()
            raise

    def _connect(self, folder: StateFolder) -> bool:
        self._socket.close()
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(PATIENCE_S)
        self._allowance = protocol.Allowance(1, 1)  # until the keeper has named the site's rate
        try:
            self._socket.connect(str(folder.path / SOCKET))
            reply = self._ask(op="hello")
        except PermissionError:
            raise ControlError(f"the keeper in {folder.name} serves another user; a service would serve all") from None
        except (OSError, KeeperGone):
            return False
        self.is_service, self._allowance = reply["service"], protocol.Allowance(reply["requests_per_second"], 1)
        return True

    def _ask(self, fds: Sequence[int] = (), **request: object) -> dict[str, Any]:
        if early_s := self._allowance.take():
            time.sleep(early_s)
        line, message = b"", protocol.encode(pids=self.pids[: protocol.MAX_PIDS], **request)
        try:
            with contextlib.suppress(BrokenPipeError):  # a keeper that has hung up may have said why
                socket.send_fds(self._socket, [message], fds) if fds else self._socket.sendall(message)
            while not line.endswith(b"\n"):
                if not (data := self._socket.recv(1 << 16)):
                    raise ConnectionError
                line += data
        except OSError as error:
            self._socket.close()
            raise KeeperGone(
                "the keeper " + ("does not answer" if isinstance(error, TimeoutError) else "died")
            ) from None
        try:
            reply: dict[str, Any] = json.loads(line)
            version = reply["v"]
        except (ValueError, KeyError, TypeError):
            version = "unknown"
        if version != protocol.VERSION:
            raise ControlError(f"the keeper speaks version {version} of the protocol, and this job {protocol.VERSION}")
        if "error" in reply:
            advice = " (setting clocks needs root, or `clfreq serve`)" if reply["kind"] == "permission" else ""
            raise GpuError(ErrorKind(reply["kind"]), reply["error"] + advice)
        return reply

    def _about(self, gpu: Gpu, **request: object) -> dict[str, Any]:
        """The first request about a GPU carries its open device file, as proof that the job may use it."""
        with contextlib.ExitStack() as stack:
            fds = []
            if gpu.uuid not in self._opened and gpu.device_file:
                with contextlib.suppress(OSError):
                    fds.append(os.open(gpu.device_file, os.O_RDWR))
                    stack.callback(os.close, fds[0])
            reply = self._ask(fds, gpu=gpu.uuid, **request)
        self._opened.add(gpu.uuid)
        return reply

    def _grant(self, gpu: Gpu, **request: object) -> Grant:
        if gpu.uuid not in self._opened and ranks.slurm_sets_clocks():
            raise ControlError("Slurm's --gpu-freq is setting the clocks")
        reply = self._about(gpu, **request)
        clocks = Clocks(*reply["clocks"]) if reply["clocks"] else None
        return Grant(clocks, Clocks(*reply["low"]), Clocks(*reply["high"]), reply["shared"], reply["standing_down"])

    def open(self, gpu: Gpu) -> Grant:
        """Sets nothing: finds out whether, and within which bounds, this job may lease the GPU."""
        return self._grant(gpu, op="open")

    def lease(self, gpu: Gpu, clocks: Clocks | None, auto_boost: bool = True, lasts_s: float | None = None) -> Grant:
        """Returns once the clocks are set. None asks that the GPU stay at stock, whatever other jobs want."""
        return self._grant(gpu, op="lease", clocks=clocks, auto_boost=auto_boost, lasts_s=lasts_s)

    def release(self, gpu: Gpu) -> Grant:
        return self._grant(gpu, op="release")

    def reset(self, gpu: Gpu) -> dict[str, Any]:
        return self._about(gpu, op="reset")

    def status(self) -> dict[str, Any]:
        gpus: dict[str, Any] = self._ask(op="status")["gpus"]
        return gpus

    def fileno(self) -> int:
        """Readable between requests only if the keeper has gone."""
        return self._socket.fileno()

    def close(self) -> None:
        """Returns once the keeper has ended this client's leases."""
        with contextlib.suppress(OSError), self._socket:
            self._socket.shutdown(socket.SHUT_WR)
            while self._socket.recv(1 << 16):
                continue
