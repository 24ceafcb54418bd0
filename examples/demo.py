"""Runs an OpenCL and a CUDA program under clfreq on a simulated GPU, and shows what was chosen, set and restored."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from clfreq.core.features import FEATURES
from clfreq.gpu import simulated_cuda
from clfreq.gpu.simulated import SimulatedGpu, Simulation
from clfreq.reports import Report
from clfreq.system.folders import state_dir
from clfreq.system.terminal import table

GPU = "a100-sxm4-80gb"


def run(example: str, policy: str, scratch: Path, **settings: str) -> dict[str, Any]:
    """Shows the command, and returns its report."""
    settings = {"CLFREQ_NVML": f"sim:{GPU}", **settings}
    variables = " ".join(f"{name}={value}" for name, value in settings.items())
    print(f"$ {variables} clfreq run --policy {policy} -- python examples/{example}", flush=True)
    options = ["--no-summary", "--policy", policy, "--report", f"{scratch}/r.json"]
    command = [sys.executable, "-m", "clfreq", "run", *options, "--", sys.executable, Path(__file__).with_name(example)]
    if status := subprocess.call(command, env={**os.environ, **settings}):
        sys.exit(status)
    return json.loads((scratch / "r.json").read_text())


def show_opencl(gpu: SimulatedGpu, scratch: Path) -> None:
    print(f"OpenCL: the kernels really run, on this machine's device. The {gpu.name.decode()} is SIMULATED.\n")
    report = run("two_kernels.py", "energy", scratch, CLFREQ_SWITCH="launch")
    print("\nFeatures: each kind of operation's share in the kernel's LLVM IR\n")
    rows = [[kernel["name"], *(f"{kernel['features'][name]:.0%}" for name in FEATURES)] for kernel in report["kernels"]]
    print(table(["kernel", *(f">{name}" for name in FEATURES)], rows))
    print(f"\n{Report(report)}\n\nWhat the simulated NVML was told\n")
    calls = gpu.calls()
    rows = [[f"{1e3 * (call.time_s - calls[0].time_s):.0f}", call.name, call.second or ""] for call in calls]
    print(table([">ms", "call", ">MHz"], rows))


def show_cuda(simulation: Simulation, scratch: Path) -> None:
    (gpu,) = simulation.gpus
    curve = simulated_cuda.made_up_curve(gpu, slows_below=0.6)
    os.environ.update(simulated_cuda.variables(simulation, {"update": curve}))
    print("\nCUDA: the driver is SIMULATED too. A launch's time and power follow a made-up, memory-bound curve.\n")
    print(f"\n{Report(run('cuda_job.py', 'balanced', scratch))}")


def main(scratch: Path) -> int:
    for name in [name for name in os.environ if name.startswith("CLFREQ_") and name != "CLFREQ_CLANG"]:
        del os.environ[name]
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.environ.update(
        CLFREQ_NVML=f"sim:{GPU}", CLFREQ_STATE_DIR=str(scratch / "state"), CLFREQ_CACHE_DIR=str(scratch / "cache")
    )
    simulation = Simulation(GPU, state_dir())
    (gpu,) = simulation.gpus
    found, found_mhz = gpu.settings(), gpu.core_mhz
    show_opencl(gpu, scratch)
    show_cuda(simulation, scratch)
    is_restored = bool(gpu.calls()) and gpu.settings() == found
    outcome = "restored" if is_restored else "NOT restored"
    print(f"\nClocks {outcome}: found at {found_mhz} MHz, left at {gpu.core_mhz} MHz.")
    return 0 if is_restored else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder)))
