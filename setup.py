"""Builds the C parts. The metadata is in pyproject.toml."""

import importlib.util
import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from glob import glob
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

WARNINGS = ["-Wall", "-Wextra", *(["-Werror"] if os.environ.get("CLFREQ_WERROR") else [])]
BINDING = Path("build", "fast_binding.c")
FAST_PATH = "clfreq.gpu._fast"
SHIM = "clfreq.taps.libclfreq-shim"
PROXY = "clfreq.taps.libclfreq-proxy"
# It is preloaded into musl programs too, which would fail to start for want of glibc's checked functions.
SHIM_FLAGS = ["-fvisibility=hidden", "-U_FORTIFY_SOURCE"]
# With the stable ABI, one wheel serves this Python and every later one. A free-threaded build has none.
IS_ABI_STABLE = not sysconfig.get_config_var("Py_GIL_DISABLED")
OLDEST_TAG, OLDEST_HEX = "cp310", "0x030A0000"


def compiler_works() -> bool:
    command = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc")
    with tempfile.TemporaryDirectory() as scratch:
        try:
            probe = [*command, "-shared", "-x", "c", "-", "-o", f"{scratch}/probe.so"]
            return not subprocess.run(probe, input=b"#include <stdio.h>", capture_output=True).returncode
        except OSError:
            return False


def library(name: str, sources: list[str], *link: str) -> Extension:
    """A plain shared library, which needs no Python."""
    headers = sorted(glob(f"{Path(sources[0]).parts[0]}/**/*.h", recursive=True))
    flags = [*WARNINGS, "-std=gnu11", "-D_GNU_SOURCE", "-O2", *(SHIM_FLAGS if name == SHIM else [])]
    return Extension(name, sources, depends=headers, extra_compile_args=flags, extra_link_args=list(link))


class BuildExt(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        plain = fullname.rpartition(".")[2].startswith("lib")
        return os.path.join(*fullname.split(".")) + ".so" if plain else super().get_ext_filename(fullname)

    def build_extension(self, extension: Extension) -> None:
        if extension.name == FAST_PATH:
            import cffi

            ffi = cffi.FFI()
            ffi.cdef(Path("c_src/fast.h").read_text())
            ffi.set_source(FAST_PATH, '#include "fast.h"')
            BINDING.parent.mkdir(exist_ok=True)
            ffi.emit_c_code(str(BINDING))
            extension.sources = ["c_src/fast.c", str(BINDING)]
        if extension.name == PROXY:  # it must name the loader's alias as a dependency, so link to an empty one
            alias = Path(self.build_temp, "libclfreq-loader.so")
            objects = self.compiler.compile(["shim/opencl/proxy/empty.c"], output_dir=self.build_temp)
            self.compiler.link_shared_object(objects, str(alias), extra_postargs=[f"-Wl,-soname,{alias.name}"])
            extension.extra_link_args += ["-Wl,--no-as-needed", self.get_ext_fullpath(SHIM), str(alias)]
        super().build_extension(extension)


class BuildPy(build_py):
    """Adds the start-up file through which CLFREQ_POLICY reaches a Python program."""

    def run(self) -> None:
        super().run()
        root = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.mkpath(root)
        self.copy_file("clfreq/taps/clfreq.pth", os.path.join(root, "clfreq.pth"))


needs = [] if compiler_works() else ["ziglang>=0.16,<0.18"]  # whose clang also compiles C
if needs and importlib.util.find_spec("ziglang"):
    os.environ["CC"] = f"{shlex.quote(sys.executable)} -m ziglang cc -fno-sanitize=undefined"
    os.environ["LDSHARED"] = os.environ["CC"] + " -shared"

setup(
    setup_requires=needs,
    cmdclass={"build_ext": BuildExt, "build_py": BuildPy},
    options={"bdist_wheel": {"py_limited_api": OLDEST_TAG}} if IS_ABI_STABLE else {},
    ext_modules=[
        Extension(
            FAST_PATH,
            ["c_src/fast.c"],
            include_dirs=["c_src"],
            libraries=["dl"],
            py_limited_api=IS_ABI_STABLE,
            define_macros=[("Py_LIMITED_API", OLDEST_HEX)] if IS_ABI_STABLE else [],
            extra_compile_args=WARNINGS,
            optional=not os.environ.get("CLFREQ_WERROR"),  # without Python's headers, pynvml does its work
        ),
        library("clfreq.gpu.libclfreq-simulated-nvml", ["c_src/simulated_nvml.c"], "-pthread"),
        library(
            "clfreq.gpu.libclfreq-simulated-cuda",
            sorted(glob("c_src/simulated_cuda/*.c")),
            "-pthread",
            "-Wl,-Bsymbolic,-z,nodelete,-soname,libcuda.so.1",
        ),
        library(SHIM, sorted(glob("shim/*/*.c")), "-pthread", "-ldl", "-Wl,-z,nodelete,-soname,libclfreq-shim.so"),
        library(
            PROXY, ["shim/opencl/proxy/empty.c"], "-Wl,--version-script=shim/opencl/proxy/versions.map,-rpath,$ORIGIN"
        ),
    ],
)
