"""Native programs under the shim."""

import json
import os
import random
import re
import shutil
import subprocess
import time

import pytest
from support import CLFREQ, ROOT, by_name, eventually, helpers, run, start, wrapped

from clfreq.taps import routes

NEEDS_POCL = pytest.mark.skipif(
    not os.path.exists("/usr/include/CL/cl.h") or not os.path.exists("/etc/OpenCL/vendors/pocl.icd"),
    reason="needs the packages ocl-icd-opencl-dev and pocl-opencl-icd",
)
pytestmark = NEEDS_POCL
WAYS = {"count": 7, "wave": 1}


def build(output, *flags, source="tests/native/app.c"):
    subprocess.run(["cc", "-O1", "-Wall", "-Wextra", "-Werror", ROOT / source, "-o", output, *flags], check=True)
    return output


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    return build(tmp_path_factory.mktemp("native") / "linked", "-lOpenCL", "-pthread")


@pytest.fixture(scope="module")
def opener(tmp_path_factory):
    return build(tmp_path_factory.mktemp("native") / "opener", "-DDLOPEN", "-ldl", "-pthread")


def launches(report):
    assert all(kernel["analysed"] for kernel in report["kernels"])
    return {name: kernel["launches"] for name, kernel in by_name(report).items()}


@pytest.mark.parametrize("which", ["app", "opener"])
@pytest.mark.parametrize("layers", [True, False])
def test_each_launch_is_seen_once_by_every_route(tmp_path, gpu, request, monkeypatch, which, layers):
    if not layers:  # the same loader, deaf to the variable
        with open(routes.system_loader(), "rb") as loader:
            (tmp_path / "libOpenCL.so.1").write_bytes(loader.read().replace(b"OPENCL_LAYERS", b"OPENCL_LAYERZ"))
        monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    done, report = wrapped(tmp_path, [request.getfixturevalue(which), "ways"])
    assert (done.stdout, done.stderr, launches(report)) == ("7\n", "", WAYS)


def test_a_program_that_uses_ctypes_is_seen(tmp_path, gpu):
    script = """if True:
        from ctypes import *
        cl, p = CDLL("libOpenCL.so.1"), c_void_p
        def make(name, *arguments):
            getattr(cl, name).restype = p
            return p(getattr(cl, name)(*arguments, None))
        cl.clGetPlatformIDs(1, byref(platform := p()), None)
        cl.clGetDeviceIDs(platform, c_uint64(0xFFFFFFFF), 1, byref(device := p()), None)
        context = make("clCreateContext", None, 1, byref(device), None, None)
        queue = make("clCreateCommandQueue", context, device, c_uint64(0))
        program = make("clCreateProgramWithSource", context, 1, byref(c_char_p(b"kernel void k() {}")), None)
        cl.clBuildProgram(program, 0, None, None, None, None)
        print(cl.clEnqueueTask(queue, make("clCreateKernel", program, b"k"), 0, None, None), cl.clFinish(queue))
    """
    done, report = wrapped(tmp_path, [CLFREQ[0], "-c", script])
    assert (done.stdout, launches(report)) == ("0 0\n", {"k": 1})


def test_exported_variables_do_in_place_of_the_wrapper(tmp_path, gpu, app):
    script = f'eval "$({" ".join(CLFREQ)} env)"; {app} look 1; CLFREQ_POLICY=energy {app} look 2'
    done = run(["sh", "-c", script], CLFREQ_SWITCH="launch", CLFREQ_CLOCKS="900", CLFREQ_REPORT=f"{tmp_path}/r.json")
    assert (done.stdout.split(), done.stderr) == (["1410", "900", "900"], "")
    assert launches(json.loads((tmp_path / "r.json").read_text())) == {"look": 2}


def test_other_preloads_and_layers_are_kept():
    show = ["sh", "-c", "echo $LD_PRELOAD $OPENCL_LAYERS"]
    done = run([*CLFREQ, "run", "--", *show], LD_PRELOAD="libm.so.6", OPENCL_LAYERS="mine.so")
    assert done.stdout.split() == [f"libm.so.6:{routes.SHIM}", f"mine.so:{routes.SHIM}"]


def test_the_shim_needs_libc_alone_and_exports_little_but_the_apis_names():
    needed = [line.split()[-1] for line in run(["objdump", "-p", routes.SHIM]).stdout.splitlines() if "NEEDED" in line]
    assert set(needed) <= {"libc.so.6", "libdl.so.2", "libpthread.so.0"}  # one library from glibc 2.34 on
    names = [line.split()[-1] for line in run(["nm", "-D", "--defined-only", routes.SHIM]).stdout.splitlines()]
    assert "clInitLayer" in names
    assert [name for name in names if not re.match("c[lu][A-Z]", name)] == ["__asan_default_options", "dlsym"]


@pytest.mark.parametrize("switch", ["auto", "launch"])
@pytest.mark.parametrize("scenario", ["observe", "out-of-order"])
def test_the_application_observes_no_difference(tmp_path, gpu, app, scenario, switch):
    bare = run([app, scenario])
    done, _ = wrapped(tmp_path, [app, scenario], CLFREQ_SWITCH=switch, CLFREQ_CLOCKS="900")
    assert (done.stdout, done.stderr) == (bare.stdout, bare.stderr)


def test_a_binary_is_recognised_in_a_later_run(tmp_path, gpu, app):
    binary = tmp_path / "program.bin"
    run([app, "save", binary])
    done, report = wrapped(tmp_path, [app, "load", binary])
    assert [(kernel["launches"], kernel["analysed"]) for kernel in report["kernels"]] == [(1, False)]
    assert done.stderr == ""
    run([*CLFREQ, "run", "--", app, "save", binary])
    assert wrapped(tmp_path, [app, "load", binary])[1]["kernels"][0]["features"]["sf"] > 0


def test_a_stored_binary_of_the_first_format_opens(tmp_path):
    from clfreq.analysis import Analyser
    from clfreq.analysis.binaries import Binaries

    (tmp_path / "cache/binaries").mkdir(parents=True)
    shutil.copy(ROOT / "tests/samples/binary-1.json", tmp_path / "cache/binaries/0123-4.json")
    kernels = Binaries(Analyser().cache).load("0123-4").kernels
    assert [(kernel.name, kernel.counts["sf"]) for kernel in kernels] == [("count", 0), ("wave", 1), ("look", 0)]


def test_fork_and_exec(tmp_path, gpu, app):
    assert launches(wrapped(tmp_path, [app, "exec"])[1]) == {"count": 8, "wave": 1}


def test_a_strict_failure_cannot_pass_for_success(tmp_path, app):
    script = f'eval "$({" ".join(CLFREQ)} env)"; CLFREQ_POLICY=energy {app} out-of-order'
    assert "cannot load NVML" in run(["sh", "-c", script], 1, CLFREQ_STRICT="1", CLFREQ_NVML="/no/such.so").stderr


def test_kills_at_random_moments(gpu, app):
    chance = random.Random(1)
    for _ in range(4):
        with start([*CLFREQ, "run", "--", app, "look", "0"], CLFREQ_SWITCH="launch", CLFREQ_CLOCKS="900") as process:
            assert process.stdout.readline() == "running\n"
            time.sleep(chance.uniform(0, 0.05))
            os.killpg(process.pid, 9)
        eventually(lambda: not helpers("governor") and not helpers("keeper"))
        assert gpu.calls()[-1].name == "ResetGpuLockedClocks"


@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_eight_threads_under_a_sanitizer(tmp_path, gpu, sanitizer):
    """The shim is linked into the program here, which puts it first as preloading does."""
    count = int(os.environ.get("SANITIZED_LAUNCHES", "16000"))
    flags = ["-g", "-D_GNU_SOURCE=", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", *ROOT.glob("shim/*/*.c")]
    checked = build(tmp_path / "checked", *flags, "-lOpenCL", "-ldl", "-pthread")
    (tmp_path / "drivers").write_text(
        "leak:libpocl\nleak:libLLVM\nleak:libclang\nleak:libstdc++\nleak:<unknown module>\n"
    )
    variables = {
        "_CLFREQ_GOVERNOR": routes.variables()["_CLFREQ_GOVERNOR"],
        "CLFREQ_POLICY": "energy",
        "CLFREQ_REPORT": f"{tmp_path}/r.json",
        "LSAN_OPTIONS": f"suppressions={tmp_path}/drivers:print_suppressions=0",
        "TSAN_OPTIONS": "ignore_noninstrumented_modules=0:detect_deadlocks=0",
    }
    done = run(["setarch", "-R", checked, "threads", count], **variables)
    assert (int(done.stdout.split()[-1]), done.stderr) == (count, "")
    assert launches(json.loads((tmp_path / "r.json").read_text())) == {"count": count}


def test_the_example(tmp_path, gpu):
    done, report = wrapped(tmp_path, [build(tmp_path / "saxpy", "-lOpenCL", source="examples/saxpy.c"), "5"])
    assert (done.stdout, launches(report)) == ("saxpy: the result is right\n", {"saxpy": 5})


@pytest.mark.parametrize("switch", ["auto", "launch"])
def test_an_exit_from_inside_the_driver_does_not_hang(tmp_path, gpu, app, switch):
    run([*CLFREQ, "run", "--", app, "leave-early", "callback"], 7, CLFREQ_SWITCH=switch)


def test_an_exit_with_a_kernel_pending_is_still_reported(tmp_path, gpu, app):
    """PoCL can crash by itself as it is torn down in mid-work, so the status proves nothing here."""
    _, report = wrapped(tmp_path, [app, "leave-early"], status=None)
    assert launches(report) == {"wave": 1}
