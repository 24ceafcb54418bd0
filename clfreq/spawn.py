"""Starting clfreq's helper processes."""

import os
import subprocess
import sys
from collections.abc import Sequence

ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
# The helper runs this very copy of clfreq, and nothing else from the folder around it hides a standard module.
_START = (
    "import sys; sys.path[:] = [sys.argv.pop(1), *filter(None, sys.path)]; import clfreq; "
    "sys.path.append(sys.path.pop(0)); from {} import main; main()"
)


def command(module: str) -> list[str]:
    """Runs ``module.main()``. Under the wrapper, the application's own Python may lack clfreq's dependencies."""
    return [os.environ.get("_CLFREQ_PYTHON") or sys.executable, "-c", _START.format(module), ROOT]


def environment() -> dict[str, str]:
    """The application's, less what would govern the helper itself or give it a thread for every core."""
    env = {name: value for name, value in os.environ.items() if name not in ("CLFREQ_POLICY", "_CLFREQ_WRAPPED")}
    if "_CLFREQ_PYTHONPATH" in env:
        env["PYTHONPATH"] = env["_CLFREQ_PYTHONPATH"]
    return {**env, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def detach(module: str, arguments: Sequence[object], keep_fds: Sequence[int]) -> None:
    """Start a helper in a session of its own, with none of our pipes, and not as a child that we must wait for."""
    subprocess.run(
        ["/bin/sh", "-c", '"$@" &', "clfreq", *command(module), *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=environment(),
        pass_fds=keep_fds,
        start_new_session=True,
    )
