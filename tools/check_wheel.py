"""Installs a wheel as a user without a compiler would, and runs an OpenCL program under it on a simulated GPU.

python tools/check_wheel.py dist/*.whl

The environment is new and outside the checkout. PATH has only its own programs, and the linker, which the system's PoCL
runs on each kernel.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

EXAMPLE = Path(__file__).parent.parent / "examples/two_kernels.py"


def check(wheel: Path, folder: Path) -> None:
    venv.create(home := folder / "home")
    (home / "bin/ld").symlink_to(shutil.which("ld") or sys.exit("PoCL needs ld: install binutils."))
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("CLFREQ_", "PYTHON"))}
    variables = kept | {
        "PATH": str(home / "bin"),
        "CC": "false",
        "CLFREQ_NVML": "sim:a100-sxm4-80gb",
        "CLFREQ_STATE_DIR": str(folder / "state"),
        "CLFREQ_CACHE_DIR": str(folder / "cache"),
        "CLFREQ_SWITCH": "launch",
        "CLFREQ_STRICT": "1",
    }

    def run(*command: object) -> None:
        if subprocess.call(list(map(str, command)), cwd=folder, env=variables):
            sys.exit(f"This failed: {' '.join(map(str, command))}")

    pip = sys.executable, "-m", "pip", "--python", home / "bin/python", "--disable-pip-version-check"
    run(*pip, "install", "--quiet", "--only-binary", ":all:", "--no-compile", wheel, "pyopencl")
    run("python", "-c", "import clfreq.gpu._fast")  # without which clfreq would quietly use pynvml
    run("clfreq", "run", "--policy", "energy", "--report", "r.json", "--", "python", shutil.copy(EXAMPLE, folder))
    report = json.loads((folder / "r.json").read_text())
    analysed = sorted(kernel["name"] for kernel in report["kernels"] if kernel["analysed"])
    (gpu,) = report["gpus"]
    if analysed != ["logistic", "triad"] or not (gpu["controlled"] and gpu["switches"] and gpu["restored"]):
        run("clfreq", "report", "r.json")
        sys.exit("The job was not governed as it should be.")
    print(f"{wheel.name}: both kernels were analysed, and the clocks were set and restored.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as name:
        check(Path(sys.argv[1]).absolute(), Path(name))
