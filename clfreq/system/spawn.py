"""Starting clfreq's helper processes."""

import os
import sys
from collections.abc import Mapping, Sequence

ROOT = os.path.abspath(os.path.join(__file__, "..", "..", ".."))
# The helper runs this very copy of clfreq, and nothing else in the folder around it hides a standard module.
_START = (
    "import sys; sys.path[:] = [sys.argv.pop(1), *filter(None, sys.path)]; import clfreq; "
    "sys.path.append(sys.path.pop(0)); from {} import main; main()"
)
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def command(module: str, first: str = "") -> list[str]:
    """Runs the statement ``first``, then ``module.main()``."""
    return [sys.executable, "-c", first + _START.format(module), ROOT]


def environment() -> dict[str, str]:
    return {**os.environ, **_ONE_THREAD}


def governor_script(folder: str | None = None) -> str:
    """For ``sh -c``, with the listening socket as descriptor 3.

    It runs in the application's environment, which may be another Python's. So it brings this one's search paths, and
    lets go of the application's files.
    """
    import shlex

    paths = {name: os.environ.get(name, "") for name in ("PYTHONPATH", "PYTHONHOME")}
    paths = {
        name: os.pathsep.join(map(os.path.abspath, filter(None, p.split(os.pathsep)))) for name, p in paths.items()
    }
    variables = " ".join(f"{name}={shlex.quote(value)}" for name, value in {**paths, **_ONE_THREAD}.items())
    close = "import os; os.closerange(4, os.sysconf('SC_OPEN_MAX')); "
    move = f"cd {shlex.quote(folder)}; " if folder else ""
    return f"{move}{variables} {shlex.join(command('clfreq.governor.server', close))} &"


def start_governor(listener_fd: int, env: Mapping[str, str]) -> None:
    """In a session of its own, which ``os.posix_spawn`` cannot give on a Python that was built as conda's is."""
    import subprocess

    subprocess.run(
        ["/bin/sh", "-c", f"exec 3<&0 </dev/null; {governor_script()}"],
        stdin=listener_fd,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=env,
        start_new_session=True,
    )


def detach(module: str, arguments: Sequence[object], keep_fds: Sequence[int]) -> None:
    """Start a helper in a session of its own, with none of our pipes, and not as a child that we must wait for."""
    import subprocess

    subprocess.run(
        ["/bin/sh", "-c", '"$@" &', "clfreq", *command(module), *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=environment(),
        pass_fds=keep_fds,
        start_new_session=True,
    )
