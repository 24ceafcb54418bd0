"""``clfreq run``: starts a command with the shim, stands in for it, and waits for the job's report."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import select
import signal
import socket
import time
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from clfreq.core.errors import say
from clfreq.system import spawn
from clfreq.taps import jobs
from clfreq.wire import hello

_PR_SET_PDEATHSIG = 1
_FORWARDED = {
    *(
        getattr(signal, f"SIG{name}")
        for name in ["HUP", "INT", "QUIT", "ABRT", "USR1", "USR2", "ALRM", "TERM", "URG", "XCPU", "PWR"]
    ),
    *range(signal.SIGRTMIN, signal.SIGRTMAX + 1),
}
_GROUP_DELIVERY_S = 0.02


def become(command: Sequence[str], env: Mapping[str, str]) -> NoReturn:
    """Replace this process, or end it with the status that a shell would give."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
        signal.signal(number, signal.SIG_DFL)
    with contextlib.suppress(OSError), open("/proc/self/environ", "rb") as original:  # and replaces a C locale
        found = [entry[9:] for entry in original.read().split(b"\0") if entry.startswith(b"LC_CTYPE=")]
        env = {name: value for name, value in env.items() if name != "LC_CTYPE"}
        env |= {"LC_CTYPE": os.fsdecode(found[0])} if found else {}
    try:
        try:
            os.execvpe(command[0], list(command), env)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            os.execve("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", *command], env)  # a script with no #! line
    except (OSError, ValueError) as error:
        missing = isinstance(error, (FileNotFoundError, ValueError))
        say(f"{command[0]}: {'command not found' if missing else getattr(error, 'strerror', error)}")
        os._exit(127 if missing else 126)


def is_wrapped_already(env: Mapping[str, str]) -> bool:
    """Whether an outer wrapper's job will do for this command too."""
    return (jobs.inherited(env) or "").startswith("clfreq-run-") and "%" not in env.get("CLFREQ_REPORT", "")


class _Witness:
    """A process in our group that blocks every signal. One that it got too has reached the command without us."""

    def __init__(self) -> None:
        source, self._pipe = os.pipe()
        files = [(os.POSIX_SPAWN_DUP2, source, 0), (os.POSIX_SPAWN_CLOSE, 1), (os.POSIX_SPAWN_CLOSE, 2)]
        self._pid = os.posix_spawn("/bin/sh", ["sh", "-c", "read _"], {}, file_actions=files, setsigmask=_FORWARDED)
        os.close(source)

    def pending(self) -> set[int]:
        with contextlib.suppress(OSError), open(f"/proc/{self._pid}/status") as status:
            for line in status:
                if line.startswith("ShdPnd:"):
                    return {number for number in _FORWARDED if int(line.split()[1], 16) >> (number - 1) & 1}
        return set()

    def dismiss(self) -> None:
        os.close(self._pipe)
        os.waitpid(self._pid, 0)


class Wrapper:
    def __init__(self, env: Mapping[str, str]) -> None:
        job = jobs.name(f"run-{os.getpid()}-{os.urandom(8).hex()}", env)
        self.env = {**env, jobs.VARIABLE: job}
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"\0{job}")
        self._listener.listen(1024)
        self.governor: socket.socket | None = None

    def _start_governor(self) -> None:
        """At the job's first OpenCL call, so that a command without any costs nothing."""
        self.governor = hello.connect(self.env[jobs.VARIABLE])
        self.governor.sendall(hello.WRAPPER)
        with self._listener:
            self._listener.set_inheritable(True)
            files: list[Any] = [(os.POSIX_SPAWN_DUP2, self._listener.fileno(), 3)]
            files += [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in range(3)]
            shell = ["sh", "-c", spawn.governor_script()]
            os.waitpid(os.posix_spawn("/bin/sh", shell, self.env, file_actions=files, setsid=True, setsigmask=()), 0)

    def run(self, command: Sequence[str]) -> int:
        """The command's exit status, or minus the signal that ended it."""
        parent, mask = os.getpid(), signal.pthread_sigmask(signal.SIG_BLOCK, {*_FORWARDED, signal.SIGCHLD})
        witness = _Witness()
        if not (child := os.fork()):
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # the one signal that cannot be passed on
            if os.getppid() != parent:
                os._exit(1)
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            become(command, self.env)
        caught, catcher = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(catcher)
        for number in {*_FORWARDED, signal.SIGCHLD}:
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {*_FORWARDED, signal.SIGCHLD})
        while not (ended := os.waitpid(child, os.WNOHANG))[0]:
            ready = select.select([caught] if self.governor else [caught, self._listener.fileno()], [], [])[0]
            if set(ready) - {caught}:
                self._start_governor()
            if caught in ready and (numbers := [n for n in os.read(caught, 256) if n != signal.SIGCHLD]):
                time.sleep(_GROUP_DELIVERY_S)
                if shared := witness.pending():
                    witness, dismissed = _Witness(), witness
                    dismissed.dismiss()
                    with contextlib.suppress(BlockingIOError):
                        numbers += [n for n in os.read(caught, 256) if n != signal.SIGCHLD]
                for number in numbers:
                    if number not in shared:
                        os.kill(child, number)
        witness.dismiss()
        return os.waitstatus_to_exitcode(ended[1])

    def finish(self) -> hello.Reply | None:
        """The governor's last word, once the clocks are back and the report is written."""
        if not self.governor and (self.env.get("CLFREQ_REPORT") or select.select([self._listener], [], [], 0)[0]):
            self._start_governor()
        return hello.ask(self.governor, hello.FINISH) if self.governor else None


def end_like(status: int) -> int:
    """Die by the signal that the command died by, so that our parent sees what it would have seen."""
    if status < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return status if status >= 0 else 128 - status
