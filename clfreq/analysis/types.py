"""What goes into an analysis, and what comes out."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from clfreq.core.features import shares
from clfreq.system.files import MB

MAX_SOURCE_BYTES = 16 * MB
MAX_UNPACKED_BYTES = 256 * MB  # of a CUDA module's PTX
MAX_SECONDS = 30
MAX_MEMORY_BYTES = 2048 * MB
DEFAULT_TRIPS = 16  # of a loop whose end depends on data
# What a loop's bound can depend on, beside arguments. No argument can have such a name.
IN_MEMORY, TOO_LONG, GLOBAL_SIZE, LOCAL_SIZE = "data in memory", "a long formula", "global size", "local size"
PITCH = -1  # stands for a dimension where an argument is the length of a row
SECTOR_BYTES = 32  # the least that DRAM moves

# What an NVIDIA GPU reports; used where no device is at hand.
NVIDIA_EXTENSIONS = (
    "cl_khr_3d_image_writes cl_khr_byte_addressable_store cl_khr_fp64 cl_khr_global_int32_base_atomics "
    "cl_khr_global_int32_extended_atomics cl_khr_int64_base_atomics cl_khr_int64_extended_atomics "
    "cl_khr_local_int32_base_atomics cl_khr_local_int32_extended_atomics cl_nv_pragma_unroll"
)


@dataclass(frozen=True)
class Unit:
    """One translation unit. Text holds the application's bytes, decoded as Latin-1."""

    source: str
    options: str = ""
    folder: str = "."  # where relative include paths start
    headers: dict[str, str] = field(default_factory=dict)  # as given to clCompileProgram
    extensions: str = NVIDIA_EXTENSIONS
    language: str = "cl"  # or "ir" for LLVM assembly or bitcode, or "ptx"; SPIR-V is known by its first bytes


@dataclass(frozen=True)
class PackedPtx:
    """Where in an open file a CUDA module's PTX lies, as the shim sent it."""

    fd: int
    offset: int
    length: int
    packing: str
    unpacked_bytes: int


@dataclass(frozen=True)
class Kernel:
    name: str
    counts: dict[str, int]  # operations in the optimised IR, by feature, each loop body once
    fp64: int  # how many of the floating-point ones are in double precision
    plan: dict[str, Any] | None = field(default=None, repr=False)  # of a launch's work: see plan.py and launch.py

    @property
    def shares(self) -> dict[str, float]:
        return shares(self.counts)

    @property
    def fp64_share(self) -> float:
        floating = sum(self.counts.get(name, 0) for name in ("float_add", "float_mul", "float_div", "sf"))
        return self.fp64 / floating if floating else 0.0


@dataclass(frozen=True)
class Analysis:
    digest: str  # the same for programs with the same sources, included files and options
    kernels: list[Kernel]

    @cached_property
    def by_name(self) -> dict[str, Kernel]:
        return {kernel.name: kernel for kernel in self.kernels}

    @classmethod
    def of(cls, digest: str, kernels: list[dict[str, Any]]) -> Analysis:
        return cls(digest, [Kernel(**kernel) for kernel in kernels])
