"""The shim's and the simulated driver's own declarations, against NVIDIA's headers."""

import importlib.metadata
import re

import pytest
from support import ROOT, run

SIMULATED, SHIM = ROOT / "c_src/simulated_cuda", ROOT / "shim/cuda/abi.h"
SIMULATED_VERSION = 13000
# The shim's structures, and NVIDIA's names for them and for their fields.
SHIM_LAYOUTS = {
    ("launch_config", "CUlaunchConfig"): "grid gridDimX, block blockDimX, shared_bytes sharedMemBytes, stream hStream, "
    "attributes attrs, attribute_count numAttrs",
    ("kernel_node", "CUDA_KERNEL_NODE_PARAMS_v2"): "function func, grid gridDimX, block blockDimX, "
    "shared_bytes sharedMemBytes, values kernelParams, extra extra, kernel kern, context ctx",
}


def include(path):
    return f'#include "{path}"\n'


@pytest.fixture(scope="module")
def nvidias():
    """The lines that declare every version of every function."""
    try:
        (header,) = (file for file in importlib.metadata.files("nvidia-cuda-runtime") if file.name == "cudaTypedefs.h")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs the package nvidia-cuda-runtime")
    return "#define __CUDA_API_VERSION_INTERNAL\n" + include(header.locate())


@pytest.fixture
def cc(tmp_path, nvidias):
    def compile_(source, *flags):
        (tmp_path / "probe.c").write_text(source)
        folder = re.search(r'"(.*)/', nvidias)[1]
        return run(["cc", "-w", f"-I{folder}", tmp_path / "probe.c", *flags]).stdout

    return compile_


@pytest.fixture
def values(tmp_path, cc):
    def evaluate(head, expressions):
        lines = "".join(f'printf("%ld\\n", (long)({expression}));\n' for expression in expressions)
        cc(f"{head}#include <stddef.h>\n#include <stdio.h>\nint main(void) {{ {lines} }}", "-o", tmp_path / "probe")
        return run([tmp_path / "probe"]).stdout.split()

    return evaluate


@pytest.fixture
def rows(cc):
    def expand(header, lists, parameters, columns):
        """The entries of the X macros ``lists``, whose X takes ``parameters``, each as its ``columns``."""
        source = f"{include(header)}#define X({parameters}) @ {' | '.join(columns)}\n"
        text = cc(source + " ".join(f"{name}(X)" for name in lists), "-E", "-P")
        return [[column.strip() for column in row.split("|")] for row in text.split("@")[1:]]

    return expand


def constants(path):
    return sorted(set(re.findall(r"\b(CU(?:DA)?_[A-Z_]+)(?= = | \(\()", path.read_text())))


@pytest.mark.parametrize("header", [SIMULATED / "types.h", SHIM], ids=["simulated", "shim"])
def test_the_constants(values, nvidias, header):
    names = constants(header)
    assert len(names) > 10
    assert values(include(header), names) == values(nvidias, names)


def test_the_simulated_drivers_layouts(values, nvidias):
    text = (SIMULATED / "types.h").read_text()
    names = re.findall(r"^(?:\}|typedef (?!struct)[^;\n]*|typedef struct \w+ \*) ?\b(\w+);", text, re.M)
    expressions = [f"sizeof({name})" for name in names]
    for body, name in re.findall(r"typedef struct \{(.*?)\} (\w+);", text, re.S):
        for field in re.findall(r"(\w+)(?:\[\d+\])?[,;]", body):
            expressions += [f"offsetof({name}, {field})", f"sizeof((({name} *)0)->{field})"]
    assert {"CUdeviceptr", "CUlaunchConfig", "CUresult", "CUstream"} <= set(names) and len(expressions) > 100
    assert values(include(SIMULATED / "types.h"), expressions) == values(nvidias, expressions)


def test_the_shims_layouts(values, nvidias):
    pairs = []
    for types, fields in SHIM_LAYOUTS.items():
        pairs.append([f"sizeof({name})" for name in types])
        for field in fields.split(","):
            pairs.append([f"offsetof({t}, {f})" for t, f in zip(types, field.split(), strict=True)])
    ours, theirs = zip(*pairs, strict=True)
    assert values(include(SHIM), ours) == values(nvidias, theirs)


def test_the_simulated_drivers_functions_and_their_versions(cc, rows, values, nvidias):
    lists, columns = ("FUNCTIONS_UP_TO_11_4", "FUNCTIONS_UP_TO_13_0"), ("name", "suffix", "since", "__VA_ARGS__")
    functions = rows(SIMULATED / "functions.h", lists, "name, suffix, since, ...", columns)
    checks, simulated = [], set()
    for name, suffix, since, parameters in functions:
        simulated.add(version := (name, since, suffix[-5:] if "_pt" in suffix else ""))
        for theirs in f"__typeof__(&{name}{suffix})", "PFN_{}_v{}{}".format(*version):
            checks.append(f"__builtin_types_compatible_p({theirs}, CUresult (*)({parameters}))")
    assert len(checks) > 200
    assert [check for check, holds in zip(checks, values(nvidias, checks), strict=True) if holds != "1"] == []
    # None may be missing after a function's first, or cuGetProcAddress would give another signature than NVIDIA's.
    for name, since, ending in re.findall(r"PFN_(\w+)_v(\d+)(\w*)", cc(nvidias, "-E", "-P")):
        first = min((int(version[1]) for version in simulated if version[0] == name), default=SIMULATED_VERSION + 1)
        assert not first <= int(since) <= SIMULATED_VERSION or (name, since, ending) in simulated


def passed_as(parameters, declarations):
    """How each parameter is passed. The shim has one type for all handles, and plain integers for enumerations."""
    pointers = re.findall(r"typedef [^;{]*\* ?(\w+);", declarations)
    patterns = {"pointer": rf"\*|\b({'|'.join(pointers)})\b", "64 bits": r"long|size_t|int64_t", "32 bits": ""}
    return [next(way for way, mark in patterns.items() if re.search(mark, one)) for one in parameters.split(",")]


def test_the_shims_functions_and_their_versions(cc, rows, nvidias):
    ours, theirs = cc(include(SHIM), "-E", "-P"), cc(nvidias, "-E", "-P")
    symbols = dict(re.findall(r"CUresult (cu\w+) ?\(([^)]*)\)", theirs))
    versions = re.findall(r"PFN_(\w+)_v(\d+)\w*\)\(([^)]*)\)", theirs)
    hooked = rows(SHIM, ["HOOKED"], "name, base, version, hook, list, _", ["name", "list", "base", "version"])
    called = rows(SHIM, ["CALLED"], "name, list", ["name", "list"])
    assert len(hooked) > 30 and len(called) > 20
    for name, parameters, *_ in hooked + called:
        assert passed_as(parameters, ours) == passed_as(symbols[name], theirs), name
    for name, parameters, base, version in hooked:
        _, given = max(
            (int(since), listed) for n, since, listed in versions if n == base and int(since) <= int(version)
        )
        assert passed_as(parameters, ours) == passed_as(given, theirs), name
