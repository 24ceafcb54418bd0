"""host.py SOURCE SIMULATION BOARD PLAN QUEUES KERNELS: carries out a plan, as plan.py describes it."""

import sys
import time
from pathlib import Path

import numpy as np
import pyopencl as cl

source, simulation, board, plan, queue_count, kernel_count = sys.argv[1:]
context = cl.create_some_context(interactive=False)
program = cl.Program(context, Path(source).read_text()).build()
kernels = [cl.Kernel(program, f"kernel{i}") for i in range(int(kernel_count))]
queues = [cl.CommandQueue(context) for _ in range(int(queue_count))]
# Each queue has buffers of its own over the same memory, so that the driver sees no reason to order their kernels.
files = [np.memmap(path, np.uint8, "r+") for path in (simulation, board)]
buffers = [[cl.Buffer(context, cl.mem_flags.USE_HOST_PTR, hostbuf=file) for file in files] for _ in queues]
began_s = time.monotonic()
for line in Path(plan).read_text().splitlines():
    word, *numbers = line.split()
    first, kernel, size = map(int, numbers)
    if word == "launch":
        kernels[kernel](queues[first], (1,), None, *buffers[first], np.int32(first), np.int32(size))
        queues[first].flush()
    elif word == "wait":
        queues[first].finish()
    elif word == "work":
        until_s = time.thread_time() + first / 1e6
        while time.thread_time() < until_s:
            continue
    else:
        time.sleep(max(first / 1e6 - (time.monotonic() - began_s if word == "until" else 0), 0))
