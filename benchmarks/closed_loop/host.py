"""host.py KERNELS SIMULATION DRAW_WORD TABLES SCHEDULE: launches the kernels that SCHEDULE's 0s and 1s name."""

import sys
from pathlib import Path

import numpy as np
import pyopencl as cl

source, simulation, draw_word, tables, schedule = sys.argv[1:]
context = cl.create_some_context(interactive=False)
queue = cl.CommandQueue(context)
program = cl.Program(context, Path(source).read_text()).build()
kernels, totals = (program.first, program.second), np.zeros(2)
gpu = cl.Buffer(context, cl.mem_flags.USE_HOST_PTR, hostbuf=np.memmap(simulation, np.uint32, "r+"))
on_device = [cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=a) for a in (np.fromfile(tables), totals)]
for which in schedule:
    kernels[int(which)](queue, (1,), None, gpu, np.int32(draw_word), *on_device)
cl.enqueue_copy(queue, totals, on_device[1])
print(*totals)
