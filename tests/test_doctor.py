"""``clfreq doctor``."""

import json
import os
import shutil
import signal

import pytest
from cluster.machine import Service, as_user, needs_root, public, scratch
from support import CLFREQ, run, simulate

from clfreq.core.clocks import Clocks
from clfreq.gpu import open_gpus
from clfreq.keeper.client import KeeperClient


def failures(command=CLFREQ, **variables):
    """Each failed check's cause and remedy."""
    done = run([*command, "doctor", "--json"], None, "/", **variables)
    failed = {c["name"]: (c["detail"], c["mend"]) for c in json.loads(done.stdout)["checks"] if c["status"] == "fail"}
    assert done.returncode == bool(failed) and all(mend for _, mend in failed.values())
    return failed


def without_pyopencl(folder):
    (folder / "pyopencl.py").write_text("raise ImportError")
    return str(folder)


def test_a_sound_machine_passes_and_no_clock_is_changed(gpu):
    lines = [line.split() for line in run([*CLFREQ, "doctor"]).stdout.splitlines() if line[0] != " "]
    assert {line[1] for line in lines} == {
        *("driver", "loader", "devices", "match", "compiler", "cache", "model", "service", "permission", "journal"),
        "cuda",
    }
    assert not gpu.calls()


@pytest.mark.skipif(not os.path.isdir("/etc/OpenCL/vendors"), reason="needs a system OpenCL driver")
def test_it_needs_no_pyopencl(gpu, tmp_path):
    assert not failures(PYTHONPATH=without_pyopencl(tmp_path))


def test_each_failure_comes_with_its_remedy(tmp_path):
    (tmp_path / "file").touch()
    failed = failures(
        CLFREQ_NVML="/none.so",
        CLFREQ_CLANG="/bin/false",
        CLFREQ_CACHE_DIR=str(tmp_path / "file/cache"),
        CLFREQ_STATE_DIR=str(tmp_path / "file/state"),
        OCL_ICD_VENDORS=str(tmp_path),
        PYTHONPATH=without_pyopencl(tmp_path),
    )
    assert set(failed) - {"devices", "loader"} == {"driver", "compiler", "cache", "journal"} and len(failed) == 5
    assert failed["compiler"][1] == "unset CLFREQ_CLANG"


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_it_outlives_a_loader_that_crashes(monkeypatch, tmp_path):
    simulate(monkeypatch)[0].mig = 1
    (tmp_path / "loader.c").write_text("void _exit(int); int clGetPlatformIDs(void) { _exit(1); }")
    run(["cc", "-shared", "-fPIC", tmp_path / "loader.c", "-o", tmp_path / "libOpenCL.so.1"])
    failed = failures(LD_LIBRARY_PATH=str(tmp_path))
    assert "crashed" in failed["devices"][0] and "-mig 0" in failed["permission"][1]


def test_a_gpu_that_lets_nobody_set_a_clock_fails(monkeypatch):
    """As a GTX 1070: a Pascal card, which has no locks, and a GeForce, which has no application clocks."""
    (gpu,) = simulate(monkeypatch, "gtx-1080-ti")
    gpu.refuse("GetApplicationsClock", "GetDefaultApplicationsClock", "SetApplicationsClocks")
    gpu.refuse("GetSupportedMemoryClocks", "GetSupportedGraphicsClocks")
    failed = failures()
    assert set(failed) == {"permission"} and "no clock can be set" in failed["permission"][0] and not gpu.calls()


def test_a_dead_service_and_its_journal_are_found_and_left_alone(monkeypatch):
    service = Service(scratch(), "t4").start()
    try:
        for name, value in service.variables.items():
            monkeypatch.setenv(name, value)
        keeper = KeeperClient()
        keeper.lease(open_gpus()[0], Clocks(900, 5001))
        assert set(failures(CLFREQ_GPU="GPU-0")) == {"match"}  # a live lease is no leftover
    finally:
        service.stop(signal.SIGKILL)
    keeper.close()
    failed = failures()
    assert set(failed) == {"service", "journal"} and failed["journal"][1] == "clfreq reset"
    assert len(service.gpus[0].calls()) == 1


@needs_root
def test_a_user_learns_why_clocks_cannot_be_set():
    python, _, variables = public()
    user, service = [*as_user(), python, "-m", "clfreq"], Service(scratch(), "t4", "group = 4242").start()
    try:
        assert "usermod" in failures(user, **variables, **service.variables)["permission"][1]
    finally:
        service.stop()
    library = os.path.join(variables["PYTHONPATH"].split(":")[0], "clfreq/gpu/libclfreq-simulated-nvml.so")
    as_real = {"CLFREQ_NVML": library, "_CLFREQ_SIMULATION": service.variables["SIMULATION_FILE"]}
    failed = failures(user, **variables, **as_real, CLFREQ_STATE_DIR=str(scratch(0o777)))
    assert failed["permission"][1].endswith("serve --install") and "match" in failed
    service.gpus[0].anyone_sets_application_clocks = 1
    assert "permission" not in failures(user, **variables, **as_real, CLFREQ_STATE_DIR=str(scratch(0o777)))


CUDA = """
#include <stdlib.h>
#include <string.h>
static int number(const char *name) { return getenv(name) ? atoi(getenv(name)) : 0; }
int cuInit(int flags) { return number("CRASH") ? (abort(), 0) : number("STATUS"); }
int cuDriverGetVersion(int *version) { *version = 12080; return 0; }
int cuGetErrorName(int status, const char **name) { *name = "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int room, int device) { strcpy(name, "Card"); return 0; }
int cuDeviceGetUuid(unsigned char *uuid, int device) {
    for (int i = 0; i < 16; i++) uuid[i] = strtol((char[]){getenv("UUID")[2 * i], getenv("UUID")[2 * i + 1], 0}, 0, 16);
    return 0;
}
int cuDeviceGetAttribute(int *value, int which, int device) { *value = number("MPS"); return which != 133; }
"""


@pytest.fixture
def cuda_alone(monkeypatch, tmp_path):
    """Two GPUs, of which CUDA sees the second, and no OpenCL device. Gives the GPUs, and the checks by name."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    gpus = simulate(monkeypatch, "t4,a100-sxm4-80gb")
    (tmp_path / "cuda.c").write_text(CUDA)
    run(["cc", "-shared", "-fPIC", tmp_path / "cuda.c", "-o", tmp_path / "libcuda.so.1"])
    monkeypatch.setenv("UUID", open_gpus()[1].uuid.removeprefix("GPU-").replace("-", ""))
    for name in ("LD_LIBRARY_PATH", "OCL_ICD_VENDORS"):
        monkeypatch.setenv(name, str(tmp_path))
    path = os.pathsep.join(filter(None, [without_pyopencl(tmp_path), os.environ.get("PYTHONPATH")]))

    def checks(status, **variables):
        done = run([*CLFREQ, "doctor", "--json"], status, PYTHONPATH=path, **variables)
        return {check["name"]: check for check in json.loads(done.stdout)["checks"]}

    return gpus, checks


def test_cuda_without_opencl_is_healthy_and_is_matched_by_uuid(cuda_alone):
    checks = cuda_alone[1](0, CLFREQ_CLANG="/bin/false")
    assert checks["cuda"]["detail"] == "the driver for CUDA 12.8 lists Card"
    assert checks["cuda match"]["detail"] == f"Card is {open_gpus()[1].uuid}, by uuid"
    assert "mps" not in checks


def test_mps_and_mig_are_said(cuda_alone):
    gpus, examine = cuda_alone
    assert examine(0, MPS="1")["mps"]["status"] == "note"
    gpus[1].mig = 1
    checks = examine(1)
    assert "MIG instance" in checks["cuda match"]["detail"] and "-mig 0" in checks["permission"]["mend"]


@pytest.mark.parametrize(
    ("variables", "status", "words"),
    [
        ({"STATUS": "803"}, "fail", "DRIVER_MISMATCH"),
        ({"CRASH": "1"}, "fail", "crashed"),
        ({"STATUS": "100"}, "note", "no device"),
        ({"STATUS": "34"}, "note", "no driver"),
    ],
)
def test_a_machine_with_neither_api_at_work_fails(cuda_alone, variables, status, words):
    check = cuda_alone[1](1, **variables)["cuda"]
    assert check["status"] == status and words in check["detail"]
