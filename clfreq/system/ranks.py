"""This process's place in a Slurm or MPI job."""

import os
import re
import socket


def _first(names: str, default: str) -> str:
    """The number that the first such variable starts with: PBS calls a job ``123.server``."""
    numbers = (re.match("[0-9]{1,20}", os.environ.get(name, "")) for name in names.split())
    return next((number[0] for number in numbers if number), default)


def rank() -> int:
    """An MPI launcher's number comes first: under ``sbatch``, ``mpirun``'s ranks all inherit one Slurm task's."""
    return int(_first("OMPI_COMM_WORLD_RANK PMIX_RANK PMI_RANK PALS_RANKID SLURM_PROCID", "0"))


def size() -> int:
    return int(_first("OMPI_COMM_WORLD_SIZE PMI_SIZE SLURM_STEP_NUM_TASKS SLURM_NTASKS", "1"))


def job() -> str:
    return _first("SLURM_JOB_ID PBS_JOBID LSB_JOBID", "0")


def slurm_sets_clocks() -> bool:
    """``--gpu-freq`` reaches a job in the first variable from sbatch and salloc, and in the second from srun."""
    return bool(os.environ.get("SLURM_GPU_FREQ")) or "gpu:" in os.environ.get("SLURMD_TRES_FREQ", "")


def expand(name: str, pid: int) -> str:
    """``%r`` is the rank, ``%h`` the host, ``%p`` the process, ``%j`` the job, and ``%%`` a percent sign."""
    values = {"r": rank(), "h": socket.gethostname(), "p": pid, "j": job(), "%": "%"}
    return re.sub("%([rhpj%])", lambda match: str(values[match[1]]), name)
