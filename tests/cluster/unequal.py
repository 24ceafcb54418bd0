"""A rank of an MPI program on the simulated CUDA driver. Its arguments are each rank's launches in a round.

It goes on until the last rank's launches have taken markedly longer than at stock, which prints the rounds and seconds.
"""

import ctypes
import os
import sys
import time

from cuda_driver import Context

LAUNCH_S, LEAST_ROUNDS, MOST_ROUNDS, MARKEDLY = 0.005, 300, 600, 1.2
rank, launches = int(os.environ["OMPI_COMM_WORLD_RANK"]), [int(word) for word in sys.argv[1:]]
last = len(launches) - 1
mpi = ctypes.CDLL("libmpi.so.40", ctypes.RTLD_GLOBAL)
world, byte = (ctypes.byref(ctypes.c_char.in_dll(mpi, f"ompi_mpi_{name}")) for name in ("comm_world", "byte"))
mpi.MPI_Init(None, None)
context = Context(device=rank)
mpi.MPI_Barrier(world)
began_s, busy_s, rounds, is_done = time.monotonic(), 0.0, 0, ctypes.c_bool()
while not is_done and rounds < MOST_ROUNDS:
    start_s, rounds = time.monotonic(), rounds + 1
    context.launch("spin", round(1e6 * LAUNCH_S), times=launches[rank])
    context.ran()
    busy_s += time.monotonic() - start_s
    is_done.value = rounds >= LEAST_ROUNDS and busy_s > MARKEDLY * rounds * launches[rank] * LAUNCH_S
    mpi.MPI_Barrier(world)
    mpi.MPI_Bcast(ctypes.byref(is_done), 1, byte, last, world)
if rank == last:
    print(rounds, time.monotonic() - began_s)
mpi.MPI_Finalize()
