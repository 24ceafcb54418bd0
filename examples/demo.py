"""Runs two_kernels.py under clfreq with a simulated GPU, and shows what was chosen, set and restored."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from clfreq.core.features import FEATURES
from clfreq.gpu.simulated import Simulation
from clfreq.reports import Report
from clfreq.system.folders import state_dir
from clfreq.system.terminal import table

GPU = "a100-sxm4-80gb"


def main(scratch: Path) -> int:
    for name in [name for name in os.environ if name.startswith("CLFREQ_") and name != "CLFREQ_CLANG"]:
        del os.environ[name]
    settings = {"CLFREQ_NVML": f"sim:{GPU}", "CLFREQ_SWITCH": "launch"}
    os.environ.update(settings, CLFREQ_STATE_DIR=str(scratch / "state"), CLFREQ_CACHE_DIR=str(scratch / "cache"))
    (gpu,) = Simulation(GPU, state_dir()).gpus
    found, found_mhz = gpu.settings(), gpu.core_mhz

    print(f"The kernels really run, on this machine's OpenCL device. The {gpu.name.decode()} is SIMULATED.\n")
    variables = " ".join(f"{name}={value}" for name, value in settings.items())
    print(f"$ {variables} clfreq run --policy energy -- python examples/two_kernels.py", flush=True)
    wrapper = [
        sys.executable,
        "-m",
        "clfreq",
        "run",
        "--no-summary",
        "--policy",
        "energy",
        "--report",
        f"{scratch}/r.json",
    ]
    if status := subprocess.call([*wrapper, "--", sys.executable, Path(__file__).with_name("two_kernels.py")]):
        return status
    report = json.loads((scratch / "r.json").read_text())

    print("\nFeatures: each kind of operation's share in the kernel's LLVM IR\n")
    rows = [[kernel["name"], *(f"{kernel['features'][name]:.0%}" for name in FEATURES)] for kernel in report["kernels"]]
    print(table(["kernel", *(f">{name}" for name in FEATURES)], rows))
    print(f"\n{Report(report)}\n\nWhat the simulated NVML was told\n")
    calls = gpu.calls()
    rows = [[f"{1e3 * (call.time_s - calls[0].time_s):.0f}", call.name, call.second or ""] for call in calls]
    print(table([">ms", "call", ">MHz"], rows))
    is_restored = bool(calls) and gpu.settings() == found
    outcome = "restored" if is_restored else "NOT restored"
    print(f"\nClocks {outcome}: found at {found_mhz} MHz, left at {gpu.core_mhz} MHz.")
    return 0 if is_restored else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder)))
