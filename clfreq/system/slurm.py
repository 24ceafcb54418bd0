"""Whether a job's user has asked Slurm for clocks, as opposed to the site's default."""

import os
import re
from pathlib import Path

from clfreq.core.errors import InputError
from clfreq.system.files import MB, read_bytes

MAX_CONFIG_BYTES = 16 * MB


def _read_settings(path: Path, folder: Path, settings: dict[str, str], seen: set[Path]) -> None:
    """Adds a ``slurm.conf``'s settings, by lower-case key. The files that it includes are relative to ``folder``."""
    if path in seen:
        return
    seen.add(path)
    text = re.sub("#.*", "", os.fsdecode(read_bytes(path, MAX_CONFIG_BYTES)))
    for line in re.sub(r"\\\s*\n", "", text).splitlines():
        if included := re.match(r"\s*include\s+(\S+)", line, re.IGNORECASE):
            name = included[1].replace("%c", settings.get("clustername", ""))
            _read_settings(folder / name, folder, settings, seen)
        else:
            settings.update((key.lower(), value) for key, value in re.findall(r'\b(\w+)\s*=\s*"?([^\s"]*)', line))


def _is_sites_default(frequency: str) -> bool:
    config = Path(os.environ.get("SLURM_CONF") or "/etc/slurm/slurm.conf")
    settings: dict[str, str] = {}
    try:
        _read_settings(config, config.parent, settings, set())
    except InputError:  # as in a container. This variable came with 23.02, before which no default was exported
        return "SLURM_JOB_START_TIME" in os.environ
    return frequency == settings.get("gpufreqdef")


def user_sets_clocks() -> bool:
    """sbatch, salloc and a recent srun put ``--gpu-freq`` in ``SLURM_GPU_FREQ``.

    An older srun leaves only ``SLURMD_TRES_FREQ``, which from 23.02 otherwise holds the site's ``GpuFreqDef``.
    """
    if os.environ.get("SLURM_GPU_FREQ"):
        return True
    of_step = re.search("gpu:([^;]*)", os.environ.get("SLURMD_TRES_FREQ", ""))
    return of_step is not None and not _is_sites_default(of_step[1])
