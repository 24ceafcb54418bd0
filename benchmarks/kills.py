"""Kills and stops a job's processes, and breaks its driver, at random moments. The GPU is simulated.

A trial passes if the GPU ends as it was found, or else a line names `clfreq reset` and that restores it. A program that
was not itself killed must also finish with the right result.
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random
from typing import NamedTuple

import processes

from clfreq.gpu.simulated import SimulatedGpu, Simulation
from clfreq.system.folders import state_dir
from clfreq.taps import routes

ROOT = Path(__file__).parent.parent
CLFREQ = [sys.executable, "-m", "clfreq"]
# Locked clocks, application clocks with auto boost and without, and a memory lock.
CLOCKS = {"a100-sxm4-80gb": "900", "gtx-titan-x": "785,810", "quadro-p2000": "900", "rtx-3090": "900,5001"}
DEADLY = (signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGSEGV, signal.SIGHUP)
RESTORED_WHILE_STOPPED_S, PATIENCE_S = 3.0, 40.0
AS_FOUND, NAMED = PASSES = "as it was found", "named in a message"
PYOPENCL = """
import clfreq, select, pyopencl as cl
clfreq.install()
context = cl.create_some_context(interactive=False)
queue, kernel = cl.CommandQueue(context), cl.Program(context, "kernel void k() {}").build().k
while not select.select([0], [], [], 0.002)[0]:
    kernel(queue, (1,), None).wait()
print("right")
"""


def within(seconds: float, condition: Callable[[], object]) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


@dataclass
class Job:
    process: subprocess.Popen[str]
    gpu: SimulatedGpu
    found: tuple[int, ...]
    state_folder: str
    chance: Random
    is_killed: bool = False
    fault: str | None = None  # of clfreq's, seen on the way

    def is_as_found(self) -> bool:
        return self.gpu.settings() == self.found

    def helpers(self, *names: str) -> list[int]:
        """Known by the state folder, which is this job's alone."""
        return [pid for name in names for pid in processes.helpers(name, self.state_folder)]

    def pause(self, at_most_s: float) -> None:
        time.sleep(self.chance.uniform(0, at_most_s))


def send(pids: list[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def kill_the_program(job: Job) -> None:
    job.is_killed = True
    send([job.chance.choice([1, -1]) * job.process.pid], job.chance.choice(DEADLY))


def kill_helpers(job: Job, *, names: tuple[str, ...]) -> None:
    send(job.helpers(*names), job.chance.choice(DEADLY))
    job.pause(0.3)


def stop_the_program(job: Job) -> None:
    send([-job.process.pid], signal.SIGSTOP)
    if not within(RESTORED_WHILE_STOPPED_S, job.is_as_found):
        job.fault = "held its clocks while stopped"
    job.pause(0.3)
    if job.chance.random() < 0.3:
        kill_the_program(job)
    send([-job.process.pid], signal.SIGCONT)
    job.pause(0.3)


def stop_a_helper(job: Job, *, name: str) -> None:
    """Now and then for longer than anyone waits."""
    send(pids := job.helpers(name), signal.SIGSTOP)
    job.pause(12 if job.chance.random() < 0.1 else 1)
    send(pids, signal.SIGCONT)
    job.pause(0.3)


def break_the_driver(job: Job, *, is_mended: bool) -> None:
    name, value = job.chance.choice([("failure", 999), ("failure", 10), ("lost", 1), ("no_permission", 1)])
    setattr(job.gpu, name, value)
    job.pause(0.6)
    if is_mended:
        setattr(job.gpu, name, 0)
        job.pause(0.3)


FAULTS: dict[str, Callable[[Job], None]] = {
    "the program is killed": kill_the_program,
    "the governor is killed": partial(kill_helpers, names=("governor",)),
    "the keeper is killed": partial(kill_helpers, names=("keeper",)),
    "the program is stopped": stop_the_program,
    "the governor is stopped": partial(stop_a_helper, name="governor"),
    "the keeper is stopped": partial(stop_a_helper, name="keeper"),
    "the driver fails for a while": partial(break_the_driver, is_mended=True),
    "the driver fails until the end": partial(break_the_driver, is_mended=False),
}


class Trial(NamedTuple):
    seed: int
    fault: str
    route: str
    was_set: bool  # whether the fault came with clocks set
    outcome: str
    said: str


def verdict(job: Job, printed: str, said: str, env: dict[str, str]) -> str:
    gpu = job.gpu
    is_broken = gpu.failure or gpu.lost or gpu.no_permission
    is_as_found = job.is_as_found() if is_broken else within(PATIENCE_S, job.is_as_found)
    gpu.failure = gpu.lost = gpu.no_permission = 0
    if not is_as_found:
        subprocess.run([*CLFREQ, "reset"], env=env, capture_output=True)
    if not within(PATIENCE_S, lambda: not job.helpers("governor", "keeper")):
        send(job.helpers("governor", "keeper"), signal.SIGKILL)
        return "a helper lived on"
    if not job.is_as_found():
        return "left set"
    if not is_as_found and "clfreq reset" not in said:
        return "left set in silence"
    if not job.is_killed and (job.process.returncode or "right" not in printed):
        return f"the program ended with {job.process.returncode}"
    return job.fault or (AS_FOUND if is_as_found else NAMED)


def trial(scratch: str, seed: int) -> Trial:
    chance, fault = Random(seed), list(FAULTS)[seed % len(FAULTS)]
    name, folder = chance.choice(list(CLOCKS)), f"{scratch}/{seed}"
    route = chance.choices(["wrapper", "variables", "install"], [4, 4, 1])[0]
    os.environ.update(CLFREQ_STATE_DIR=folder, CLFREQ_CACHE_DIR=f"{scratch}/cache", CLFREQ_NVML=f"sim:{name}")
    env = {**os.environ, "CLFREQ_MODE": "control", "CLFREQ_SWITCH": chance.choice(["launch", "auto"])}
    env |= {"CLFREQ_CLOCKS": CLOCKS[name]} if chance.random() < 0.8 or env["CLFREQ_SWITCH"] == "launch" else {}
    env |= {"CLFREQ_POLICY": "energy"} | (routes.variables() if route == "variables" else {})
    command = [sys.executable, "-c", PYOPENCL] if route == "install" else [f"{scratch}/app", "until-eof"]
    (gpu,) = Simulation(name, state_dir()).gpus
    found, pipes = gpu.settings(), dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [*CLFREQ, "run", "--", *command] if route == "wrapper" else command
    with subprocess.Popen(command, env=env, text=True, start_new_session=True, **pipes) as process:
        job = Job(process, gpu, found, folder, chance)
        if chance.random() < 0.2:  # while the helpers start
            job.pause(0.8)
        elif within(10, lambda: gpu.log_count):
            job.pause(0.1)
        was_set = not job.is_as_found()
        FAULTS[fault](job)
        try:
            printed, said = process.communicate(timeout=PATIENCE_S)
        except subprocess.TimeoutExpired:
            send([-process.pid], signal.SIGKILL)
            printed, said = process.communicate()
            job.fault = "the program hung"
    return Trial(seed, fault, route, was_set, verdict(job, printed, said, env), said)


def show(trials: list[Trial]) -> None:
    print(f"{'simulated':32} {'trials':>7} {'clocks set':>11} {AS_FOUND:>16} {NAMED:>19} {'failed':>7}")
    for label in (*FAULTS, "wrapper", "variables", "install", "all"):
        some = [one for one in trials if label in (one.fault, one.route, "all")]
        outcomes, were_set = Counter(one.outcome for one in some), sum(one.was_set for one in some)
        as_found, named = outcomes[AS_FOUND], outcomes[NAMED]
        print(f"{label:32} {len(some):7} {were_set:11} {as_found:16} {named:19} {len(some) - as_found - named:7}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", "--kills", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0, help="of the first trial")
    parser.add_argument("--jobs", type=int, default=4, help="trials at a time")
    args, trials = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch, multiprocessing.Pool(args.jobs) as pool:
        subprocess.run(["cc", ROOT / "tests/native/app.c", "-o", f"{scratch}/app", "-lOpenCL", "-pthread"], check=True)
        for one in pool.imap_unordered(partial(trial, scratch), range(args.seed, args.seed + args.trials)):
            trials.append(one)
            if one.outcome not in PASSES:
                print(f"seed {one.seed}, {one.route}, {one.fault}: {one.outcome}. {one.said.strip()}", flush=True)
    show(trials)
    return any(one.outcome not in PASSES for one in trials) or not any(one.was_set for one in trials)


if __name__ == "__main__":
    sys.exit(main())
