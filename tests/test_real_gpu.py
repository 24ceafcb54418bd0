"""On a real NVIDIA GPU, which these tests only observe."""

import ctypes
import sys

import pytest
from support import ROOT, by_name, wrapped

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def observed(monkeypatch):
    try:
        if ctypes.CDLL("libnvidia-ml.so.1").nvmlInit_v2():
            raise OSError
    except OSError:
        pytest.skip("needs an NVIDIA GPU")
    monkeypatch.setenv("CLFREQ_MODE", "observe")
    monkeypatch.setenv("PYOPENCL_CTX", "NVIDIA")


def test_the_example_is_analysed_matched_and_measured(tmp_path):
    _, report = wrapped(tmp_path, [sys.executable, ROOT / "examples/two_kernels.py", "1"])
    (gpu,) = report["gpus"]
    assert {name: kernel["analysed"] for name, kernel in by_name(report).items()} == {"triad": True, "logistic": True}
    assert (gpu["matched_by"], gpu["simulated"], gpu["controlled"], report["switches"]) == ("uuid", False, False, 0)
    assert gpu["energy_j"] > 0
