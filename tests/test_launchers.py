"""What the variables of Slurm, Flux and MPI launchers say about a job."""

import contextlib
import os

import pytest

from clfreq.core.errors import ControlError
from clfreq.gpu import open_gpus
from clfreq.keeper.client import KeeperClient
from clfreq.system import ranks, slurm

IN_SBATCH = "SLURM_JOB_ID=77 SLURM_PROCID=0 SLURM_NTASKS=1"
FROM_23_02 = "SLURM_JOB_START_TIME=1700000000"


def export(monkeypatch, variables):
    monkeypatch.setattr(os, "environ", dict(word.split("=", 1) for word in variables.split()))


@pytest.mark.parametrize(
    ("variables", "name", "is_one_of_several"),
    [
        ("", "0-0", False),
        (IN_SBATCH, "77-0", False),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=1", "0-0", False),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 PMIX_RANK=0 PMIX_NAMESPACE=slurm.pmix.77.0", "0-0", False),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 PMIX_RANK=0 PMIX_NAMESPACE=slurm.pmix.77.0", "0-0", True),
        ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1 PMIX_RANK=0 SLURM_NTASKS=8", "0-0", False),
        ("SLURM_PROCID=0 OMPI_COMM_WORLD_RANK=3 PBS_JOBID=77.server", "77-3", True),
        ("MV2_COMM_WORLD_RANK=0 MV2_COMM_WORLD_SIZE=2", "0-0", True),
        ("RANK=5 LOCAL_RANK=1 WORLD_SIZE=8 SLURM_PROCID=1", "0-5", True),
        ("RANK=5 WORLD_SIZE=8", "0-0", False),
        ("ALPS_APP_PE=0", "0-0", True),
        ("PMI_RANK=0 PMI_SIZE=1", "0-0", False),
        ("PALS_RANKID=0 PBS_JOBID=77.server", "77-0", True),
        (f"{IN_SBATCH} PMIX_RANK=0 PMIX_NAMESPACE=prterun-n1-9@1", "77-0", True),
        (f"{IN_SBATCH} PMI_ID=0", "77-0", True),
        (f"{IN_SBATCH} PMI_ID=5", "77-5", True),
        (f"{IN_SBATCH} FLUX_JOB_ID=ƒ2Abc FLUX_TASK_RANK=2 FLUX_JOB_SIZE=4", "f2Abc-2", True),
        ("FLUX_JOB_ID=f2Abc FLUX_TASK_RANK=0 FLUX_JOB_SIZE=4", "f2Abc-0", True),
        ("FLUX_JOB_ID=../x FLUX_TASK_RANK=0 FLUX_JOB_SIZE=1 PMIX_RANK=0 SLURM_NTASKS=8", "x-0", False),
    ],
)
def test_a_rank_is_known(monkeypatch, variables, name, is_one_of_several):
    export(monkeypatch, variables)
    assert ranks.expand("%j-%r-%p-%%r-%x.json", 5) == f"{name}-5-%r-%x.json"
    assert (ranks.size() > 1) == is_one_of_several


@pytest.mark.parametrize(
    ("config", "variables", "is_users"),
    [
        ("GpuFreqDef=high", "", False),
        ("GpuFreqDef=high", "SLURMD_TRES_FREQ=gpu:high", False),
        ("GpuFreqDef=high", "SLURMD_TRES_FREQ=gpu:high SLURM_GPU_FREQ=high", True),
        ("GpuFreqDef=high", f"SLURMD_TRES_FREQ=gpu:low {FROM_23_02}", True),
        ("#GpuFreqDef=high", f"SLURMD_TRES_FREQ=gpu:high {FROM_23_02}", True),
        (' gpufreqdef = "900,memory=high" # für alle', "SLURMD_TRES_FREQ=gpu:900,memory=high", False),
        ("MpiDefault=none GpuFreqDef=900,\\\nmemory=high", "SLURMD_TRES_FREQ=gpu:900,memory=high", False),
        ("ClusterName=ada\nInclude %c.conf", "SLURMD_TRES_FREQ=gpu:medium", False),
        (None, "SLURMD_TRES_FREQ=gpu:low", True),
        (None, f"SLURMD_TRES_FREQ=gpu:low {FROM_23_02}", False),
        (None, f"SLURMD_TRES_FREQ=gpu:low SLURM_GPU_FREQ=low {FROM_23_02}", True),
    ],
)
def test_a_users_gpu_freq_is_told_from_the_sites_default(monkeypatch, tmp_path, config, variables, is_users):
    (tmp_path / "ada.conf").write_text("GpuFreqDef=medium\ninclude slurm.conf\n")
    if config:
        (tmp_path / "slurm.conf").write_text(config, "latin-1")
    export(monkeypatch, f"{variables} SLURM_CONF={tmp_path}/slurm.conf")
    assert slurm.user_sets_clocks() == is_users


def test_a_default_that_slurm_has_set_is_never_exceeded(gpu, monkeypatch, tmp_path):
    (tmp_path / "slurm.conf").write_text("GpuFreqDef=1005")
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    monkeypatch.setenv("SLURMD_TRES_FREQ", "gpu:1005")
    found, gpu.application_core_mhz = gpu.application_core_mhz, 1005
    with contextlib.closing(KeeperClient()) as keeper:
        (opened,) = open_gpus()
        assert keeper.lease(opened, opened.table.nearest(900)).high.core_mhz == 1005
        with pytest.raises(ControlError, match="outside"):
            keeper.lease(opened, opened.table.nearest(1200))
    assert gpu.core_mhz == 1005
    gpu.application_core_mhz = found
