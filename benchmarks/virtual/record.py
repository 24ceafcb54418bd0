"""Records the launch streams of real programs into recorded.json. Needs pyopencl, mako, scipy and silx, not clfreq.

python benchmarks/virtual/record.py

Each launch is run to its end and timed in CPU time, so use a CPU device with one thread (POCL_MAX_PTHREAD_COUNT=1).
A program is kept as its distinct ``calls`` (kernel, work-items, median microseconds) and its ``order`` (call, repeats,
and the host's microseconds before it, if it had waited for the device).
"""

from __future__ import annotations

import json
import math
import runpy
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

FOLDER = Path(__file__).parent
Program = Callable[[], object]


class Recorder:
    def __init__(self) -> None:
        self.launches: list[tuple[tuple[str, int], float, float]] = []
        self._waited_at: float | None = None
        self._enqueue, self._finish = cl._cl.enqueue_nd_range_kernel, cl.CommandQueue.finish
        cl._cl.enqueue_nd_range_kernel = cl.enqueue_nd_range_kernel = self._launch
        for owner, name in ((cl.CommandQueue, "finish"), (cl.Event, "wait"), (cl._cl, "_enqueue_read_buffer")):
            setattr(owner, name, self._waiting(getattr(owner, name)))
        cl.enqueue_copy = self._waiting(cl.enqueue_copy)

    def _waiting(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **keys: Any) -> Any:
            if keys.get("is_blocking", True):
                self._waited_at = self._waited_at or time.process_time()
            return call(*args, **keys)

        return wrapper

    def _launch(self, queue: Any, kernel: Any, size: Any, *args: Any, **keys: Any) -> Any:
        start = time.process_time()
        event = self._enqueue(queue, kernel, size, *args, **keys)
        self._finish(queue)
        host_s, self._waited_at = start - (self._waited_at or start), None
        self.launches.append(((kernel.function_name, int(math.prod(size))), time.process_time() - start, host_s))
        return event

    def take(self) -> dict[str, Any]:
        durations: dict[tuple[str, int], list[float]] = {}
        order: list[list[int]] = []
        for call, took_s, host_s in self.launches:
            durations.setdefault(call, []).append(took_s)
            index = list(durations).index(call)
            if order and order[-1][0] == index and not host_s:
                order[-1][1] += 1
            else:
                order.append([index, 1, round(host_s * 1e6)])
        self.launches = []
        return {"calls": [[*call, round(statistics.median(s) * 1e6)] for call, s in durations.items()], "order": order}


def algorithms() -> Iterator[tuple[str, Program]]:
    from pyopencl import algorithm, array, bitonic_sort, clmath, clrandom

    queue = cl.CommandQueue(cl.create_some_context(interactive=False))
    keys, x = clrandom.rand(queue, 1 << 18, np.int32, a=0, b=1 << 30), clrandom.rand(queue, 1 << 21, np.float32)
    radix = algorithm.RadixSort(queue.context, "int *keys", "keys[i]", ["keys"])
    bitonic = bitonic_sort.BitonicSort(queue.context)
    yield "radix sort", lambda: radix(keys, key_bits=16)[0][0].get()
    yield "bitonic sort", lambda: bitonic(x[: 1 << 16].copy())[0].get()
    yield "scan and filter", lambda: (array.cumsum(x), algorithm.copy_if(keys, "ary[i] % 3 == 0")[1].get())
    yield "array arithmetic", lambda: array.dot(clmath.exp(x) * 2 + clrandom.rand(queue, x.size, x.dtype), x).get()


def imaging() -> Iterator[tuple[str, Program]]:
    from scipy.ndimage import gaussian_filter
    from silx.opencl import backprojection, common, convolution, medfilt, projection, sift
    from silx.opencl import statistics as moments

    del common.ocl.platforms[1:]  # silx confuses platforms that share a name
    image = gaussian_filter(np.random.default_rng(0).random((512, 512), np.float32), 3)
    angles = np.linspace(0, np.pi, 128, False)
    median = medfilt.MedianFilter2D(image.shape, (3, 3))
    blur = convolution.Convolution(image.shape, np.ones(15, np.float32))
    summary = moments.Statistics(template=image)
    yield "filters", lambda: summary(blur(median.medfilt2d(image)))
    forward = projection.Projection((256, 256), angles)
    back = backprojection.Backprojection((128, 256))
    yield "tomography", lambda: back.filtered_backprojection(forward.projection(image[:256, :256].copy()))
    plan = sift.SiftPlan(template=image)
    yield "sift", lambda: plan.keypoints(image)


def main() -> None:
    recorder, applications = Recorder(), FOLDER.parent / "applications"
    recorded: dict[str, dict[str, Any]] = {"applications": {}, "pyopencl": {}, "silx": {}}
    run_application = runpy.run_path(str(applications / "__main__.py"))["main"]
    for name in sorted(path.stem for path in applications.glob("*.cl")):
        sys.argv[1:] = name, "--seconds", "2"
        run_application()
        del recorder.launches[:2]  # they follow the build and the check
        recorded["applications"][name] = recorder.take()
    for group, programs in (("pyopencl", algorithms()), ("silx", imaging())):
        for name, program in programs:
            program()  # builds its kernels
            recorder.take()
            program()
            program()
            recorded[group][name] = recorder.take()
    (FOLDER / "recorded.json").write_text(json.dumps(recorded, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
