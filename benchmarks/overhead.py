"""What clfreq costs an application, each figure beside a bare run made in turn with it.

Without a GPU, run it with CLFREQ_NVML=sim:a100-sxm4-80gb. On a real one, set CLFREQ_MODE=observe.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import processes

ROOT = Path(__file__).parent.parent
WRAPPER = [sys.executable, "-m", "clfreq", "run", "--"]
BATCH = 5000
PYOPENCL = f"""
import sys, time, numpy as np, pyopencl as cl
context = cl.create_some_context(interactive=False)
queue = cl.CommandQueue(context)
source = "kernel void k(global int *a, global int *b, int n) {{ a[0] += n; }}"
kernel = cl.Program(context, source).build().k
kernel.set_scalar_arg_dtypes([None, None, np.int32])
a = cl.Buffer(context, cl.mem_flags.READ_WRITE, 4)

def launches():
    for _ in range({BATCH}):
        kernel(queue, (1,), None, a, a, 1)
    queue.finish()
    return {BATCH}

def paced():
    began = time.perf_counter()
    for i in range(2000):
        for _ in range(10):
            kernel(queue, (1,), None, a, a, 1)
        time.sleep(max(0, began + (i + 1) / 1000 - time.perf_counter()))
    return 20000

def builds():
    cl.Program(context, source + "/*" + "x" * 20000 + "*/").build()
    return 1

while order := sys.stdin.read(1):
    began = time.perf_counter()
    count = {{"l": launches, "p": paced, "b": builds}}[order]()
    print((time.perf_counter() - began) / count * 1e6, flush=True)
"""


@contextlib.contextmanager
def serving(command: list[str]) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        order(process, "l")
        time.sleep(2)  # the governor starts, and analyses the program
        yield process


def order(process: subprocess.Popen[str], what: str) -> float:
    assert process.stdin and process.stdout
    process.stdin.write(what)
    process.stdin.flush()
    return float(process.stdout.readline())


def in_turn(bare: list[str], governed: list[str], what: str, rounds: int) -> tuple[float, float]:
    """Median microseconds. Processes differ by chance, so three of each take part."""
    times: tuple[list[float], list[float]] = [], []
    for _ in range(3):
        with serving(bare) as first, serving(governed) as second:
            for _ in range(rounds):
                times[0].append(order(first, what))
                times[1].append(order(second, what))
    return statistics.median(times[0]), statistics.median(times[1])


def seconds(command: list[str]) -> float:
    began = time.perf_counter()
    subprocess.run(command, check=True, stderr=subprocess.DEVNULL)
    return time.perf_counter() - began


def start_up() -> None:
    timed = (
        "import time; t = time.perf_counter; a = t(); import clfreq; b = t(); clfreq.install(); print(b - a, t() - b)"
    )
    runs = [list(map(float, subprocess.check_output([sys.executable, "-c", timed]).split())) for _ in range(9)]
    importing, installing = (1e3 * statistics.median(column) for column in zip(*runs, strict=True))
    python = 1e3 * statistics.median(seconds([sys.executable, "-c", ""]) for _ in range(9))
    added = 1e3 * statistics.median(seconds([*WRAPPER, "true"]) - seconds(["true"]) for _ in range(15))
    print(f"import clfreq {importing:.1f} ms, install() {installing:.1f} ms, clfreq run adds {added:.0f} ms")
    print(f"  (starting Python takes {python:.0f} ms)")


def helpers(installed: list[str]) -> None:
    with serving(installed) as process:
        state = os.environ["CLFREQ_STATE_DIR"]
        found = {"application": process.pid}
        found |= {name: pid for name in ("governor", "keeper") for pid in processes.helpers(name, state)}
        for label, rounds in (("the first 10 s", 5), ("the next 50 s", 25)):
            before = processes.cpu_s(found["governor"])
            paced_s = sum(order(process, "p") * 20000 / 1e6 for _ in range(rounds))
            share = (processes.cpu_s(found["governor"]) - before) / paced_s
            print(f"governor's CPU at 10,000 launches a second, over {label}: {share:.1%}")
        for label in ("after one million launches", "after two million"):
            for _ in range(1_000_000 // BATCH):
                order(process, "l")
            print(
                f"MB {label}: " + ", ".join(f"{name} {processes.resident_mb(pid):.1f}" for name, pid in found.items())
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(CLFREQ_STATE_DIR=f"{scratch}/state", CLFREQ_CACHE_DIR=f"{scratch}/cache")
        subprocess.run(["cc", "-O2", ROOT / "tests/native/app.c", "-o", f"{scratch}/app", "-lOpenCL"], check=True)
        native, python = [f"{scratch}/app", "cost", str(BATCH)], [sys.executable, "-c", PYOPENCL]
        installed = [sys.executable, "-c", "import clfreq; clfreq.install()" + PYOPENCL]
        for label, bare, governed in (("C", native, WRAPPER + native), ("pyopencl", python, installed)):
            bare_us, governed_us = in_turn(bare, governed, "l", rounds)
            print(f"a launch from {label}: {governed_us:.2f} µs against {bare_us:.2f}, {governed_us / bare_us:.3f}×")
        bare_us, governed_us = in_turn(python, installed, "b", rounds)
        print(f"a build of 20 kB: {governed_us / 1e3:.2f} ms against {bare_us / 1e3:.2f}")
        helpers(installed)
        start_up()


if __name__ == "__main__":
    main()
