"""Real processes, a real OpenCL device, and the simulated NVML and CUDA driver, as the tests use them."""

import collections
import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import processes
import pytest

from clfreq.gpu import simulated_cuda
from clfreq.gpu.simulated import Simulation
from clfreq.system.folders import state_dir

ROOT = Path(__file__).parent.parent
CLFREQ = [sys.executable, "-m", "clfreq"]
SLOW = pytest.mark.skipif(not os.environ.get("SLOW_TESTS"), reason="takes minutes: set SLOW_TESTS=1")

# The start of a pyopencl program. `stream` is memory-bound and `spin` compute-bound. Each stores the simulated core
# clock that it ran at, which it reads from the simulation's own memory.
PRELUDE = '''
import mmap, os, sys, time
import numpy as np, pyopencl as cl
SOURCE = """
kernel void stream(global int *seen, int place, global volatile const int *gpu, global float *a) {
    size_t i = get_global_id(0);
    a[i] = a[i + get_global_size(0)];
    if (i == 0) seen[place] = gpu[0];
}
kernel void spin(global int *seen, int place, global volatile const int *gpu, global float *a, int steps) {
    float x = a[get_global_id(0)];
    for (int i = 0; i < steps; i++) x = x * x * 0.5f + 0.25f;
    a[get_global_id(0)] = x;
    if (get_global_id(0) == 0) seen[place] = gpu[0];
}
"""
ctx = cl.create_some_context(interactive=False)
queue = cl.CommandQueue(ctx)
flags = cl.mem_flags
if os.environ.get("SIMULATION_FILE"):
    clock = np.memmap(os.environ["SIMULATION_FILE"], np.int32, "r+", shape=1024)
else:
    clock = np.zeros(1024, np.int32)
gpu = cl.Buffer(ctx, flags.READ_ONLY | flags.USE_HOST_PTR, hostbuf=clock)
seen = cl.Buffer(ctx, flags.READ_WRITE | flags.COPY_HOST_PTR, hostbuf=np.zeros(4096, np.int32))
data = cl.Buffer(ctx, flags.READ_WRITE | flags.COPY_HOST_PTR, hostbuf=np.zeros(1 << 23, np.float32))
kernels = {}

def launch(name, place=0, on=None, size=None, steps=400, **more):
    if not kernels:
        kernels.update({k.function_name: k for k in cl.Program(ctx, SOURCE).build().all_kernels()})
    size, extra = (size or 1 << 22, ()) if name == "stream" else (size or 1 << 13, (np.int32(steps),))
    return kernels[name](on or queue, (size,), None, seen, np.int32(place), gpu, data, *extra, **more)

def clocks_seen(count):
    found = np.empty(4096, np.int32)
    cl.enqueue_copy(queue, found, seen)
    return found[:count].tolist()
'''
# Follows the prelude. The driver builds the kernels, and clang does not.
REJECTED = "SOURCE += '#ifdef __NVPTX__\\n#error not for this compiler\\n#endif'\n"
# Follows the prelude, under POCL_DEVICES="pthread pthread". Each queue is on a simulated GPU of its own.
TWO_DEVICES = """
    ctx = cl.Context(ctx.devices[0].platform.get_devices())
    queues = [cl.CommandQueue(ctx, device) for device in ctx.devices]
    gpu, seen, data = (cl.Buffer(ctx, flags.READ_WRITE, one.size) for one in (gpu, seen, data))
"""


def simulate(monkeypatch, names="a100-sxm4-80gb"):
    """Makes every process that the test starts use these simulated GPUs, and returns them."""
    monkeypatch.setenv("CLFREQ_NVML", f"sim:{names}")
    monkeypatch.delenv("CLFREQ_MODE", raising=False)
    simulation = Simulation(names, state_dir())
    monkeypatch.setenv("SIMULATION_FILE", str(simulation.path))
    return simulation.gpus


def program(folder, body, before="", name="app.py"):
    """The command for a pyopencl program: ``before``, the prelude, then ``body``."""
    path = folder / name
    path.write_text(textwrap.dedent(before) + "\n" + PRELUDE + textwrap.dedent(body))
    return [sys.executable, str(path)]


def cuda_curves(gpu):
    """Those of the kernels in native/cuda_kernels.ptx: `stream` is memory-bound and `spin` compute-bound."""
    return {"stream": simulated_cuda.made_up_curve(gpu, 0.7), "spin": simulated_cuda.made_up_curve(gpu, 2)}


def simulate_cuda(monkeypatch, names="a100-sxm4-80gb", library=simulated_cuda.LIBRARY):
    """As ``simulate``, and every process finds the simulated CUDA driver too."""
    gpus = simulate(monkeypatch, names)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, value in simulated_cuda.variables(Simulation(names, state_dir()), cuda_curves(gpus[0]), library).items():
        monkeypatch.setenv(name, value)
    return gpus


def cuda_program(body, before=""):
    """The command for a Python program: ``before``, then ``body``, with all of native/cuda_driver.py at hand."""
    imports = f"import os, sys, time\nsys.path.append({str(ROOT / 'tests/native')!r})\nfrom cuda_driver import *\n"
    return [sys.executable, "-c", textwrap.dedent(before) + "\n" + imports + textwrap.dedent(body)]


def launch_counts(report):
    """By name. A graph's is cut short of its hash, and kernels that share a name are added up."""
    counts = collections.Counter()
    for kernel in report["kernels"]:
        counts[kernel["name"].partition(" (")[0]] += kernel["launches"]
    return dict(counts)


def run(command, status=0, cwd=None, **variables):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, cwd=cwd, env={**os.environ, **variables}, timeout=200
    )
    assert status is None or done.returncode == status, done.stderr
    return done


def start(command, **variables):
    """In a process group of its own, with pipes for all three streams."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    env = {**os.environ, **variables}
    return subprocess.Popen(list(map(str, command)), text=True, env=env, start_new_session=True, **pipes)


def wrapped(folder, command, *options, status=0, **variables):
    """Runs a command under the wrapper, and returns the finished process and the report."""
    path = folder / "report.json"
    done = run([*CLFREQ, "run", "--report", path, *options, "--", *command], status, **variables)
    return done, json.loads(path.read_text())


def the_line(stderr):
    (line,) = stderr.splitlines()
    assert line.startswith("clfreq: ")
    return line


def by_name(report):
    return {kernel["name"]: kernel for kernel in report["kernels"]}


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return value


def helpers(module):
    """The PIDs of the governors or keepers that belong to this test, known by its state folder."""
    return processes.helpers(module, os.environ["CLFREQ_STATE_DIR"])
