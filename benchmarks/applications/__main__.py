"""Runs one of the twelve applications as an ordinary pyopencl program.

An application is NAME.cl, with a kernel of that name, and NAME.py, with

    SIZES            three input sizes that fill a large GPU
    prepare(size)    the global size and the kernel's arguments, the first of which receives the result
    reference(...)   that result, computed with numpy from the other arguments
"""

import argparse
import runpy
import sys
import time
from pathlib import Path

import numpy as np
import pyopencl as cl

FOLDER = Path(__file__).parent
BATCH_S = 0.02  # of launches between two waits


def main() -> int:
    parser = argparse.ArgumentParser(prog="applications", description="Run one application on an OpenCL device.")
    parser.add_argument("name", choices=sorted(path.stem for path in FOLDER.glob("*.cl")))
    parser.add_argument("--size", type=int, default=1 << 18, help="the input size (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=0, help="repeat the kernel for this long")
    parser.add_argument("--check", action="store_true", help="compare the first result with numpy's")
    args = parser.parse_args()
    if args.size < 1:
        parser.error("--size must be positive")

    application = runpy.run_path(str(FOLDER / f"{args.name}.py"))
    global_size, arguments = application["prepare"](args.size)
    context = cl.create_some_context(interactive=False)
    queue = cl.CommandQueue(context)
    kernel = cl.Kernel(cl.Program(context, (FOLDER / f"{args.name}.cl").read_text()).build(), args.name)
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    on_device = [cl.Buffer(context, flags, hostbuf=a) if isinstance(a, np.ndarray) else a for a in arguments]

    kernel(queue, global_size, None, *on_device)
    result = np.empty_like(arguments[0])
    cl.enqueue_copy(queue, result, on_device[0])
    if args.check:
        expected, tolerance = application["reference"](*arguments[1:]), 1e-4 if result.dtype.kind == "f" else 0
        if not np.allclose(result, expected, rtol=tolerance, atol=tolerance):
            print(f"{args.name}: the result differs from numpy's", file=sys.stderr)
            return 1
        print(f"{args.name}: the result agrees with numpy's")

    launches, batch, start, elapsed = 0, 1, time.perf_counter(), 0.0
    while not launches or elapsed < args.seconds:
        for _ in range(batch):
            kernel(queue, global_size, None, *on_device)
        queue.finish()
        launches, elapsed = launches + batch, time.perf_counter() - start
        batch = max(1, int(BATCH_S * launches / elapsed))
    print(f"{args.name}: {launches} launches of {elapsed / launches * 1e3:.3f} ms on {context.devices[0].name}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
