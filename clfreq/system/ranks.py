"""This process's place in a job of Slurm, Flux, an MPI launcher or torchrun."""

import os
import re
import socket

# The innermost launcher comes first: under sbatch, mpirun's ranks all inherit one Slurm task's variables.
_MAYBE_SIZELESS = "PMI_RANK PMI_ID PALS_RANKID ALPS_APP_PE"
_RANKS = f"OMPI_COMM_WORLD_RANK MV2_COMM_WORLD_RANK PMIX_RANK {_MAYBE_SIZELESS} FLUX_TASK_RANK SLURM_PROCID"
SEVERAL = 2


def _first(names: str, default: str = "") -> str:
    """The number that the first such variable starts with: PBS calls a job ``123.server``."""
    numbers = (re.match("[0-9]{1,20}", os.environ.get(name, "")) for name in names.split())
    return next((number[0] for number in numbers if number), default)


def _of_torchrun(name: str) -> str:
    """Its names are too common to be trusted one by one."""
    return _first(name) if all(map(_first, ("RANK", "LOCAL_RANK", "WORLD_SIZE"))) else ""


def rank() -> int:
    return int(_of_torchrun("RANK") or _first(_RANKS, "0"))


def _launchers_size() -> int:
    """Of the innermost launcher. One that names a rank but no size is taken to have started several."""
    if named := _of_torchrun("WORLD_SIZE") or _first("OMPI_COMM_WORLD_SIZE MV2_COMM_WORLD_SIZE PMI_SIZE"):
        return int(named)
    if _first(_MAYBE_SIZELESS):
        return SEVERAL
    if named := _first("FLUX_JOB_SIZE"):
        return int(named)
    is_sruns_pmix = os.environ.get("PMIX_NAMESPACE", "").startswith("slurm.pmix.")
    if _first("PMIX_RANK") and not is_sruns_pmix:
        return SEVERAL
    return int(_first("SLURM_STEP_NUM_TASKS SLURM_NTASKS", "1"))


def size() -> int:
    """The least number of ranks that the job is taken to have."""
    return max(_launchers_size(), rank() + 1)


def job() -> str:
    """Flux, which may run inside another's allocation, has names such as ``ƒ2Abc``, and also takes ``f2Abc``."""
    of_flux = re.sub("[^A-Za-z0-9]", "", os.environ.get("FLUX_JOB_ID", "").replace("ƒ", "f"))[:20]
    return of_flux or _first("SLURM_JOB_ID PBS_JOBID LSB_JOBID", "0")


def expand(name: str, pid: int) -> str:
    """``%r`` is the rank, ``%h`` the host, ``%p`` the process, ``%j`` the job, and ``%%`` a percent sign."""
    values = {"r": rank(), "h": socket.gethostname(), "p": pid, "j": job(), "%": "%"}
    return re.sub("%([rhpj%])", lambda match: str(values[match[1]]), name)
