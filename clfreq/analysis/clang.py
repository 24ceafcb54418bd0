"""OpenCL C, or C++ for OpenCL, to LLVM bitcode, by a real clang."""

from __future__ import annotations

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from clfreq.analysis.types import Unit
from clfreq.core.errors import InputError

PRELUDE = Path(__file__).with_name("prelude.h")
FLAGS = (
    "-target nvptx64-nvidia-nvcl -nogpulib -cl-no-stdinc -nostdinc -Xclang -fdeclare-opencl-builtins "
    "-emit-llvm -c -O2 -Xclang -disable-llvm-passes -w -fasm -fno-color-diagnostics -fno-crash-diagnostics "
    "-Wno-error=implicit-function-declaration -Wno-error=int-conversion -Wno-error=incompatible-pointer-types "
    "-Wno-error=implicit-int -D__OPENCL_VERSION__=300 -D__IMAGE_SUPPORT__=1 -D__NV_CL_C_VERSION=120 "
    "-cl-kernel-arg-info -Xclang -fdump-record-layouts -Xclang -fdump-record-layouts-canonical"
)
FEATURES_OF_3_0 = ("images", "3d_image_writes", "int64", "generic_address_space", "program_scope_global_variables")
ALWAYS_ENABLED = ("cl_khr_3d_image_writes", "__cl_clang_non_portable_kernel_param_types")
# Build options are the application's text. Only those that change the code are passed on.
_PASSED_ON = re.compile(
    r"-cl-(single-precision-constant|denorms-are-zero|fp32-correctly-rounded-divide-sqrt|mad-enable|no-signed-zeros"
    r"|unsafe-math-optimizations|finite-math-only|fast-relaxed-math|std=((CL|cl)(1\.[012]|[23]\.0)|(CLC|clc)\+\+(1\.0|2021)?))"
)
_TYPES = ("char", "uchar", "short", "ushort", "int", "uint", "long", "ulong", "float", "double", "half")
_AS_TYPE = [
    f"-Das_{name}(x)=__builtin_astype((x), {name})"
    for name in [scalar + width for scalar in _TYPES for width in ("", "2", "3", "4", "8", "16")]
    + ["size_t", "ptrdiff_t", "intptr_t", "uintptr_t"]
]


class Compiled(NamedTuple):
    bitcode: bytes
    paths: list[str]  # on which it depends; relative ones start from the current folder
    layouts: str  # of its structures, for members.py


def command() -> list[str]:
    if given := os.environ.get("CLFREQ_CLANG"):
        if not (found := shutil.which(given)):
            raise InputError(f"CLFREQ_CLANG names {given!r}, which is not a program")
        return [found]
    spec = importlib.util.find_spec("ziglang")
    if not spec or not spec.origin:
        raise InputError("no compiler: install the ziglang package, or name a clang in CLFREQ_CLANG")
    return [str(Path(spec.origin).with_name("zig")), "clang"]


def known_options(options: str) -> list[str]:
    """The macros, include folders and language flags among a build's options, one argument each."""
    lexer = shlex.shlex(os.fsdecode(options.encode("latin-1")), posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.quotes = True, "", '"'  # drivers keep -DC='x' as it is
    try:
        words = iter(list(lexer))
    except ValueError:
        words = iter(options.split())
    known = []
    for word in words:
        if word[:2] in ("-D", "-U", "-I"):
            if value := word[2:] or next(words, ""):
                known.append(word[:2] + value)
        elif _PASSED_ON.fullmatch(word):
            known.append(word)
    return known


def _device_flags(extensions: str) -> list[str]:
    names = [name for name in extensions.split() if re.fullmatch(r"cl_\w+", name, re.ASCII)]
    enabled = {*names, *ALWAYS_ENABLED, *(f"__opencl_c_{name}" for name in FEATURES_OF_3_0)}
    if "cl_khr_fp64" in names:
        enabled.add("__opencl_c_fp64")
    flags = ["-Xclang", "-cl-ext=-all," + ",".join(f"+{name}" for name in sorted(enabled))]
    return flags + [f"-D{name}=1" for name in names]


def _language_flags(options: list[str]) -> list[str]:
    standards = [option for option in options if option.startswith("-cl-std=")] or ["-cl-std=CL1.2"]
    return ["-x", "clcpp" if "++" in standards[-1] else "cl", standards[-1]]


def _write_headers(headers: dict[str, str], root: Path) -> None:
    for name, text in headers.items():
        path = Path(os.path.normpath(root / name))
        if not path.is_relative_to(root):
            raise InputError(f"the header name {name!r} leads out of its folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode("latin-1"))


def _included(rule: str, search: list[str]) -> list[str]:
    """The files in a make rule, and the places where a new file would hide one of them."""
    words = re.findall(r"(?:\\.|[^\s\\])+", rule.replace("\\\n", " ").partition(":")[2])
    files = {os.path.normpath(re.sub(r"\\([ #])", r"\1", word).replace("$$", "$")) for word in words}
    names = {os.path.relpath(file, folder) for file in files for folder in search}
    hiding = {os.path.normpath(os.path.join(f, name)) for name in names if name[:2] != ".." for f in search}
    return sorted(files | hiding)


def compile_unit(unit: Unit) -> Compiled:
    options = known_options(unit.options)
    with tempfile.TemporaryDirectory(prefix="clfreq-") as scratch:
        _write_headers(unit.headers, Path(scratch, "headers"))
        arguments = [*FLAGS.split(), *_AS_TYPE, *_language_flags(options), *_device_flags(unit.extensions)]
        arguments += ["-include", str(PRELUDE), "-o", f"{scratch}/bitcode"]
        arguments += [f"-I{scratch}/headers", *options, "-I.", "-MD", "-MT", "x", "-MF", f"{scratch}/rule"]
        done = subprocess.run([*command(), *arguments, "-"], input=unit.source.encode("latin-1"), capture_output=True)
        if done.returncode:
            raise InputError(_first_error(done.stderr.decode(errors="replace"), done.returncode))
        rule = os.fsdecode(Path(scratch, "rule").read_bytes())
        bitcode = Path(scratch, "bitcode").read_bytes()
    search = [".", *(option[2:] for option in options if option.startswith("-I"))]
    own = (scratch, str(PRELUDE.parent))
    files = [path for path in _included(rule, search) if not os.path.normpath(Path(path).absolute()).startswith(own)]
    paths = [path for path in files if os.path.basename(path) not in ("<stdin>", "-", PRELUDE.name)]
    return Compiled(bitcode, paths, done.stdout.decode(errors="replace"))


def _first_error(log: str, status: int) -> str:
    for line in log.splitlines():
        if "error" in line.lower():
            return "clang: " + re.sub(r"^<stdin>:(\d+):\d+:", r"line \1:", line)[:300]
    return f"clang ended with status {status}: {log.strip()[:300]}"
