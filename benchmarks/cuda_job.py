"""What a CUDA job's many kernels cost the governor: their report, and the analysis of their modules.

python benchmarks/cuda_job.py report [KERNELS]     each with a symbol of 1 kB and features of its own
python benchmarks/cuda_job.py modules [SECONDS]    200 kernels from 100 modules, each of 20 MB of PTX

The job is made up, and runs on the virtual GPU. The modules are analysed in real time.
"""

import json
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any

import cramjam
from replay import governed
from virtual import VirtualGpu
from virtual.synthetic import WORLD

from clfreq.core.features import FEATURES
from clfreq.core.settings import VARIABLES
from clfreq.reports import Report, merge
from clfreq.system import terminal
from clfreq.wire import shim

SETTINGS = ("",) * len(VARIABLES)
RANKS, MODULES, KERNELS_PER_MODULE, INSTRUCTIONS = 8, 100, 200, 3000
OPCODES = ("add.s32", "mul.wide.u32", "fma.rn.f32", "ld.global.f32", "mov.u32", "and.b32", "st.shared.f32")


def started() -> tuple[governed.Governor, VirtualGpu]:
    gpu = VirtualGpu(WORLD, 0.005)
    governor = governed.Governor(governed.VirtualMachine(gpu, False, governed.Profiles({}, {})), {})
    governor.hear([(shim.Configure(SETTINGS), b""), (shim.Device(1, "device", 0), b"")])
    return governor, gpu


def slot(number: int, program: int, name: str) -> tuple[shim.Slot, bytes]:
    return shim.Slot(number, program, 1, name, SETTINGS, (1024,), api="cuda"), b""


def symbol(number: int) -> str:
    parts = [f"Operation{number}", *(f"SomeLongPolicyOfATemplate{i}" for i in range(30))]
    return "_ZN2at6native18elementwise_kernelI" + "".join(f"NS0_{len(p)}{p}IfEE" for p in parts) + "EEviT_"


def reports(kernels: int, folder: Path) -> list[list[str]]:
    (governor, gpu), random = started(), Random(0)
    shares = {symbol(number): {name: random.random() for name in FEATURES} for number in range(kernels)}
    governor.hear([(shim.Build(1, 1), json.dumps(shares).encode())])
    while gpu.now_s <= governed.ANALYSIS_S:
        gpu.pass_time(gpu.due_s, 100, 0, 0)
        gpu.attend()
    governor.hear([slot(number, 1, name) for number, name in enumerate(shares)])
    governor.wake()
    governor.counts[:] = [random.randint(1, 1000) for _ in shares]  # none was watched, so each needs its own prediction
    rows = []

    def timed(label: str, work: Callable[[], Any]) -> Any:
        began_s = time.process_time()
        result = work()
        rows.append([label, f"{time.process_time() - began_s:.2f} s of CPU"])
        return result

    report = timed(f"a report of {kernels:,} kernels, made", governor.report)
    timed("as JSON", lambda: Report(report).save(folder / "one.json"))
    timed("as a table", lambda: str(Report(report)))
    timed("as a page", lambda: Report(report).save(folder / "one.html"))
    paths = [folder / f"{rank}.json" for rank in range(RANKS)]
    for rank, path in enumerate(paths):
        Report(report | {"ranks": [report["ranks"][0] | {"rank": rank}]}).save(path)
    timed(f"{RANKS} ranks merged", lambda: merge.merge(paths))
    return [*rows, ["one rank's JSON", f"{paths[0].stat().st_size / 1e6:.0f} MB"]]


def packed_ptx() -> tuple[bytes, int]:
    """And its size unpacked."""
    random = Random(0)
    lines = (f"{random.choice(OPCODES)} \t%r{n}, %r{random.randrange(9000)}, %r{n + 1};" for n in range(INSTRUCTIONS))
    body = "\n\t".join(lines)
    ptx = "".join(f".visible .entry k{number}()\n{{\n{body}}}\n" for number in range(KERNELS_PER_MODULE)).encode()
    return bytes(cramjam.zstd.compress(ptx)), len(ptx)


def modules(seconds: float, folder: Path) -> list[list[str]]:
    (governor, _), (packed, size) = started(), packed_ptx()
    governor.machine.cache.folder = folder
    before, began_s = os.times(), time.monotonic()
    for number in range(MODULES):
        governor.hear([(shim.Binary(number + 1, str(number), len(packed), True, "zstd", size), packed)])
        governor.hear([slot(2 * number + i, number + 1, f"k{i}") for i in range(2)])
    counted = 0
    while counted < 2 * MODULES and time.monotonic() < began_s + seconds:
        time.sleep(0.5)
        governor.wake()
        counted = sum(one.program.kernel(one.name) is not None for one in governor.job.slots)
    governor.job.close()
    took_s, cpu_s = time.monotonic() - began_s, sum(os.times()[:4]) - sum(before[:4])
    return [
        [f"kernels with features after {took_s:.0f} s", f"{counted} of {2 * MODULES}"],
        ["the governor and its worker", f"{cpu_s:.1f} s of CPU, {cpu_s / took_s:.1%} of a core"],
        ["the worker's peak memory", f"{resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024:.0f} MB"],
    ]


def main() -> None:
    if sys.argv[1:2] not in (["report"], ["modules"]):
        sys.exit(__doc__)
    measure, default = (reports, 5000) if sys.argv[1] == "report" else (modules, 60)
    with tempfile.TemporaryDirectory() as folder:
        rows = measure(int(sys.argv[2]) if sys.argv[2:] else default, Path(folder))
    print(terminal.table(["Measured", "Result"], rows))


if __name__ == "__main__":
    main()
