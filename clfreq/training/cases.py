"""What can be measured: a kernel with the arguments of one launch, from a micro-benchmark, an application or a file."""

from __future__ import annotations

import functools
import math
import re
import runpy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from clfreq.analysis import Kernel, analyse_source
from clfreq.analysis.launch import Description, describe_live, reach
from clfreq.analysis.types import MAX_SOURCE_BYTES
from clfreq.core.errors import InputError
from clfreq.system.files import decode, read_bytes
from clfreq.training import microbenchmarks as micro

MICRO_SIZES = (1 << 25, 1 << 26, 1 << 27)  # words read; with those written, the least is well above any GPU's cache
LOCAL_ELEMENTS, MAX_BUFFER_BYTES = 1024, 16 << 30
_DTYPES = {"char": "i1", "short": "i2", "int": "i4", "long": "i8", "half": "f2", "float": "f4", "double": "f8"}
_DTYPES |= {f"u{name}": f"u{code[1]}" for name, code in _DTYPES.items() if code[0] == "i"}


@dataclass(frozen=True)
class Local:
    nbytes: int


@dataclass(frozen=True)
class Launch:
    global_size: Sequence[int]
    local_size: Sequence[int] | None
    arguments: Sequence[Any]  # numpy arrays for buffers, numpy scalars, or Local

    @property
    def scalars(self) -> dict[int, bytes]:
        return {i: a.tobytes() for i, a in enumerate(self.arguments) if isinstance(a, np.generic)}

    @property
    def buffer_bytes(self) -> dict[int, int]:
        return {i: a.nbytes for i, a in enumerate(self.arguments) if isinstance(a, np.ndarray)}


@dataclass(frozen=True)
class Case:
    name: str
    role: str  # micro or app
    source: str
    kernel: str
    prepare: Callable[[], Launch]  # makes the data, which can be large
    options: str = ""
    settings: str = ""  # what else decides the launch, where the name does not say

    def describe(self, launch: Launch) -> Description:
        kernel = analysed(self.source, self.options).get(self.kernel)
        if not kernel:
            raise InputError(f"the source of {self.name} has no kernel {self.kernel!r}")
        return describe_live(kernel, launch.global_size, launch.local_size, launch.scalars, launch.buffer_bytes)


@functools.lru_cache(maxsize=32)
def analysed(source: str, options: str = "") -> dict[str, Kernel]:
    return {kernel.name: kernel for kernel in analyse_source(source, options)}


@functools.lru_cache(maxsize=1)
def _micro_arrays(size: int) -> tuple[Any, Any]:
    words = np.random.default_rng(0).integers(0, 1 << 23, size, np.uint32)
    return np.zeros(size, np.uint32), words | np.uint32(0x3F800001)


def _micro_launch(benchmark: micro.Microbenchmark, size: int) -> Launch:
    tile = micro.GROUP * micro.LANES * benchmark.accesses
    arrays = _micro_arrays(max(size, micro.GROUP * micro.LANES * micro.INTENSITIES[-1]))
    scalars = np.uint32(micro.WHOLE), np.float32(micro.FACTOR)
    return Launch([max(1, size // tile) * micro.GROUP], [micro.GROUP], [*arrays, *scalars])


def micro_cases(size: int = MICRO_SIZES[0], quick: bool = False) -> list[Case]:
    program = functools.cache(micro.program)
    return [
        Case(each.name, "micro", program(each.pattern), each.name, functools.partial(_micro_launch, each, size))
        for each in micro.microbenchmarks()
        if not quick or each.name in micro.QUICK
    ]


def _application_launch(host: Path, prepare: Callable[[int], Any], size: int) -> Launch:
    try:
        global_size, arguments = prepare(size)
    except Exception as error:  # the user's code
        raise InputError(f"{host}: prepare({size}) failed: {error!r}") from None
    return Launch(global_size, None, arguments)


def application_cases(folder: Path, sizes: Sequence[int] = ()) -> list[Case]:
    """Of each NAME.cl with a NAME.py that has ``SIZES`` and ``prepare(size)``, as in benchmarks/applications."""
    cases = []
    for path in sorted(path for path in folder.glob("*.cl") if path.with_suffix(".py").is_file()):
        host, source = path.with_suffix(".py"), decode(read_bytes(path, MAX_SOURCE_BYTES))
        try:
            names = runpy.run_path(str(host))
            prepare, wanted = names["prepare"], sizes or list(names["SIZES"])
        except Exception as error:  # the user's code
            raise InputError(f"{host} must define SIZES and prepare(size): {error!r}") from None
        for size in dict.fromkeys(wanted):
            launch = functools.partial(_application_launch, host, prepare, size)
            cases.append(Case(f"{path.stem}_{size}", "app", source, path.stem, launch, _including(folder)))
    if not cases:
        raise InputError(f"{folder} holds no application: a NAME.cl with a NAME.py beside it")
    return cases


def _including(folder: Path) -> str:
    path = str(folder.absolute())
    return f'-I "{path}"' if " " in path else f"-I {path}"


def _dtype(kernel: Kernel, name: str, declared: str) -> tuple[np.dtype[Any], int]:
    """The type of a parameter's elements, and how many make a vector."""
    match = re.match(r"([a-z]+)(?:\D*?(\d+))?", declared)
    if not match or match[1] not in _DTYPES or declared.startswith("image"):
        raise InputError(f"cannot make up the argument {declared} {name} of {kernel.name}: give a folder with a host")
    return np.dtype(_DTYPES[match[1]]), {0: 1, 3: 4}.get(lanes := int(match[2] or 0), lanes)


def _made_up_launch(kernel: Kernel, global_size: Sequence[int], args: Mapping[str, float]) -> Launch:
    """Floats lie between 1 and 2, and integers below 16, so that they are harmless as indices and counts."""
    parameters = kernel.plan["parameters"] if kernel.plan else []
    scalars = {name: args[name] for name, _, kind in parameters if kind == "scalar"}
    rng, arguments, ends = np.random.default_rng(0), list[Any](), reach(kernel, global_size, scalars)
    for index, (name, declared, kind) in enumerate(parameters):
        dtype, lanes = _dtype(kernel, name, declared)
        if kind == "scalar":
            whole = dtype.kind != "f"
            if whole and not (args[name] % 1 == 0 and np.iinfo(dtype).min <= args[name] <= np.iinfo(dtype).max):
                raise InputError(f"the argument {name} is {args[name]:g}, which is no {declared}")
            arguments.append(dtype.type(int(args[name]) if whole else args[name]))
        elif kind == "local":
            arguments.append(Local(int(args.get(name, LOCAL_ELEMENTS)) * lanes * dtype.itemsize))
        else:
            needed = max(ends[index] / dtype.itemsize, math.prod(global_size) * lanes)
            count = args.get(name, 0) * lanes or 2 * needed + (1 << 16)
            if not 1 <= count * dtype.itemsize <= MAX_BUFFER_BYTES:
                raise InputError(f"cannot make {name} {count:.0f} elements long: give its length with --arg {name}=N")
            floating, count = dtype.kind == "f", int(count)
            values = rng.random(count, np.float32) + 1 if floating else rng.integers(0, 16, count, np.uint8)
            arguments.append(values.astype(dtype, copy=False))
    return Launch(global_size, None, arguments)


def file_cases(path: Path, options: str, sizes: Sequence[Sequence[int]], args: Mapping[str, float]) -> list[Case]:
    """Each kernel of a file at each global size, on made-up data. ``args`` has the scalars, and buffers' lengths."""
    source, settings = decode(read_bytes(path, MAX_SOURCE_BYTES)), f"{options} {sorted(args.items())}"
    options = f"{options} {_including(path.parent)}"
    try:
        kernels = analysed(source, options)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    cases, names = [], dict[str, None]()
    for kernel in kernels.values():
        if not kernel.plan:
            raise InputError(f"cannot make up the arguments of {kernel.name}: give a folder with a host")
        for name, declared, kind in kernel.plan["parameters"]:
            names[name] = None
            _dtype(kernel, name, declared if kind != "bytes" else f"(by value) {declared}")
            if kind == "scalar" and name not in args:
                raise InputError(f"{kernel.name} needs a value for its argument {name}: give --arg {name}=VALUE")
        for size in sizes:
            name, launch = "x".join(map(str, size)), functools.partial(_made_up_launch, kernel, size, args)
            cases.append(Case(f"{kernel.name}_{name}", "app", source, kernel.name, launch, options, settings))
    if unknown := [name for name in args if name not in names]:
        raise InputError(f"{path} has no argument {unknown[0]!r}; it has {', '.join(names) or 'none'}")
    return cases
