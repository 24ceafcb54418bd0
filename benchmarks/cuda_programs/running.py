"""Starts a program bare, under CUPTI or under clfreq, and gives it orders."""

from __future__ import annotations

import importlib.util
import json
import os
import subprocess
import sys
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

FOLDER = Path(__file__).resolve().parent
NATIVE = ("streams", "launches", "paced")
_numbers = count()


class Steps(NamedTuple):
    times_s: list[tuple[float, float, float]]  # began, enqueued, over
    digest: str

    @property
    def mean_s(self) -> float:
        return (self.times_s[-1][2] - self.times_s[0][0]) / len(self.times_s)


class Kernel(NamedTuple):
    """As CUPTI saw it."""

    start_ns: int
    end_ns: int
    launch: int
    graph: int
    stream: int
    threads: int
    name: str


@cache
def _native(scratch: Path) -> Path:
    subprocess.run(["nvcc", "-O2", "-cudart=static", "-o", scratch / "native", FOLDER / "native.cu"], check=True)
    return scratch / "native"


@cache
def _lister(scratch: Path) -> Path:
    """With the CUPTI of NVIDIA's wheel, which is the one that PyTorch loads too."""
    wheels = importlib.util.find_spec("nvidia")
    folders = wheels.submodule_search_locations if wheels else None
    library = next(path for folder in folders or () for path in Path(folder).glob("*/lib/libcupti.so.*"))
    flags = [f"-I{library.parents[1]}/include", f"-Xlinker={library}", f"-Xlinker=-rpath={library.parent}"]
    command = ["nvcc", "-shared", "-cudart=none", "-Xcompiler=-fPIC", "-o", scratch / "lister.so", FOLDER / "cupti.c"]
    subprocess.run([*command, *flags], check=True)
    return scratch / "lister.so"


class Running:
    """``way`` is bare, cupti or clfreq. Under clfreq it starts from no profile."""

    def __init__(self, program: str, way: str, scratch: Path, is_traced: bool = False) -> None:
        self.folder = scratch / f"{program}-{way}-{next(_numbers)}"
        self.folder.mkdir()
        self.trace, self.state = self.folder / "trace.jsonl", self.folder / "state"
        start = [_native(scratch)] if program in NATIVE else [sys.executable, FOLDER / "frameworks.py"]
        command, env = [*start, program], dict(os.environ)
        if way == "cupti":
            env |= {"CUDA_INJECTION64_PATH": str(_lister(scratch)), "KERNEL_LIST": str(self.folder / "kernels")}
        if way == "clfreq":
            report = self.folder / "report.json"
            command = [sys.executable, "-m", "clfreq", "run", "--no-summary", "--report", report, "--", *command]
            env |= {"CLFREQ_CACHE_DIR": str(self.folder / "cache"), "CLFREQ_STATE_DIR": str(self.state)}
            env |= {"CLFREQ_MODE": "observe", "CLFREQ_TRACE": str(self.trace) if is_traced else ""}
        self._process = subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def steps(self, number: int, kind: str = "step") -> Steps:
        assert self._process.stdin and self._process.stdout
        print(kind, number, file=self._process.stdin, flush=True)
        return Steps(**json.loads(self._process.stdout.readline()))

    def finish(self) -> None:
        self._process.communicate()
        if self._process.returncode:
            raise subprocess.CalledProcessError(self._process.returncode, self._process.args)

    def report(self) -> Any:
        return json.loads((self.folder / "report.json").read_text())

    def kernels(self) -> list[Kernel]:
        rows = (line.split(" ", 6) for line in (self.folder / "kernels").read_text().splitlines())
        return sorted(Kernel(*map(int, row[:6]), row[6]) for row in rows)
