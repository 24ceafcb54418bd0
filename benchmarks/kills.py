"""Kills governed programs at random moments, and counts how often the simulated GPU ends as it was found."""

from __future__ import annotations

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from clfreq.gpu.simulated import Simulation
from clfreq.system.folders import state_dir

ROOT = Path(__file__).parent.parent
GPUS = ("a100-sxm4-80gb", "gtx-titan-x", "rtx-3090")  # locked clocks, application clocks, and a memory lock
CLOCKS = ("900", "785,810", "900,5001")
SIGNALS = (signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGSEGV)
PYOPENCL = """
import clfreq, pyopencl as cl
clfreq.install()
context = cl.create_some_context(interactive=False)
queue, kernel = cl.CommandQueue(context), cl.Program(context, "kernel void k() {}").build().k
while True:
    kernel(queue, (1,), None).wait()
"""


def kill_once(command: list[str], which: int, chance: random.Random) -> tuple[bool, bool]:
    """Whether the clocks were set when the signal was sent, and whether they came back."""
    switch = chance.choice(["launch", "auto"])
    os.environ.update(CLFREQ_NVML=f"sim:{GPUS[which]}", CLFREQ_CLOCKS=CLOCKS[which], CLFREQ_SWITCH=switch)
    simulation = Simulation(GPUS[which], state_dir())
    (gpu,) = simulation.gpus
    found, calls = gpu.settings(), gpu.log_count
    env = {**os.environ, "SIMULATION_FILE": str(simulation.path)}
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, env=env, stdout=quiet, stderr=quiet, start_new_session=True) as process:
        is_early = chance.random() < 0.2  # while the helpers start
        while not is_early and gpu.log_count == calls and process.poll() is None:
            time.sleep(0.001)
        time.sleep(chance.uniform(0, 0.8 if is_early else 0.05))
        was_set = gpu.settings() != found
        chance.choice([os.kill, os.killpg])(process.pid, chance.choice(SIGNALS))
        try:
            process.wait(5)
        except subprocess.TimeoutExpired:  # Python can swallow an interrupt during an import
            os.killpg(process.pid, signal.SIGKILL)
    for _ in range(1000):  # until the keeper has left
        if not (state_dir() / "keeper.sock").exists() and gpu.settings() == found:
            return was_set, True
        time.sleep(0.01)
    return was_set, gpu.settings() == found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200, help="for each language")
    kills, chance, left = parser.parse_args().kills, random.Random(0), 0
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(CLFREQ_STATE_DIR=scratch, CLFREQ_CACHE_DIR=scratch, CLFREQ_MODE="control")
        subprocess.run(["cc", ROOT / "tests/native/app.c", "-o", f"{scratch}/app", "-lOpenCL"], check=True)
        native = [sys.executable, "-m", "clfreq", "run", "--", f"{scratch}/app", "look", "0"]
        for language, command in (("pyopencl", [sys.executable, "-c", PYOPENCL]), ("C", native)):
            outcomes = Counter(kill_once(command, i % len(GPUS), chance) for i in range(kills))
            restored, while_set = (
                outcomes[True, True] + outcomes[False, True],
                outcomes[True, True] + outcomes[True, False],
            )
            print(
                f"simulated, from {language}: restored after {restored} of {kills} kills, {while_set} with clocks set"
            )
            left += kills - restored
    return bool(left)


if __name__ == "__main__":
    sys.exit(main())
