"""Many ranks on one node."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import CLFREQ, ROOT, cuda_curves, eventually, run, simulate_cuda

from clfreq.core.policy import BALANCED_SLOWDOWN

from .machine import AT_900, Service, as_user, holding, public, scratch
from .slurm import loopback_only, need

pytestmark = pytest.mark.cluster

# Forked, so that hundreds fit in memory, and let go at once. Some analyse; the rest read as those write.
RANKS = """
import os, sys, time
from clfreq.analysis import Analyser, Unit, cache
from clfreq.gpu import open_gpus
from clfreq.keeper.client import KeeperClient

units, (gate, opener) = [Unit("kernel void k(global float *a) { a[get_global_id(0)] *= 2; }", "", "/")], os.pipe()

def rank(number):
    os.close(opener), os.read(gate, 1)
    keeper, (gpu,), analyser = KeeperClient(), open_gpus(), Analyser()
    assert keeper.lease(gpu, gpu.table.nearest(900)).clocks.core_mhz == 900
    if number % 25 == 0:
        analyser.analyse(units), analyser.close()
    while not (found := analyser.cache.load(cache.key(units), units)):
        time.sleep(0.1)
    assert [kernel.name for kernel in found.kernels] == ["k"] and not analyser.cache.problem

for number in range(200):
    if not os.fork():
        rank(number)
        os._exit(0)
os.close(opener)
sys.exit(any([os.wait()[1] for _ in range(200)]))
"""


@pytest.fixture
def service():
    need("mpirun", "setpriv")
    service = Service(scratch(), "a100-sxm4-80gb").start()
    yield service
    service.stop()


def test_mpi_ranks_share_a_gpu_and_an_empty_cache_and_its_energy_counts_once(service):
    (python, job, variables), out = public(), scratch(0o777)
    variables = {**variables, **service.variables, **AT_900, "CLFREQ_CACHE_DIR": str(out / "cache"), "TMPDIR": str(out)}
    wrapper = [python, "-m", "clfreq", "run", "--report", out / "%h-%r.json", "--", python, job, "hold"]
    mpirun = [*as_user(), "mpirun", "--oversubscribe", "--bind-to", "none", "--mca", "plm", "isolated", "-n", 4]
    variables["OMPI_MCA_oob_tcp_if_include"] = "lo"
    with loopback_only(), holding([*mpirun, *wrapper], **variables) as (process, held):
        ranks = dict(held() for _ in range(4))
        assert [*ranks.values()] == [900] * 4
        for pid in ranks:
            assert service.gpus[0].core_mhz == 900
            os.kill(pid, signal.SIGCONT)
        assert process.wait(100) == 0 and service.is_as_found()
    paths = [out / f"{os.uname().nodename}-{rank}.json" for rank in range(4)]
    reports = [json.loads(path.read_text()) for path in paths]
    energies_j = [report["gpus"][0]["energy_j"] for report in reports]
    (merged,) = json.loads(run([*CLFREQ, "report", "--json", *paths]).stdout)["gpus"]
    assert max(energies_j) - 0.1 <= merged["energy_j"] < sum(energies_j)
    assert not any(report["notes"] for report in reports)


@pytest.mark.alone
def test_an_mpi_rank_with_less_work_gives_up_its_slack(monkeypatch, tmp_path):
    need("mpirun")
    gpus = simulate_cuda(monkeypatch, "a100-sxm4-80gb,a100-sxm4-80gb")
    launches, launch_s = (16, 10), 0.005
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--mca", "plm", "isolated"]
    mpirun += ["--mca", "oob_tcp_if_include", "lo", "--mca", "mpi_yield_when_idle", "1", "-n", len(gpus)]
    program = [sys.executable, Path(__file__).with_name("unequal.py"), *launches]
    with loopback_only():
        done = run([*mpirun, *CLFREQ, "run", "--", *program], PYTHONPATH=str(ROOT / "tests/native"))
    rounds, took_s = map(float, done.stdout.split())
    stock_s = [rounds * count * launch_s for count in launches]
    slowdowns = [gpu.busy_s / seconds - 1 for gpu, seconds in zip(gpus, stock_s, strict=True)]
    stock_w = cuda_curves(gpus[0])["spin"][-1].power_w
    savings = [1 - gpu.busy_j / (seconds * stock_w) for gpu, seconds in zip(gpus, stock_s, strict=True)]
    print(f"the job took {took_s:.2f} s; its GPUs' work: {stock_s=}, {slowdowns=}, {savings=}")
    assert slowdowns[0] <= BALANCED_SLOWDOWN < slowdowns[1] / 2 and savings[1] > savings[0]
    assert gpus[1].busy_s < gpus[0].busy_s
    eventually(lambda: not any(gpu.lock_high_mhz for gpu in gpus))


def test_two_hundred_ranks_start_one_keeper_and_fill_one_cache(gpu, tmp_path):
    done = subprocess.run([sys.executable, "-c", RANKS], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert len([path for path in (tmp_path / "cache").rglob("*") if path.is_file()]) == 1
    eventually(lambda: not gpu.lock_high_mhz)
