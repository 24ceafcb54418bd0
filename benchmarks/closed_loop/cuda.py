"""A steady CUDA job on the simulated driver, by each route that real programs take to the driver."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from clfreq.gpu.simulated import SimulatedGpu
from clfreq.gpu.simulated_cuda import BLOCK_S, LIBRARY, Curve

PROGRAMS = Path(__file__).resolve().parents[2] / "tests/native"
PTX = PROGRAMS / "cuda_kernels.ptx"
LAUNCH_S = 0.001

# Python programs that take the arguments of cuda_app.c. An extension is that program, built as a library.
SCRIPT = "import sys\n{}\nassert 'pyopencl' not in sys.modules"
INSTALL = "import clfreq, os; clfreq.install(os.environ['POLICY'])\n"
CTYPES = f"""
sys.path.append({str(PROGRAMS)!r})
from cuda_driver import Context
kernel, blocks, count = sys.argv[-3:]
(context := Context()).launch(kernel, int(blocks), times=int(count))
print(context.ran())
"""
IMPORT_EXTENSION = "import ctypes; extension = ctypes.CDLL(sys.argv.pop(1))\n"
CALL_EXTENSION = "extension.main(len(sys.argv), (ctypes.c_char_p * len(sys.argv))(*map(str.encode, sys.argv)))\n"


class Route(NamedTuple):
    to_driver: str  # as cuda_app.c names it, or "ctypes"
    python: str = ""  # the script, unless the program is native
    governed_by: str = "wrapper"  # or "variable", or "install"


ROUTES = {
    "linked": Route("linked"),
    "linked, per thread": Route("linked-per-thread"),
    "dlsym": Route("dlsym"),
    "dlsym, per thread": Route("dlsym-per-thread"),
    "dlopen by path": Route(str(LIBRARY)),
    "runtime": Route("runtime"),
    "runtime, per thread": Route("runtime-per-thread"),
    "ctypes": Route("ctypes", CTYPES),
    "ctypes, variable": Route("ctypes", CTYPES, "variable"),
    "ctypes, install": Route("ctypes", INSTALL + CTYPES, "install"),
    "runtime in Python, variable": Route("runtime", IMPORT_EXTENSION + CALL_EXTENSION, "variable"),
    "runtime in Python, install": Route("runtime", IMPORT_EXTENSION + INSTALL + CALL_EXTENSION, "install"),
    "linked extension, install": Route("linked", IMPORT_EXTENSION + INSTALL + CALL_EXTENSION, "install"),
}


def _built(route: Route, folder: Path) -> Path:
    """Kept in the folder for the next time."""
    is_linked = route.to_driver.startswith("linked")
    path = folder / f"{'linked' if is_linked else 'opener'}{'.so' if route.python else ''}"
    flags = [
        "-pthread",
        *(["-shared", "-fPIC"] if route.python else []),
        *(["-DLINKED", LIBRARY] if is_linked else ["-ldl"]),
    ]
    if not path.exists():
        subprocess.run(["cc", "-Wall", "-Wextra", "-Werror", PROGRAMS / "cuda_app.c", "-o", path, *flags], check=True)
    return path


def job(route: Route, builds: Path, policy: str, report: Path, *words: object) -> tuple[list[str], dict[str, str]]:
    """The command that runs cuda_app.c's ``words`` under clfreq, and the variables that it needs."""
    command = [] if route.to_driver == "ctypes" else [_built(route, builds), route.to_driver, PTX]
    if route.python:
        command = [sys.executable, "-c", SCRIPT.format(route.python), *command]
    if route.governed_by == "wrapper":
        command = [sys.executable, "-m", "clfreq", "run", "--no-summary", "--policy", policy, "--", *command]
    variable = "CLFREQ_POLICY" if route.governed_by == "variable" else "POLICY"
    return [*map(str, [*command, *words])], {variable: policy, "CLFREQ_REPORT": str(report)}


class Outcome(NamedTuple):
    """By the simulated GPU's own account of the time in which kernels ran."""

    saving: float
    slowdown: float
    report: dict[str, Any]


def run_steadily(route: Route, folder: Path, policy: str, gpu: SimulatedGpu, curve: Curve, launches: int) -> Outcome:
    """Launches ``stream``, whose curve the driver must have been given."""
    blocks, report = round(LAUNCH_S / BLOCK_S), folder / "report.json"
    command, variables = job(route, folder, policy, report, "steady", "stream", blocks, launches)
    before_s, before_j = gpu.busy_s, gpu.busy_j
    done = subprocess.run(command, env={**os.environ, **variables}, check=True, stdout=subprocess.PIPE, text=True)
    if int(done.stdout) != launches:
        raise RuntimeError(f"{done.stdout.strip()} of {launches} launches ran")
    stock = next(point for point in curve if (point.core_mhz, point.mem_mhz) == (gpu.boost_mhz, gpu.default_mem_mhz))
    stock_s = launches * blocks * BLOCK_S
    saving = 1 - (gpu.busy_j - before_j) / (stock_s * stock.power_w)
    return Outcome(saving, (gpu.busy_s - before_s) / stock_s - 1, json.loads(report.read_text()))
