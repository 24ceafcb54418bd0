"""A shared machine: the service, run by root, and jobs that users without any rights run."""

import atexit
import contextlib
import functools
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest
from support import CLFREQ, eventually

import clfreq
from clfreq.gpu.simulated import Simulation

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("setpriv"), reason="needs root and setpriv")
AT_900 = {"CLFREQ_SWITCH": "launch", "CLFREQ_CLOCKS": "900"}
JOB = Path(__file__).with_name("job.py")


def as_user(*groups, uid=NOBODY):
    listed = f"--groups={','.join(map(str, groups))}" if groups else "--clear-groups"
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", listed]


def scratch(mode=0o755):
    """A folder that other users can reach, unlike pytest's."""
    folder = Path(tempfile.mkdtemp(prefix="clfreq-test-", dir="/tmp"))
    folder.chmod(mode)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _works(*command):
    return not subprocess.run([*as_user(), *command], capture_output=True, cwd="/").returncode


@functools.cache
def public():
    """A Python that any user can run, the job's file, and the variables under which both find what they need."""
    probe = f"import sys, ctypes; assert sys.version_info[:2] == {sys.version_info[:2]}"
    python = next((p for p in (sys.executable, "/usr/bin/python3") if _works("env", p, "-c", probe)), None)
    if not python:
        pytest.skip("needs a Python of this version that other users can run")
    folder, home, packages = scratch(), scratch(0o777), sysconfig.get_path("platlib")
    shutil.copytree(Path(clfreq.__file__).parent, folder / "clfreq")
    shutil.copy(JOB, folder)
    if not _works("ls", packages):
        if subprocess.run(["cp", "-al", packages, folder / "packages"], capture_output=True).returncode:
            shutil.copytree(packages, folder / "packages", dirs_exist_ok=True)
        packages = folder / "packages"
    subprocess.run([python, "-m", "compileall", "-q", folder / "clfreq"], check=True)
    subprocess.run(["chmod", "-R", "a+rX", folder / "clfreq", folder / JOB.name], check=True)
    caches = {"HOME": str(home), "XDG_CACHE_HOME": str(home), "CLFREQ_CACHE_DIR": str(home / "clfreq")}
    return python, folder / JOB.name, {"PYTHONPATH": f"{folder}:{packages}", **caches}


class Service:
    """``clfreq serve`` on simulated GPUs. ``variables`` lead a job to it."""

    def __init__(self, folder, names, rules="", command=CLFREQ):
        self.state = folder / "state" / f"sim-{names}"
        simulation = Simulation(names, self.state)
        self.gpus, self._found = simulation.gpus, [gpu.settings() for gpu in simulation.gpus]
        self.variables = {
            "CLFREQ_NVML": f"sim:{names}",
            "CLFREQ_STATE_DIR": str(folder / "state"),
            "SIMULATION_FILE": str(simulation.path),
            "CLFREQ_MODE": "control",
        }
        self._log, config = folder / "log", folder / "clfreq.conf"
        config.write_text(rules)
        self._command = [*command, "serve", "--config", config]

    def start(self, wait=True):
        with self._log.open("w") as log:
            self.process = subprocess.Popen(self._command, env={**os.environ, **self.variables}, stderr=log)
        eventually(lambda: not wait or "serving" in self.log() or self.process.poll() is not None, 60)
        assert self.process.poll() is None, self.log()
        return self

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(60)

    def log(self):
        return self._log.read_text()

    def is_as_found(self):
        return [gpu.settings() for gpu in self.gpus] == self._found


@contextlib.contextmanager
def holding(command, **variables):
    """Runs jobs with ``hold`` or ``forever``. Gives the process, and a function to wait for a job's PID and clock."""
    env = {**os.environ, **variables}
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True, env=env, cwd="/")

    def held():
        pid, core_mhz = map(int, process.stdout.readline().split())
        return pid, core_mhz

    with process:
        try:
            yield process, held
        finally:
            process.kill()
