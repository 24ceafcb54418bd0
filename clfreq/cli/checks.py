"""What works on this machine, what does not, and the command that mends it. Starts no keeper and calls no setter."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from clfreq.cli import api_checks
from clfreq.cli.check import PIP, Check
from clfreq.core.errors import ControlError, InputError
from clfreq.gpu import Gpu, open_gpus, open_nvidia_gpus, sysfs
from clfreq.keeper import journal, site
from clfreq.keeper.client import KeeperClient, KeeperGone
from clfreq.keeper.journal import Journal
from clfreq.keeper.state_folder import SERVICE_MARK, StateFolder
from clfreq.system import slurm
from clfreq.system.folders import cache_dir, is_simulated, simulated_cards
from clfreq.taps import routes

_CAP_SYS_ADMIN = 21
_SUDO = f"sudo {shlex.quote(sys.executable)} -m clfreq"  # sudo's PATH leaves out a virtual environment
_OBSERVE = "export CLFREQ_MODE=observe  # jobs can still be measured"
_REFUSALS = {
    "not in the group": f'sudo usermod -aG "$(sed -n "s/^group *= *//p" {site.DEFAULT_PATH})" "$USER"',
    "does not let": f"sudoedit {site.DEFAULT_PATH} && sudo systemctl restart clfreq",
    "not this job's GPU": "srun --gpus=1 clfreq doctor",
}


def _driver() -> tuple[list[Gpu], Check]:
    try:
        if gpus := open_gpus(journal.look_up):
            names = ", ".join(gpu.name + " (simulated)" * gpu.simulated for gpu in gpus)
            return gpus, Check("driver", "ok", f"found {names}")
        return [], Check("driver", "fail", "NVML lists no GPU, and there is none of AMD or Intel", "nvidia-smi -L")
    except ControlError as error:
        return [], _nvml_failure(error)


def _nvml_failure(error: ControlError) -> Check:
    mend = "sudo apt install nvidia-driver  # or, with no GPU: export CLFREQ_NVML=sim:a100-sxm4-80gb"
    if os.environ.get("CLFREQ_NVML", "").strip():
        mend = "unset CLFREQ_NVML"
    elif simulated_cards():
        mend = "unset CLFREQ_SYSFS"
    elif "cannot load" not in str(error):
        mend = "sudo modprobe nvidia || sudo reboot"
    return Check("driver", "fail", str(error), mend)


def _hidden_nvidia(gpus: list[Gpu]) -> Iterator[Check]:
    """Beside another vendor's card, a failure of NVML would pass in silence."""
    has_card = not is_simulated() and any(card.driver == "nvidia" for card in sysfs.cards(None))
    if gpus and all(gpu.vendor != "nvidia" for gpu in gpus) and (has_card or os.environ.get("CLFREQ_NVML", "").strip()):
        try:
            open_nvidia_gpus()
        except ControlError as error:
            yield _nvml_failure(error)


def _compiler() -> Check:
    from clfreq.analysis import Analyser, Unit, cache

    try:
        with tempfile.TemporaryDirectory() as scratch, contextlib.closing(Analyser()) as analyser:
            analyser.cache = cache.Cache(Path(scratch))  # a cached answer would prove nothing
            analyser.analyse([Unit("kernel void twice(global float *a) { a[get_global_id(0)] *= 2; }", "", scratch)])
    except (InputError, OSError) as error:
        given = os.environ.get("CLFREQ_CLANG")
        return Check("compiler", "fail", str(error), "unset CLFREQ_CLANG" if given else f"{PIP} -U ziglang llvmlite")
    return Check("compiler", "ok", "a kernel was compiled and analysed")


def _installation() -> Iterator[Check]:
    if not os.path.exists(routes.SHIM):
        yield Check("shim", "fail", f"{routes.SHIM} is missing", f"{PIP} --force-reinstall --no-deps clfreq")
    try:
        cache_dir().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache_dir()).close()
        yield Check("cache", "ok", str(cache_dir()))
    except OSError as error:
        detail = f"cannot write to {cache_dir()} ({error.strerror}), so every run analyses again"
        yield Check("cache", "fail", detail, 'export CLFREQ_CACHE_DIR="$(mktemp -d)"')


def _models(gpus: list[Gpu]) -> Iterator[Check]:
    from clfreq.model import library

    for gpu in {gpu.name: gpu for gpu in gpus}.values():
        try:
            if library.find(gpu.table).fitted_for(gpu.table):
                yield Check("model", "ok", f"trained for {gpu.name}")
            else:
                detail = f"predictions for {gpu.name} rest on few sweeps of it or none, and are refined as a job runs"
                yield Check("model", "note", detail, "clfreq calibrate sweep && clfreq train sweep")
        except ControlError as error:
            yield Check("model", "fail", str(error), "nvidia-smi -q -d SUPPORTED_CLOCKS")


def _may_set_clocks() -> bool:
    effective = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    return os.geteuid() == 0 and bool(effective and int(effective[1], 16) >> _CAP_SYS_ADMIN & 1)


def _permission(gpu: Gpu, keeper: KeeperClient | None) -> Check:
    try:
        if gpu.is_partitioned():
            detail = f"{gpu.name} is split into instances (MIG or the like), which all share one clock"
            mend = f"sudo nvidia-smi -i {gpu.uuid} -mig 0" if gpu.vendor == "nvidia" else _OBSERVE
            return Check("permission", "fail", detail, mend)
        if why := gpu.capabilities.why_unsettable:
            return Check("permission", "fail", f"{why}, so no clock can be set", gpu.capabilities.mend or _OBSERVE)
        if slurm.user_sets_clocks():
            return Check(
                "permission",
                "fail",
                "Slurm's --gpu-freq is setting the clocks",
                "srun --gpus=1 clfreq doctor  # without --gpu-freq",
            )
        if keeper and keeper.is_service:
            grant = keeper.open(gpu)
            return Check("permission", "ok", f"the service grants up to {grant.high} MHz on {gpu.uuid}")
    except ControlError as error:
        mend = next((mend for cause, mend in _REFUSALS.items() if cause in str(error)), "sudo systemctl restart clfreq")
        return Check("permission", "fail", str(error), mend)
    if (may_set := gpu.capabilities.may_set_here) is not None:
        if may_set:
            return Check("permission", "ok", f"{gpu.uuid}: this user may lower its highest core clock")
        detail = f"setting the clocks of {gpu.uuid} needs root and a writable /sys, or the service; jobs run at stock"
        return Check("permission", "fail", detail, f"{_SUDO} serve --install")
    if gpu.simulated or _may_set_clocks():
        return Check("permission", "ok", f"{gpu.uuid}: " + ("simulated" if gpu.simulated else "root may set clocks"))
    if not gpu.capabilities.needs_root:
        return Check("permission", "ok", f"{gpu.uuid}: this site lets any user set clocks")
    detail = f"setting the clocks of {gpu.uuid} needs root with CAP_SYS_ADMIN, or the service; jobs run at stock"
    return Check("permission", "fail", detail, f"{_SUDO} serve --install")


def _journal(folder: StateFolder, keeper: KeeperClient | None) -> Check:
    reset = "clfreq reset" if folder.owner == os.geteuid() else f"{_SUDO} reset"
    try:
        in_use = [uuid for uuid, gpu in keeper.status().items() if gpu.leases] if keeper else []
        if left := [uuid for uuid in Journal(folder).left_behind() if uuid not in in_use]:
            return Check("journal", "fail", f"clocks were left behind on {', '.join(left)}", reset)
    except ControlError as error:
        return Check("journal", "fail", str(error), f"{PIP} -U clfreq && {reset}")
    return Check("journal", "ok", f"nothing was left behind in {folder.name}")


def _keeper(gpus: list[Gpu]) -> Iterator[Check]:
    with contextlib.ExitStack() as stack:
        try:
            folder = stack.enter_context(contextlib.closing(StateFolder.open()))
        except ControlError as error:
            yield Check("journal", "fail", str(error), 'export CLFREQ_STATE_DIR="$(mktemp -d)"')
            return
        keeper, absent = None, Check("service", "note", "none runs, so each job starts a keeper with its own rights")
        try:
            keeper = stack.enter_context(contextlib.closing(KeeperClient(start=False)))
            yield Check("service", "ok", f"running in {folder.name}") if keeper.is_service else absent
        except KeeperGone as error:
            died = Check("service", "fail", str(error), "sudo systemctl restart clfreq")
            yield died if (folder.path / SERVICE_MARK).exists() else absent
        except ControlError as error:
            yield Check("service", "fail", str(error), f"{_SUDO} serve --install")
        yield from dict.fromkeys(_permission(gpu, keeper) for gpu in gpus)
        yield _journal(folder, keeper)


def examine() -> Iterator[Check]:
    gpus, driver = _driver()
    yield driver
    yield from _hidden_nvidia(gpus)
    yield from (of_apis := api_checks.examine(gpus))
    if not any(check.name in ("loader", "devices") and check.status == "note" for check in of_apis):
        yield _compiler()  # which is for OpenCL C alone
    yield from _installation()
    awake = [gpu for gpu in gpus if not gpu.is_asleep()]  # as any is whose OpenCL driver has just been asked
    for gpu in gpus:
        if gpu not in awake:
            yield Check("permission", "note", f"{gpu.name} is asleep, and was not woken to be examined")
    yield from _models(awake)
    yield from _keeper(awake)
