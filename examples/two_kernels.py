"""An ordinary pyopencl program with a memory-bound and a compute-bound kernel. It knows nothing of clfreq.

python examples/two_kernels.py [SECONDS]    repeats each kernel for that long
"""

import sys
import time

import numpy as np
import pyopencl as cl
import pyopencl.array as cla

SOURCE = """
kernel void triad(global float *out, global const float *a, global const float *b) {
    size_t i = get_global_id(0);
    out[i] = a[i] + 3.0f * b[i];
}

float step_once(float x) { return 2.5f * x * (1.0f - x); }

kernel void logistic(global float *out, global const float *start, int steps) {
    float x = start[get_global_id(0)];
    for (int i = 0; i < steps; i++) x = step_once(x);
    out[get_global_id(0)] = x;
}
"""
SIZE, POINTS, STEPS = 1 << 24, 1 << 17, 1024


def main() -> int:
    seconds = float(sys.argv[1]) if len(sys.argv) > 1 else 0.0
    context = cl.create_some_context(interactive=False)
    queue = cl.CommandQueue(context)
    program = cl.Program(context, SOURCE).build()
    triad, logistic = program.triad, program.logistic

    a, b = np.random.default_rng(0).random((2, SIZE), dtype=np.float32) * np.float32(0.8) + np.float32(0.1)
    a_on, b_on, out = cla.to_device(queue, a), cla.to_device(queue, b), cla.empty(queue, SIZE, np.float32)
    cases = {
        "triad": (lambda: triad(queue, (SIZE,), None, out.data, a_on.data, b_on.data), a + 3 * b),
        # From any start, this logistic map settles at 1 - 1/2.5.
        "logistic": (lambda: logistic(queue, (POINTS,), None, out.data, a_on.data, np.int32(STEPS)), [0.6] * POINTS),
    }
    wrong = 0
    for name, (launch, expected) in cases.items():
        until = time.monotonic() + seconds
        for _ in range(3):
            launch()
        while time.monotonic() < until:
            launch().wait()
        is_right = np.allclose(out.get()[: len(expected)], expected, rtol=1e-5)
        print(f"{name}: the result is {'right' if is_right else 'WRONG'}")
        wrong += not is_right
    return wrong


if __name__ == "__main__":
    sys.exit(main())
