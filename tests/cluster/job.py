"""A pyopencl program with one launch. It prints its PID and the simulated core clock that the kernel saw.

With ``hold`` it then waits, the kernel still running, for SIGCONT. With ``forever`` it never goes on.
"""

import os
import signal
import sys
import threading
import time

import numpy as np
import pyopencl as cl

SOURCE = """
kernel void watch(global volatile int *shared, global volatile const int *gpu, int place) {
    shared[0] = gpu[place];
    while (!shared[1]) {}
}
"""
may_go_on = threading.Event()
signal.signal(signal.SIGCONT, lambda *_: may_go_on.set())
context = cl.create_some_context(interactive=False)
queue = cl.CommandQueue(context)
flags = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
shared, gpus = np.zeros(1024, np.int32), np.memmap(os.environ["SIMULATION_FILE"], np.int32, "r+")
buffers = [cl.Buffer(context, flags, hostbuf=array) for array in (shared, gpus)]
place = np.int32(os.environ.get("SIMULATION_WORD", 0))
done = cl.Program(context, SOURCE).build().watch(queue, (1,), None, *buffers, place)
queue.flush()
while not shared[0]:
    time.sleep(0.002)
os.write(1, f"{os.getpid()} {shared[0]}\n".encode())
while "forever" in sys.argv or ("hold" in sys.argv and not may_go_on.is_set()):
    time.sleep(0.01)
shared[1] = 1
done.wait()
