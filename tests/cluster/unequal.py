"""A rank of an MPI program on the simulated CUDA driver. Its arguments are the rounds, and each rank's launches in one.

The first rank prints the seconds that the rounds took.
"""

import ctypes
import os
import sys
import time

from cuda_driver import Context

rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
rounds, *launches = map(int, sys.argv[1:])
mpi = ctypes.CDLL("libmpi.so.40", ctypes.RTLD_GLOBAL)
world = ctypes.byref(ctypes.c_char.in_dll(mpi, "ompi_mpi_comm_world"))
mpi.MPI_Init(None, None)
context = Context(device=rank)
mpi.MPI_Barrier(world)
began_s = time.monotonic()
for _ in range(rounds):
    context.launch("spin", 5000, times=launches[rank])
    context.ran()
    mpi.MPI_Barrier(world)
if rank == 0:
    print(time.monotonic() - began_s)
mpi.MPI_Finalize()
