"""Kernels whose time and power follow the simulated clock, through the real shim, governor and keeper."""

import importlib.util
import os
import platform
import sys

import numpy as np
import pytest
from support import ROOT

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the kernels read x86's cycle counter")

spec = importlib.util.spec_from_file_location("loop", ROOT / "benchmarks/closed_loop/loop.py")
loop = sys.modules["loop"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(loop)

MHZ = np.arange(210, 1411, 15)
POWER_W = 80 + 250 * MHZ / 1410 * np.maximum(0.8, MHZ / 1410) ** 2
STREAMING = loop.Kernel(MHZ, 0.05 * np.maximum(1, 800 / MHZ), POWER_W)
COMPUTING = loop.Kernel(MHZ, 0.05 * 1410 / MHZ, POWER_W)


@pytest.mark.parametrize("language", ["pyopencl", "C"])
def test_energy_is_saved_on_a_deep_queue(tmp_path, gpu, language):
    if language == "C" and not os.path.exists("/usr/include/CL/cl.h"):
        pytest.skip("needs the package ocl-icd-opencl-dev")
    outcome = loop.run(loop.host(language, tmp_path), [STREAMING, COMPUTING], "0" * 160, "greenest", tmp_path)
    assert outcome.saving > 0.3 * outcome.best_saving > 0.1


def test_a_compute_bound_kernel_is_kept_within_its_cap(tmp_path, gpu):
    outcome = loop.run(loop.host("pyopencl", tmp_path), [STREAMING, COMPUTING], "1" * 120, "balanced", tmp_path)
    assert 0 < outcome.slowdown < 0.07
