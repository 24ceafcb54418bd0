import ctypes
import dataclasses
import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pynvml
import pytest

from clfreq.gpu import catalog
from clfreq.training.calibration_bench import devices
from clfreq.training.cases import application_cases, micro_cases

FOLDER = Path(__file__).parents[1] / "benchmarks" / "applications"
# The bytes that each must move for one unit of its size: its inputs and its result, once.
BYTES = {
    "aes": 32,
    "bit_compression": 24,
    "black_scholes": 20,
    "convolution": 8,
    "ftle": 12,
    "k_means": 36,
    "k_nn": 32,
    "matrix_multiply": 12,
    "median_filter": 8,
    "mersenne_twister": 12,
    "molecular_dynamics": 352,
    "perlin_noise": 4,
}


def run(folder, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["applications", *arguments])
        return runpy.run_path(str(folder / "__main__.py"))["main"]()


@pytest.mark.parametrize("name", BYTES)
def test_each_agrees_with_numpy(name, capsys):
    assert run(FOLDER, name, "--size", "4096", "--check") == 0
    assert "agrees" in capsys.readouterr().out


def test_a_wrong_result_is_noticed(tmp_path):
    kernel = shutil.copytree(FOLDER, tmp_path / "copy") / "matrix_multiply.cl"
    kernel.write_text(kernel.read_text().replace("k = 0", "k = 1"))
    assert run(kernel.parent, "matrix_multiply", "--size", "4096", "--check") == 1


def test_the_aes_reference_gives_the_example_of_fips_197():
    aes = runpy.run_path(str(FOLDER / "aes.py"))
    text = (np.arange(16, dtype=np.uint8) * 17).reshape(1, 4, 4)
    cipher = aes["reference"](text, *aes["prepare"](1)[1][2:])
    assert cipher.tobytes().hex() == "69c4e0d86a7b0430d8cdb78070b4c55a"


def test_they_run_as_programs_that_know_nothing_of_clfreq():
    command = [sys.executable, FOLDER, "ftle", "--size", "4096", "--seconds", "0.2"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert int(done.stdout.split()[1]) > 1
    assert "pyopencl" in done.stderr
    assert "| clfreq" not in done.stderr


def test_the_analysis_finds_the_bytes_that_each_must_move():
    size = 64**3
    found = {case.kernel: case.describe(case.prepare()).work for case in application_cases(FOLDER, [size])}
    assert {name: work["dram_bytes"] / size for name, work in found.items()} == pytest.approx(BYTES, rel=0.1)
    assert found["matrix_multiply"]["fp32_ops"] == 2 * 512**3


class StandIn:
    """In place of the NVML library, below pynvml: a GPU whose counters say what ``percent`` does."""

    def __init__(self, gpm):
        self.gpm, self.percent = gpm, iter([(80, 5), (20, 90), (60, 70), (30, 10)])  # DRAM and FP32

    def function(self, name):
        return getattr(self, name, lambda *_: pynvml.NVML_ERROR_NOT_SUPPORTED)

    def nvmlGpmSampleAlloc(self, sample):
        ctypes.cast(sample, ctypes.POINTER(ctypes.c_void_p))[0] = 1
        return 0

    def nvmlGpmSampleGet(self, *_):
        return 0 if self.gpm else pynvml.NVML_ERROR_NOT_SUPPORTED

    def nvmlGpmMetricsGet(self, request):
        ids = (pynvml.NVML_GPM_METRIC_DRAM_BW_UTIL, pynvml.NVML_GPM_METRIC_FP32_UTIL)
        values = dict(zip(ids, next(self.percent), strict=True))
        for metric in request._obj.metrics[: request._obj.numMetrics]:
            metric.value = values.get(metric.metricId, 0)
        return 0

    def nvmlDeviceGetUtilizationRates(self, _, rates):
        rates._obj.memory = 99 if self.gpm else next(self.percent)[0]
        return 0


@pytest.fixture(scope="module")
def boundness():
    return SimpleNamespace(**runpy.run_path(str(FOLDER.with_name("boundness.py"))))


def rates(printed):
    return next(line.split()[1:] for line in printed.splitlines() if line.split()[:1] == ["all"])


@pytest.mark.parametrize(("gpm", "expected"), [(True, "4 25.0% 75.0% 25.0%"), (False, "4 50.0% 100.0% 50.0%")])
def test_boundness_is_scored_against_the_counters(boundness, monkeypatch, tmp_path, capsys, gpm, expected):
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", StandIn(gpm).function)
    known = {case.kernel: case for case in application_cases(FOLDER, [1 << 16]) + micro_cases(1 << 19)}
    broken = dataclasses.replace(known["ftle"], source="kernel void ftle() {}")
    cases = [broken, *(known[name] for name in ("bit_compression", "matrix_multiply", "float_add_1", "int_div_8"))]
    out, table = tmp_path / "raw.json", catalog.named("h100-sxm")
    boundness.measure(devices()[0], boundness.Counters(None), table, [("small", case) for case in cases], out, 60)
    assert boundness.main(["--score", str(out)]) == 0
    assert rates(capsys.readouterr().out) == expected.split()
    results = json.loads(out.read_text())
    assert [failed["kernel"] for failed in results["failed"]] == ["ftle"]
    assert all(launch["time_ms"] > 0 and launch["predicted"]["work"]["items"] for launch in results["launches"])


def test_boundness_stops_when_its_time_is_up(boundness, monkeypatch, tmp_path):
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", StandIn(True).function)
    cases = list(boundness.all_cases())
    assert len({(size, case.kernel) for size, case in cases}) == len(cases) == 3 * (12 + 106)
    arguments = devices()[0], boundness.Counters(None), catalog.named("h100-sxm"), cases, tmp_path / "raw.json"
    assert boundness.measure(*arguments, 0)["launches"] == []


def test_the_first_format_of_boundness_is_still_scored(boundness, capsys):
    assert boundness.main(["--score", str(Path(__file__).with_name("samples") / "boundness-1.json")]) == 0
    assert rates(capsys.readouterr().out)[:2] == ["2", "50.0%"]
