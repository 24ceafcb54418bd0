"""Other people's native programs give the same results under the wrapper, with every kernel analysed."""

import os
import re
import shutil
import subprocess

import pytest
from support import SLOW, run, wrapped

GEMV = """
#define CL_TARGET_OPENCL_VERSION 120
#include <clblast_c.h>
#include <stdio.h>
int main(void) {
    enum { N = 48 };
    float a[N * N], x[N], y[N] = {0};
    for (int i = 0; i < N * N; i++) a[i] = x[i % N] = i % 11 / 7.f;
    cl_platform_id platform; cl_device_id device;
    clGetPlatformIDs(1, &platform, 0);
    clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, 0);
    cl_context context = clCreateContext(0, 1, &device, 0, 0, 0);
    cl_command_queue queue = clCreateCommandQueue(context, device, 0, 0);
    #define ON(v) clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, sizeof v, v, 0)
    cl_mem on_a = ON(a), on_x = ON(x), on_y = ON(y);
    int status = CLBlastSgemv(CLBlastLayoutRowMajor, CLBlastTransposeNo, N, N, 2, on_a, 0, N, on_x, 0, 1, 0,
                              on_y, 0, 1, &queue, 0);
    status |= CLBlastSaxpy(N, 3, on_x, 0, 1, on_y, 0, 1, &queue, 0);
    clEnqueueReadBuffer(queue, on_y, CL_TRUE, 0, sizeof y, y, 0, 0, 0);
    for (int i = 0; i < N; i++) printf("%a\\n", y[i]);
    return status;
}
"""


def compare(folder, command, mask="$^"):
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]}")
    done, report = wrapped(folder, command)
    assert re.sub(mask, "", done.stdout) == re.sub(mask, "", run(command).stdout)
    assert "clfreq" not in done.stderr
    assert report["kernels"]
    assert [kernel["name"] for kernel in report["kernels"] if not kernel["analysed"]] == []
    return report


def test_clblast(tmp_path, gpu):
    if not os.path.exists("/usr/include/clblast_c.h"):
        pytest.skip("needs the package libclblast-dev")
    subprocess.run(
        ["cc", "-x", "c", "-", "-o", tmp_path / "gemv", "-lclblast", "-lOpenCL"], input=GEMV, text=True, check=True
    )
    assert len(compare(tmp_path, [tmp_path / "gemv"])["kernels"]) == 2


@pytest.mark.parametrize("part", ["--kernel-latency", pytest.param("--global-bandwidth", marks=SLOW)])
def test_clpeak(tmp_path, gpu, part):
    compare(tmp_path, ["clpeak", part], mask=r"\d+\.\d+")


@SLOW
def test_hashcat_from_source_and_then_from_its_saved_binaries(tmp_path, gpu, monkeypatch):
    for name in ("XDG_CACHE_HOME", "XDG_DATA_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    command = "hashcat --benchmark --hash-type 900 --force --machine-readable --quiet -n 1 -u 8".split()
    first = compare(tmp_path, command, mask=r"\d+\.\d+:\d+")
    again = wrapped(tmp_path, command)[1]
    assert {(k["name"], k["analysed"]) for k in again["kernels"]} == {(k["name"], True) for k in first["kernels"]}
