"""The CUDA tap beside other libraries and threads: wrappers, the toolkit's stub, constructors and racing releases."""

import json
import textwrap

import pytest
from closed_loop.cuda import PTX
from support import by_name, cuda_program, launch_counts, run, the_line, wrapped

from clfreq.gpu.simulated_cuda import LIBRARY

pytestmark = pytest.mark.usefixtures("cuda_gpu")

SHARED = "-shared", "-fPIC"
PRELUDE = """
    #define _GNU_SOURCE
    #include <dlfcn.h>
    #include <pthread.h>
    #include <stdio.h>
    #include <unistd.h>
    #define LAUNCH void *f, int a, int b, int c, int d, int e, int g, int h, void *stream, void *values, void *extra
    #define ARGUMENTS f, a, b, c, d, e, g, h, stream, values, extra
    typedef int (*call)(), (*launch_call)(LAUNCH);
    int cuLaunchKernel(LAUNCH), cuModuleLoad(void **, const char *), cuModuleGetFunction(void **, void *, const char *);
    int cuInit(int), cuDevicePrimaryCtxRetain(void **, int), cuDevicePrimaryCtxRelease_v2(int), cuCtxSetCurrent(void *);
    int cuDevicePrimaryCtxGetState(int, int *, int *), cuMemAlloc_v2(void **, size_t), cuCtxSynchronize(void);
"""
WORK = f"""
    int work(void) {{
        void *context, *module, *spin, *word, *values[] = {{&word, &(int){{1}}}};
        cuInit(0), cuDevicePrimaryCtxRetain(&context, 0), cuCtxSetCurrent(context), cuMemAlloc_v2(&word, 4);
        return cuModuleLoad(&module, "{PTX}") || cuModuleGetFunction(&spin, module, "spin") ||
               cuLaunchKernel(spin, 500, 1, 1, 32, 1, 1, 0, NULL, values, NULL) || cuCtxSynchronize();
    }}
"""


def compiled(path, source, *flags):
    path.with_suffix(".c").write_text(textwrap.dedent(PRELUDE) + source)
    run(["cc", "-std=gnu11", path.with_suffix(".c"), "-o", path, *flags, "-pthread", "-ldl"])
    return path


@pytest.mark.parametrize(
    "find",
    [
        'real = dlsym(RTLD_NEXT, "cuLaunchKernel")',
        'real = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuLaunchKernel")',
        '((call)dlsym(RTLD_NEXT, "cuGetProcAddress_v2"))("cuLaunchKernel", &real, 12000, 0L, NULL)',
    ],
    ids=["next", "by handle", "from the driver"],
)
@pytest.mark.parametrize("preload", ["$LD_PRELOAD:{}", "{}:$LD_PRELOAD"], ids=["after", "before"])
def test_another_wrapper_and_the_shim_both_see_a_launch(tmp_path, find, preload):
    source = f'int cuLaunchKernel(LAUNCH) {{ launch_call real; {find}; puts("seen"); return real(ARGUMENTS); }}'
    wrapper = compiled(tmp_path / "wrapper.so", source, *SHARED)
    app = compiled(tmp_path / "app", WORK + "int main(void) { return work(); }", LIBRARY)
    done, report = wrapped(tmp_path, ["sh", "-c", f"LD_PRELOAD={preload.format(wrapper)} exec {app}"])
    assert (done.stdout, launch_counts(report)) == ("seen\n", {"spin": 1})


def test_a_stub_that_is_tried_first_can_be_closed_again(tmp_path):
    source = "".join(f"int cu{name}() {{ return 34; }}" for name in ("DriverGetVersion", "DeviceGet", "GetProcAddress"))
    stub = compiled(
        tmp_path / "stub.so", source + "int cuInit(int f) { return 34; }", *SHARED, "-Wl,-soname,libcuda.so.1"
    )
    before = (
        f"import ctypes, _ctypes; stub = ctypes.CDLL('{stub}'); stub.cuGetProcAddress; _ctypes.dlclose(stub._handle)"
    )
    done, report = wrapped(tmp_path, cuda_program("Context().launch('spin')", before))
    assert (done.stderr, launch_counts(report)) == ("", {"spin": 1})


def test_a_constructor_that_launches_while_another_thread_makes_the_first_call(tmp_path):
    source = "int work(void); __attribute__((constructor)) static void start(void) { usleep(300000), work(); }"
    plugin = compiled(tmp_path / "plugin.so", source, *SHARED)
    main = """
        static void *load(void *path) { return dlopen(path, RTLD_NOW); }
        int main(int count, char **words) {
            pthread_t loader;
            void *context;
            cuInit(0), cuDevicePrimaryCtxRetain(&context, 0), cuCtxSetCurrent(context), cuModuleLoad(&context, "/none");
            pthread_create(&loader, NULL, load, words[1]);
            usleep(100000);
            return work() || pthread_join(loader, NULL);
        }
    """
    app = compiled(tmp_path / "app", WORK + main, LIBRARY, "-rdynamic")
    assert launch_counts(wrapped(tmp_path, ["timeout", "-s", "KILL", "30", app, plugin])[1]) == {"spin": 2}


def test_a_retain_right_after_the_last_release_gets_new_events(tmp_path):
    main = """
        static void *once_inactive(void *unused) {
            for (int flags, is_active = 1; is_active;) cuDevicePrimaryCtxGetState(0, &flags, &is_active);
            return work(), unused;
        }
        int main(void) {
            pthread_t next;
            work();
            for (int round = 0; round < 200; round++) {
                pthread_create(&next, NULL, once_inactive, NULL);
                usleep(200), cuDevicePrimaryCtxRelease_v2(0), pthread_join(next, NULL);
            }
        }
    """
    assert launch_counts(wrapped(tmp_path, [compiled(tmp_path / "app", WORK + main, LIBRARY)])[1]) == {"spin": 201}


def test_a_module_that_is_loaded_between_two_blocks_has_its_features():
    body = """
        import clfreq, json
        with clfreq.managed():
            pass
        context = Context()
        with clfreq.managed():
            context.launch("spin", 5000), context.ran()
            print(json.dumps(clfreq.report().to_dict()))
    """
    assert by_name(json.loads(run(cuda_program(body)).stdout))["spin"]["analysed"]


def test_a_strict_install_that_comes_too_late_raises_and_leaves_nothing_set():
    body = """
        import clfreq
        Context()
        try:
            clfreq.install()
        except RuntimeError as error:
            print("clfreq:", error)
        with clfreq.managed(mode="off"):
            pass
    """
    assert "CUDA had started" in the_line(run(cuda_program(body), CLFREQ_STRICT="1").stdout)
