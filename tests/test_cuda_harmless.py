"""A CUDA program sees what it would see bare: errors, look-ups, and drivers older or newer than the shim."""

import json

import pytest
from closed_loop.cuda import PTX, ROUTES, job
from support import CLFREQ, ROOT, cuda_program, launch_counts, run, simulate_cuda, wrapped

from clfreq.gpu.simulated_cuda import LIBRARY
from clfreq.taps import routes

pytestmark = pytest.mark.usefixtures("cuda_gpu")


def test_errors_reach_the_program_and_failed_launches_are_not_counted(tmp_path):
    body = """
        print(status("LaunchKernel", *[0] * 11), status("ModuleLoadData", byref(c_void_p()), b"early"))
        context = Context()
        spin = context.function("spin")
        context.launch(spin, 5000)
        print(context.try_launch(spin, blocks=0), context.try_launch(0), context.try_launch(context.module))
        print(status("LaunchKernel", spin, 5000, 1, 1, 2048, 1, 1, 0, 0, context.parameters, None))
        print(status("LaunchKernel", spin, 5000, 1, 1, 32, 1, 1, 0, 0, None, None))
        print(status("LaunchKernelEx", None, spin, context.parameters, None), status("GraphLaunch", 0, 0))
        print(*(status("ModuleLoadData", byref(c_void_p()), image) for image in (b"", b"no PTX", None)))
        print(*(status("ModuleLoad", byref(c_void_p()), path) for path in (b"/no/such/file", None)))
        print(status("ModuleGetFunction", byref(c_void_p()), context.module, b"nothing"), status("ModuleUnload", 0))
        print(status("GraphInstantiateWithFlags", None, 0, 0), status("GraphExecDestroy", 0))
        print(status("StreamDestroy_v2", 0), status("CtxDestroy_v2", 0), status("CtxDestroy_v2", context.handle))
        print(status("DevicePrimaryCtxReset_v2", 9), status("GetProcAddress_v2", None, None, 13000, 0, None))
        call("CtxSetCurrent", 0)
        print(context.try_launch(spin), get("CtxGetCurrent"))
        other = Context(is_primary=False)
        print(other.try_launch(spin, 5000))
        other.parameters = parameters(8)
        print(other.try_launch("stream", 5000), time.sleep(0.05), status("CtxSynchronize"), other.try_launch("stream"))
        print(status("CtxDestroy_v2", other.handle), context.enter(), context.try_launch(spin, 5000), context.ran())
    """
    bare = run(cuda_program(body))
    done, report = wrapped(tmp_path, cuda_program(body))
    assert bare.stdout.endswith("0 None 700 700\n0 None 0 2\n")
    assert (done.stdout, done.stderr, launch_counts(report)) == (bare.stdout, "", {"spin": 2, "stream": 1})


@pytest.mark.parametrize("version", [11040, 13000])
def test_dlsym_and_dlerror_answer_as_they_would_bare(tmp_path, monkeypatch, cuda_driver_of, version):
    if version != 13000:
        simulate_cuda(monkeypatch, library=cuda_driver_of(version))
    compiler = ["cc", "-Wall", "-Wextra", "-Werror", "-D_GNU_SOURCE", ROOT / "tests/native/cuda_bystander.c"]
    libraries = [tmp_path / f"lib{place}.so" for place in (1, 2, 3)]
    for place, library in enumerate(libraries, 1):
        run([*compiler, f"-DPLACE={place}", "-shared", "-fPIC", "-o", library, "-ldl"])
    run([*compiler, "-o", tmp_path / "bystander", "-Wl,--no-as-needed", *libraries, "-ldl"])
    bare = run([tmp_path / "bystander"]).stdout
    assert bare.startswith("321\n")
    assert run([*CLFREQ, "run", "--", tmp_path / "bystander"]).stdout == bare


def test_the_shims_own_export_is_an_error_without_a_driver(tmp_path):
    """It comes next after the program, as any preloaded library's would."""
    source = """#include <dlfcn.h>
        int main(void) {
            int (*unload)(void *) = dlsym(RTLD_NEXT, "cuModuleUnload");
            return unload ? unload(0) == 500 : 2;
        }"""
    (tmp_path / "probe.c").write_text(source)
    run(["cc", "-D_GNU_SOURCE", tmp_path / "probe.c", "-o", tmp_path / "probe", "-ldl"])
    assert run([tmp_path / "probe"], None).returncode == 2
    assert run([*CLFREQ, "run", "--", tmp_path / "probe"], None).returncode == 1


@pytest.mark.parametrize("name", ["runtime", "dlsym, per thread", "runtime in Python, install"])
def test_an_old_driver(tmp_path, monkeypatch, cuda_driver_of, name):
    simulate_cuda(monkeypatch, library=cuda_driver_of(11040))
    command, variables = job(ROUTES[name], tmp_path, "balanced", tmp_path / "report.json", "ways")
    done = run(command, **variables)
    assert (done.stdout, done.stderr) == ("11\n", "")
    assert launch_counts(json.loads((tmp_path / "report.json").read_text())) == {"spin": 5, "graph of 3 kernels": 2}


def test_a_newer_driver_gives_its_own_function_for_a_signature_that_the_shim_does_not_know(
    tmp_path, monkeypatch, cuda_driver_of
):
    simulate_cuda(monkeypatch, library=cuda_driver_of(14000))
    body = """
        context, (known, _), (unknown, _) = Context(), look_up("LaunchKernel", 13000), look_up("LaunchKernel", 14000)
        assert unknown == ctypes.cast(library.cuLaunchKernel_v2, c_void_p).value
        call(unknown, context.parameters, (c_uint * 14)(100, 1, 1, 32, 1, 1), context.function("stream"))
        call(known, context.function("spin"), 100, 1, 1, 32, 1, 1, 0, 0, context.parameters, None)
        call(look_up("LaunchCooperativeKernel", 14000)[0], context.function("spin"), *[1] * 6, 0, 0, context.parameters)
        print(context.ran(), look_up("Nothing", 14000), look_up("LaunchKernelEx", 11000))
    """
    done, report = wrapped(tmp_path, cuda_program(body))
    assert (done.stdout, launch_counts(report)) == ("3 (None, 1) (None, 2)\n", {"spin": 2})


@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_six_threads_that_capture_and_destroy_under_a_sanitizer(tmp_path, sanitizer):
    """The shim is linked into the program here, which puts it first as preloading does."""
    sources = ROOT / "tests/native/cuda_app.c", *ROOT.glob("shim/*/*.c")
    flags = "-g", "-D_GNU_SOURCE", "-DLINKED", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"
    run(["cc", *flags, *sources, "-o", tmp_path / "checked", LIBRARY, "-ldl", "-pthread"])
    done = run(
        ["setarch", "-R", tmp_path / "checked", "linked", PTX, "threads"],
        _CLFREQ_GOVERNOR=routes.variables()["_CLFREQ_GOVERNOR"],
        CLFREQ_POLICY="balanced",
        CLFREQ_REPORT=str(tmp_path / "report.json"),
    )
    assert done.stderr == ""
    assert launch_counts(json.loads((tmp_path / "report.json").read_text())) == {
        "spin": 4800,
        "graph of 3 kernels": 240,
    }
