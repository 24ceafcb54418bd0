"""Asking the keeper for clocks. A lease ends with its connection, however the process ends."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from collections.abc import Sequence
from dataclasses import replace

from clfreq.core.clocks import Clocks
from clfreq.core.errors import ControlError, InputError
from clfreq.gpu import ErrorKind, Gpu, GpuError
from clfreq.keeper import site
from clfreq.keeper.allowance import Allowance
from clfreq.keeper.journal import Journal
from clfreq.keeper.state_folder import SOCKET, StateFolder
from clfreq.system import slurm, spawn
from clfreq.wire import keeper as wire
from clfreq.wire.keeper import Grant

__all__ = ["PATIENCE_S", "Grant", "KeeperClient", "KeeperGone", "is_in_journal", "unrestored"]

PATIENCE_S = 10.0


class KeeperGone(ControlError):
    """No keeper answers. The client is of no further use."""


def _error_of(refusal: wire.Refusal) -> GpuError:
    kind = next((known for known in ErrorKind if known.value == refusal.kind), ErrorKind.FAILED)
    advice = " (setting clocks needs root, or `clfreq serve`)" if kind is ErrorKind.PERMISSION else ""
    return GpuError(kind, f"{refusal.error}{advice}")


def is_in_journal(gpu: Gpu) -> bool:
    """Whether something is still to be undone on the GPU. A journal that cannot be read may hold anything."""
    try:
        with contextlib.closing(StateFolder.open()) as folder:
            return Journal(folder).has_entry(gpu.uuid)
    except (ControlError, OSError):
        return True


def unrestored(gpu: Gpu, cause: object) -> str:
    """What the user is told."""
    return f"{gpu.name} could not be restored ({cause}): run `clfreq reset`"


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
    """Connects to the state folder's keeper, and starts one if there is none. Raises ControlError.

    It serves one thread and one request at a time, so GPUs that must not wait for each other need a client each.
    """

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
        self._allowance = Allowance(1, 1)  # until the keeper has named the site's rate
        try:
            self._socket.connect(str(folder.path / SOCKET))
            welcome = self._ask(wire.Hello(), wire.Welcome)
        except PermissionError:
            raise ControlError(f"the keeper in {folder.name} serves another user; a service would serve all") from None
        except (OSError, KeeperGone):
            return False
        self.is_service, self._allowance = welcome.service, Allowance(welcome.requests_per_second, 1)
        return True

    def _exchange(self, message: bytes, fds: Sequence[int]) -> bytes:
        line = b""
        try:
            with contextlib.suppress(BrokenPipeError):  # a keeper that has hung up may have said why
                if fds:
                    socket.send_fds(self._socket, [message], fds)
                else:
                    self._socket.sendall(message)
            while not line.endswith(b"\n"):
                if not (data := self._socket.recv(1 << 16)):
                    raise ConnectionError
                line += data
        except OSError as error:
            self._socket.close()
            what = "does not answer" if isinstance(error, TimeoutError) else "died"
            raise KeeperGone(f"the keeper {what}") from None
        return line

    def _ask(self, request: wire.Request, expected: type[wire.R], fds: Sequence[int] = ()) -> wire.R:
        if early_s := self._allowance.take():
            time.sleep(early_s)
        line = self._exchange(wire.encode(replace(request, pids=self.pids[: wire.MAX_PIDS])), fds)
        try:
            reply = wire.decode_reply(line, expected)
        except wire.BadMessage as error:
            raise ControlError(str(error)) from None
        if isinstance(reply, wire.Refusal):
            raise _error_of(reply)
        return reply

    def _ask_about(self, gpu: Gpu, request: wire.GpuRequest, expected: type[wire.R]) -> wire.R:
        """The first request about a GPU carries its open device file, as proof that the job may use it."""
        with contextlib.ExitStack() as stack:
            fds = []
            if gpu.uuid not in self._opened and gpu.device_file:
                with contextlib.suppress(OSError):
                    fds.append(os.open(gpu.device_file, os.O_RDWR))
                    stack.callback(os.close, fds[0])
            reply = self._ask(request, expected, fds)
        self._opened.add(gpu.uuid)
        return reply

    def _grant(self, gpu: Gpu, request: wire.GpuRequest) -> Grant:
        if gpu.uuid not in self._opened and slurm.user_sets_clocks():
            raise ControlError("Slurm's --gpu-freq is setting the clocks")
        return self._ask_about(gpu, request, Grant)

    def open(self, gpu: Gpu) -> Grant:
        """Sets nothing: finds out whether, and within which bounds, this job may lease the GPU."""
        return self._grant(gpu, wire.Open(gpu.uuid))

    def lease(self, gpu: Gpu, clocks: Clocks | None, auto_boost: bool = True, lasts_s: float | None = None) -> Grant:
        """Returns once the clocks are set. None asks that the GPU stay at stock, whatever other jobs want."""
        return self._grant(gpu, wire.Lease(gpu.uuid, clocks, auto_boost, lasts_s))

    def release(self, gpu: Gpu) -> Grant:
        """Raises ControlError if the GPU is then neither restored nor leased by another job."""
        grant = self._grant(gpu, wire.Release(gpu.uuid))
        if not grant.clocks and is_in_journal(gpu):  # another job may have come since, which only the keeper knows
            outcome = self.reset(gpu)
            if not outcome.clean and not outcome.leases:
                raise ControlError(outcome.cause or "the keeper's log says why")
        return grant

    def reset(self, gpu: Gpu) -> wire.ResetOutcome:
        return self._ask_about(gpu, wire.Reset(gpu.uuid), wire.ResetOutcome)

    def status(self) -> dict[str, wire.GpuStatus]:
        """By UUID."""
        return self._ask(wire.Status(), wire.Overview).gpus

    def fileno(self) -> int:
        """Readable between requests only if the keeper has gone."""
        return self._socket.fileno()

    def close(self) -> None:
        """Returns once the keeper has ended this client's leases."""
        with contextlib.suppress(OSError), self._socket:
            self._socket.shutdown(socket.SHUT_WR)
            while self._socket.recv(1 << 16):
                continue
