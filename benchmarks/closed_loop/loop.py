"""Runs a program live on the simulated GPU of its world, through the real shim, governor and keeper."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from virtual import Program
from virtual.world import World

from clfreq.gpu import catalog
from clfreq.gpu.simulated import SimulatedGpu, Simulation
from clfreq.model import default, library
from clfreq.system.folders import simulated_gpus, state_dir
from closed_loop.accounts import LiveRun
from closed_loop.board import Board, NvmlWiring, Wiring
from closed_loop.plan import Plan

HERE = Path(__file__).parent
LANGUAGES = ("pyopencl", "C")
TICK_S = 0.002


def host(language: str, scratch: Path) -> list[str]:
    if language == "pyopencl":
        return [sys.executable, str(HERE / "host.py")]
    flags = "-Wall", "-Wextra", "-Werror"
    subprocess.run(["cc", *flags, HERE / "host.c", "-o", scratch / "host", "-lOpenCL"], check=True)
    return [str(scratch / "host")]


def _simulation() -> Simulation:
    return Simulation(simulated_gpus() or "", state_dir())


def install(world: World) -> SimulatedGpu:
    """Gives the governor the world's model, and the GPU that CLFREQ_NVML simulates the world's name and clocks."""
    gpu, table = _simulation().gpus[0], world.table
    if catalog.plain_name(gpu.name.decode()) != catalog.plain_name(table.name):
        gpu.name, gpu.pair_count = table.name.encode(), len(table.pairs)
        for listed, pair in zip(gpu.pairs, table.pairs, strict=False):
            listed[:] = pair
        gpu.core_mhz = gpu.boost_mhz = gpu.default_core_mhz = gpu.application_core_mhz = table.stock.core_mhz
        gpu.mem_mhz = gpu.default_mem_mhz = gpu.application_mem_mhz = table.stock.mem_mhz
    world.model.save(library.fitted_path(table.name, default.KIND, simulated=True))
    return gpu


def run(command: list[str], program: Program, policy: str | None, scratch: Path, gpu: Wiring | None = None) -> LiveRun:
    """With no policy, the program runs without clfreq. With no GPU, its world must have been installed in NVML."""
    plan, gpu = Plan(program), gpu or NvmlWiring(_simulation())
    source, board_file, plan_file, report = (scratch / name for name in ("kernels.cl", "board", "plan", "report.json"))
    source.write_text(plan.source())
    plan_file.write_text("\n".join(plan.lines()) + "\n")
    board = Board(plan, gpu, board_file)
    arguments = source, gpu.path, board_file, plan_file, plan.queue_count, len(plan.kernels)
    command = [*command, *map(str, arguments)]
    if policy:
        options = "--no-summary", "--policy", policy, "--report", str(report)
        command = [sys.executable, "-m", "clfreq", "run", *options, "--", *command]
    variables = {
        **os.environ,
        "POCL_MAX_PTHREAD_COUNT": str(plan.queue_count),
        "CLFREQ_HOST_WATTS": f"{program.host_w:g}",
    }
    board.tick()
    with subprocess.Popen(command, env=variables) as process:
        while process.poll() is None:
            board.tick()
            time.sleep(TICK_S)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return LiveRun(
        plan,
        *map(board.read, ("start", "end", "alone", "watt_cycles")),
        energy_j=board.energy_j,
        idle_w=board.idle_j / board.idle_s if board.idle_s else None,
        report=json.loads(report.read_text()) if policy else None,
    )
