"""Jobs of a user without rights, under a real Slurm."""

import contextlib
import json
import os
import signal

import pytest
from support import CLFREQ, eventually, run

from .machine import holding, scratch
from .slurm import Cluster, loopback_only, need

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def cluster():
    need("slurmctld", "slurmd", "srun", "munged", "setpriv")
    with loopback_only(), contextlib.ExitStack() as stack:
        yield Cluster(stack)


def test_each_rank_on_two_nodes_gets_its_clocks_and_writes_a_report(cluster):
    out = scratch(0o777)
    command = cluster.srun("--nodes=2 --ntasks=4 --gres=gpu:1", report=out / "%j-%r.json")
    done = run(command, cwd="/", **cluster.variables)
    assert done.stdout.split()[1::2] == ["900"] * 4, done.stderr
    job_id = next(out.iterdir()).name.partition("-")[0]
    paths = [out / f"{job_id}-{rank}.json" for rank in range(4)]
    assert int(job_id) and sorted(out.iterdir()) == paths
    merged = json.loads(run([*CLFREQ, "report", "--json", *paths]).stdout)
    assert len(merged["gpus"]) == 2 and all(gpu["controlled"] for gpu in merged["gpus"])
    assert sum(kernel["launches"] for kernel in merged["kernels"]) == 4
    for node in cluster.nodes.values():
        assert node.is_as_found() and not node.gpus[1].calls()


def test_gpu_freq_makes_it_stand_down(cluster):
    calls = cluster.nodes["n1"].gpus[0].log_count
    done = run(cluster.srun("--nodelist=n1 --gres=gpu:1 --gpu-freq=low"), cwd="/", **cluster.variables)
    assert done.stdout.split()[1] == "1410" and "clfreq: Slurm's --gpu-freq" in done.stderr
    assert cluster.nodes["n1"].gpus[0].log_count == calls


@pytest.mark.parametrize("end", ["scancel", "time limit"])
def test_a_job_that_slurm_ends_gives_the_clocks_back(cluster, end, capfd):
    node, command = cluster.nodes["n1"], cluster.srun("--nodelist=n1 --gres=gpu:1 --time=5 --job-name=cut", "forever")
    with holding(command, **cluster.variables) as (srun, held):
        assert held()[1] == 900 and not node.is_as_found()
        job_id = cluster.job_id("cut")
        if end == "scancel":
            cluster.ask("scancel", job_id)
        else:  # Slurm looks at the limits every 30 s
            cluster.ask("scontrol", "update", f"JobId={job_id}", "EndTime=now+1")
        assert srun.wait(100) != 0
    assert ("TIME LIMIT" in capfd.readouterr().err) == (end == "time limit")
    eventually(node.is_as_found)
    cluster.await_epilog(job_id)


def test_the_epilog_undoes_all_that_a_dead_service_left(cluster):
    node, pids = cluster.nodes["n2"], {}

    def finish(index):
        job_id = cluster.job_id(f"gpu{index}")
        os.kill(pids[index], signal.SIGCONT)
        cluster.await_epilog(job_id)
        return [gpu.lock_high_mhz for gpu in node.gpus]

    with contextlib.ExitStack() as stack:
        for index in range(2):
            command = cluster.srun(f"--nodelist=n2 --gres=gpu:1 --job-name=gpu{index}", "hold")
            pids[index], _ = stack.enter_context(holding(command, **cluster.variables))[1]()
            assert node.gpus[index].lock_high_mhz == 900
        node.stop(signal.SIGKILL)
        assert finish(1) == finish(0) == [0, 0]
    node.start()
