"""Each route that real programs take to CUDA's driver: every launch is seen once, and energy is saved in the limit."""

import json
import os
import signal

import pytest
from closed_loop.cuda import ROUTES, job, run_steadily
from support import cuda_curves, cuda_program, eventually, helpers, launch_counts, run, start, the_line

from clfreq.core.policy import BALANCED_SLOWDOWN

pytestmark = pytest.mark.usefixtures("cuda_gpu")

MAIN_ROUTES = ["linked", "dlsym", "runtime", "ctypes", "runtime in Python, variable", "ctypes, install"]
POINT = 0.01


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    return tmp_path_factory.mktemp("cuda")


@pytest.mark.parametrize("name", [name for name, route in ROUTES.items() if route.to_driver != "ctypes"])
def test_every_way_to_launch_is_seen_once(tmp_path, builds, name):
    command, variables = job(ROUTES[name], builds, "balanced", tmp_path / "report.json", "ways")
    done = run(command, **variables)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (done.stdout, done.stderr) == ("13\n", "")
    assert launch_counts(report) == {"spin": 7, "graph of 3 kernels": 2}
    assert [gpu["matched_by"] for gpu in report["gpus"]] == ["uuid"]


@pytest.mark.parametrize("name", [*MAIN_ROUTES, "ctypes, variable"])
def test_energy_is_saved_within_the_limit(tmp_path, cuda_gpu, name):
    outcome = run_steadily(ROUTES[name], tmp_path, "balanced", cuda_gpu, cuda_curves(cuda_gpu)["stream"], 5000)
    assert launch_counts(outcome.report) == {"stream": 5000}
    assert outcome.saving > 5 * POINT
    assert outcome.slowdown <= BALANCED_SLOWDOWN + POINT


@pytest.mark.parametrize("name", MAIN_ROUTES)
def test_clocks_come_back_after_sigkill(tmp_path, builds, cuda_gpu, name):
    command, variables = job(
        ROUTES[name], builds, "balanced", tmp_path / "report.json", "steady", "stream", 1000, 10**5
    )
    with start(command, CLFREQ_CLOCKS="900", **variables) as process:
        try:
            eventually(lambda: cuda_gpu.core_mhz == 900)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    eventually(lambda: not helpers("governor") and not helpers("keeper"))
    assert cuda_gpu.core_mhz == 1410


def test_install_says_when_it_has_come_too_late(cuda_gpu):
    body = """
        context = Context()
        import clfreq
        clfreq.install()
        context.launch("spin")
        print(context.ran())
    """
    done = run(cuda_program(body), CLFREQ_CLOCKS="900")
    assert "CUDA had started before clfreq.install()" in the_line(done.stderr)
    assert (done.stdout, cuda_gpu.calls()) == ("1\n", [])


def test_the_variable_starts_nothing_for_a_program_that_does_not_use_cuda(tmp_path):
    done = run(cuda_program("print('loaded')"), CLFREQ_POLICY="balanced", CLFREQ_REPORT=str(tmp_path / "report.json"))
    assert (done.stdout, done.stderr, list(tmp_path.glob("report*"))) == ("loaded\n", "", [])
