import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from clfreq.training.cases import application_cases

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
