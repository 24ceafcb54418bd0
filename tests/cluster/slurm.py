"""Two Slurm nodes on this machine, each with two simulated GPUs and the installed service."""

import contextlib
import ctypes
import fcntl
import os
import shutil
import socket
import struct
import subprocess

import pytest
from support import CLFREQ, eventually, run

from clfreq.gpu.simulated import SimulatedGpu
from clfreq.keeper import install

from .machine import AT_900, Service, as_user, public, scratch

NODES = {"n1": "a100-sxm4-80gb,a100-sxm4-80gb", "n2": "t4,t4"}
_CLONE_NEWNET, _SIOCSIFFLAGS, _SIOCSIFADDR, _IFF_UP = 0x40000000, 0x8914, 0x8916, 1
CONFIG = """\
ClusterName=clfreq
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}/controller
SlurmctldPidFile={folder}/controller.pid
SlurmctldLogFile={folder}/controller.log
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/%n.pid
SlurmdLogFile={folder}/%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_min_interval=0
KillWait=5
GresTypes=gpu
TaskProlog={folder}/prolog
Epilog={folder}/epilog
NodeName=n1 NodeAddr=127.0.0.1 Port=17001 CPUs=16 Gres=gpu:2
NodeName=n2 NodeAddr=127.0.0.1 Port=17002 CPUs=16 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
"""
# Real nodes have a /run and GPUs of their own, and OpenCL shows a task its GPU. Here variables do that.
PROLOG = """\
#!/bin/sh
cat {folder}/$SLURMD_NODENAME.sh
gpu=${{SLURM_STEP_GPUS:-0}}; gpu=${{gpu%%,*}}
echo export CLFREQ_GPU=$(sed -n $((gpu + 1))p {folder}/$SLURMD_NODENAME.uuids)
echo export SIMULATION_WORD=$((gpu * {words}))
"""
EPILOG = """\
#!/bin/sh
. {folder}/$SLURMD_NODENAME.sh
{epilog} && : > {folder}/ended-$SLURM_JOB_ID
"""


def need(*programs):
    if os.geteuid() or not all(map(shutil.which, programs)):
        pytest.skip(f"needs root and {', '.join(programs)}")


@contextlib.contextmanager
def loopback_only():
    """What this thread starts has no other network. Slurm and MPI cannot be told to listen on loopback alone."""
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/net") as outside:
        if libc.unshare(_CLONE_NEWNET):
            pytest.skip("needs the right to make a network namespace")
        try:
            with socket.socket() as control:
                fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
                # getaddrinfo takes a machine with no address but 127.0.0.1 to have no IPv4.
                alias = struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton("127.0.0.2"))
                fcntl.ioctl(control, _SIOCSIFADDR, alias)
            yield
        finally:
            libc.setns(outside.fileno(), _CLONE_NEWNET)


class Cluster:
    def __init__(self, stack):
        self.folder, self._stack, root = scratch(), stack, scratch()
        self.python, self.job, variables = public()
        self.variables = {**variables, **AT_900, "SLURM_CONF": str(self.folder / "slurm.conf")}
        run([*CLFREQ, "serve", "--install", "--root", root])
        self.nodes = {name: self._node(name, root / install.COPY / "clfreq-keeper") for name in NODES}
        fields = {"folder": self.folder, "words": ctypes.sizeof(SimulatedGpu) // 4}
        self._write("prolog", PROLOG.format(**fields))
        self._write("epilog", EPILOG.format(epilog=root / install.COPY / "epilog", **fields))
        self._write("slurm.conf", CONFIG.format(host=socket.gethostname().partition(".")[0], **fields))
        for index, stand_in in enumerate(("/dev/null", "/dev/zero")):  # Slurm numbers only real devices
            (self.folder / f"nvidia{index}").symlink_to(stand_in)
        self._write("gres.conf", f"Name=gpu File={self.folder}/nvidia[0-1]\n")
        self._write("munge.key", os.urandom(64).hex(), 0o600)
        files = (f"--{name}-file={self.folder}/munge.{name}" for name in ("key", "log", "pid", "seed"))
        self._daemon("munged", "--foreground", "--force", f"--socket={self.folder}/munge.sock", *files)
        eventually((self.folder / "munge.sock").exists)
        self._daemon("slurmctld", "-D")
        eventually(lambda: "UP" in run(["scontrol", "ping"], None, **self.variables).stdout)
        for name in NODES:
            self._daemon("slurmd", "-D", "-N", name)
        stack.callback(self._cancel_jobs)
        eventually(lambda: self.ask("sinfo", "--noheader", "--Node", "--format=%t").split() == ["idle", "idle"], 60)

    def _write(self, name, text, mode=0o755):
        (self.folder / name).write_text(text)
        (self.folder / name).chmod(mode)

    def _node(self, name, keeper):
        service = Service(scratch(), NODES[name], command=[keeper]).start()
        self._stack.callback(service.stop)
        (self.folder / f"spool-{name}").mkdir()
        self._write(f"{name}.sh", "".join(f"export {key}={value}\n" for key, value in service.variables.items()))
        self._write(f"{name}.uuids", "".join(f"{gpu.uuid.decode()}\n" for gpu in service.gpus))
        return service

    def _daemon(self, *command):
        env = {**os.environ, "SLURM_CONF": self.variables["SLURM_CONF"]}
        process = self._stack.enter_context(subprocess.Popen(command, env=env, cwd=self.folder))
        self._stack.callback(process.terminate)

    def _cancel_jobs(self):
        self.ask("scancel", "--partition=all")
        eventually(lambda: not self.ask("squeue", "--noheader"), 60)

    def ask(self, *command):
        return run(command, **self.variables).stdout.strip()

    def srun(self, options, *words, report=None):
        """The command with which a user without rights runs the job."""
        wrapper = [self.python, "-m", "clfreq", "run", *(["--report", report] if report else [])]
        return [*as_user(), "srun", *options.split(), *wrapper, "--", self.python, self.job, *words]

    def job_id(self, name):
        return self.ask("squeue", "--noheader", "--format=%i", f"--name={name}")

    def await_epilog(self, job_id):
        eventually((self.folder / f"ended-{job_id}").exists, 100)
