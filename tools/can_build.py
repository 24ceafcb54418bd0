"""Exits 0 if pyopencl's first device can build a kernel."""

import sys

import pyopencl as cl

try:
    cl.Program(cl.create_some_context(interactive=False), "kernel void k() {}").build()
except (cl.Error, RuntimeError):
    sys.exit("No OpenCL device here can build a kernel yet.")
