"""Real CUDA programs on a real NVIDIA GPU, which these tests only observe."""

import importlib.util
import json
import shutil
import sys

import pytest
from support import ROOT, run, the_line, wrapped
from test_real_gpu import observed  # noqa: F401

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")]

WORK = """
x = torch.ones(1 << 20, device="cuda")
for _ in range(300):
    x.sin_()
torch.cuda.synchronize()
"""
PRINT_REPORT = "import json, clfreq; print(json.dumps(clfreq.report().to_dict()))"


def python(code):
    return [sys.executable, "-c", code]


def unarmed(code):
    """With no .pth file read, since observe mode alone would have clfreq there from the start."""
    return [sys.executable, "-S", "-c", f"import sys; sys.path += {[str(ROOT), *sys.path]!r}\n{code}"]


def launches(report, part="sin"):
    return sum(kernel["launches"] for kernel in report["kernels"] if part in kernel["name"])


@pytest.mark.parametrize(
    ("command", "start"),
    [
        (unarmed, "import clfreq; clfreq.install(); import torch"),
        (unarmed, "import torch, clfreq; clfreq.install()"),
        (python, "import torch"),
    ],
    ids=["before the import", "after the import", "by variable"],
)
def test_pytorch_is_seen_without_the_wrapper(command, start):
    done = run(command(f"{start}\n{WORK}\n{PRINT_REPORT}"))
    report = json.loads(done.stdout)
    assert launches(report) == 300 and done.stderr == ""
    assert report["gpus"][0]["matched_by"] == "uuid"


def test_install_does_not_start_cuda():
    code = "import os, clfreq; clfreq.install(); os.environ['CUDA_VISIBLE_DEVICES'] = ''; import torch"
    assert run(unarmed(f"{code}; print(torch.cuda.is_available())")).stdout == "False\n"


def test_an_install_that_comes_too_late_says_so():
    done = run(unarmed(f"import torch, clfreq; torch.cuda.init(); clfreq.install()\n{WORK}"))
    assert "CUDA had started before" in the_line(done.stderr)


def test_opencl_is_not_taken_for_a_start_of_cuda():
    pytest.importorskip("pyopencl")
    code = "import pyopencl, clfreq; queue = pyopencl.CommandQueue(pyopencl.create_some_context()); clfreq.install()"
    assert run(unarmed(code)).stderr == ""


def test_the_profiler_still_records_kernels(tmp_path):
    code = f"""
import torch
with torch.profiler.profile() as profile:
    exec({WORK!r})
print(sum(event.count for event in profile.key_averages() if "sin_kernel" in event.key))
"""
    done, report = wrapped(tmp_path, python(code))
    assert int(done.stdout) == launches(report) == 300


@pytest.mark.parametrize("mode", ["global", "thread_local", "relaxed"])
def test_a_capture_is_not_disturbed_by_launches_that_are_being_watched(tmp_path, mode):
    code = f"""
import time, torch
x, side, graphs = torch.zeros(8, device="cuda"), torch.cuda.Stream(), []
x.add_(0), x.cos()
for _ in range(10):
    with torch.cuda.stream(side):
        torch.cuda._sleep(20_000_000)
        graphs.append(torch.cuda.CUDAGraph())
        graphs[-1].capture_begin(capture_error_mode={mode!r})
        for _ in range(20):
            x.add_(1)
            time.sleep(0.001)
            with torch.cuda.stream(torch.cuda.default_stream()):
                torch.cuda._sleep(1000)
        graphs[-1].capture_end()
        graphs[-1].replay()
torch.cuda.synchronize()
print(x[0].item())
"""
    done, report = wrapped(tmp_path, python(code))
    assert float(done.stdout) == 200
    assert (launches(report, "graph of 20 kernels"), launches(report, "_add")) == (10, 1)


def test_forked_loaders_and_two_ranks(tmp_path):
    (tmp_path / "rank.py").write_text(
        """
import torch
torch.distributed.init_process_group("gloo")
x = torch.ones(8, device="cuda")
for batch in torch.utils.data.DataLoader(torch.ones(100, 8), num_workers=2, multiprocessing_context="fork"):
    x = batch.cuda().sin()
torch.distributed.all_reduce(x)
torch.distributed.destroy_process_group()
"""
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    assert launches(wrapped(tmp_path, [*torchrun, tmp_path / "rank.py"])[1]) == 200


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("flags", [["-cudart=shared"], ["-default-stream=per-thread"]], ids=" ".join)
def test_resets_errors_and_an_exit_with_work_queued_are_as_they_are_bare(tmp_path, flags):
    (tmp_path / "app.cu").write_text(
        """
#include <cstdio>
#include <unistd.h>
__global__ void spin(long cycles) { for (long from = clock64(); clock64() - from < cycles;); }
__global__ void fault(int *nowhere) { *nowhere = 1; }
int main() {
    for (int round = 0; round < 4; round++) {
        for (int i = 0; i < 5; i++) spin<<<1, 1>>>(20000000);
        printf("%d\\n", cudaDeviceReset());
        usleep(20000);
    }
    long cycles = 1000;
    void *values[] = {&cycles};
    printf("%d\\n", cudaLaunchCooperativeKernel((void *)spin, 1, 1, values));
    spin<<<1, 4096>>>(1);
    printf("%d\\n", cudaGetLastError());
    for (int i = 0; i < 5; i++) spin<<<1, 1>>>(20000000);
    if (getenv("FAULT")) {
        fault<<<1, 1>>>(nullptr);
        usleep(200000);
        printf("%d\\n", cudaDeviceSynchronize());
    }
}
"""
    )
    run(["nvcc", *flags, "-o", tmp_path / "app", tmp_path / "app.cu"])
    for variables in ({}, {"FAULT": "1"}):
        done, report = wrapped(tmp_path, [tmp_path / "app"], **variables)
        assert (done.stdout, done.stderr) == (run([tmp_path / "app"], **variables).stdout, "")
        assert launches(report, "spin") == 26
