"""Keeps an OpenCL device busy with one kernel, so that a counter read meanwhile sees that kernel alone."""

from __future__ import annotations

import contextlib
import ctypes
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from clfreq import gpu
from clfreq.core.errors import InputError
from clfreq.gpu import Device
from clfreq.training.cases import Case, Launch, Local

try:
    import pyopencl as cl
except ImportError:
    raise InputError("measuring needs pyopencl: pip install pyopencl") from None

BATCH_MS, BATCHES_AHEAD, MAX_BATCH = 10, 3, 256
POLL_S = 0.001


def devices() -> list[Any]:
    found: list[Any] = []
    with contextlib.suppress(cl.Error):
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):
                found += platform.get_devices()
    return found


def identify(device: Any) -> Device:
    loader = ctypes.CDLL(cl._cl.__file__)  # look-ups fall through to the loader that pyopencl is linked to
    return gpu.identify(loader, device.int_ptr, device.platform.get_devices().index(device))


class Repeater:
    """Launches in batches, a few ahead of the device. Times are the device's own, gaps between launches included."""

    def __init__(self, launch: Callable[[], Any], flush: Callable[[], None]) -> None:
        self._launch, self._flush = launch, flush
        self._ahead: deque[tuple[Any, int]] = deque()
        launch().wait()  # the first may compile
        event = launch()
        event.wait()
        self._batch = min(MAX_BATCH, max(1, int(BATCH_MS * 1e6 / max(1, event.profile.end - event.profile.start))))
        self.launches, self._end_ns = 0, event.profile.end
        self._mark = self.launches, self._end_ns

    def feed(self) -> None:
        """Call this every few milliseconds."""
        while self._ahead and self._ahead[0][0].command_execution_status <= cl.command_execution_status.COMPLETE:
            event, count = self._ahead.popleft()
            self.launches, self._end_ns = self.launches + count, event.profile.end
        while len(self._ahead) < BATCHES_AHEAD:
            self._ahead.append(([self._launch() for _ in range(self._batch)][-1], self._batch))
            self._flush()

    def run(self, seconds: float) -> None:
        """For so long, and until a further launch has finished."""
        end, before = time.monotonic() + seconds, self.launches
        self.feed()
        while time.monotonic() < end or self.launches == before:
            time.sleep(POLL_S)
            self.feed()

    def lap_ms(self) -> float | None:
        """The mean time of the launches that have finished since the last lap."""
        (launches, end_ns), self._mark = self._mark, (self.launches, self._end_ns)
        return (self._end_ns - end_ns) / (self.launches - launches) / 1e6 if self.launches > launches else None


class Bench:
    def __init__(self, device: Any) -> None:
        self._context = cl.Context([device])
        self.queue = cl.CommandQueue(self._context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        self._programs: dict[tuple[str, str], Any] = {}
        self._buffers: dict[int, tuple[Any, Any]] = {}  # the last case's arrays and their copies

    def _program(self, case: Case) -> Any:
        if (key := (case.source, case.options)) not in self._programs:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", cl.CompilerWarning)
                self._programs[key] = cl.Program(self._context, case.source).build(case.options)
        return self._programs[key]

    def buffer(self, array: Any) -> Any:
        """The copy of an array on the device."""
        if id(array) not in self._buffers:
            flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
            self._buffers[id(array)] = array, cl.Buffer(self._context, flags, hostbuf=np.ascontiguousarray(array))
        return self._buffers[id(array)][1]

    @contextlib.contextmanager
    def repeating(self, case: Case, launch: Launch) -> Iterator[Repeater]:
        """Raises InputError where the device cannot build or run the case."""
        self._buffers = {id(a): self._buffers[id(a)] for a in launch.arguments if id(a) in self._buffers}
        sizes = tuple(launch.global_size), tuple(launch.local_size or ()) or None
        try:
            kernel = cl.Kernel(self._program(case), case.kernel)
            for index, value in enumerate(launch.arguments):
                if isinstance(value, Local):
                    value = cl.LocalMemory(value.nbytes)
                kernel.set_arg(index, self.buffer(value) if isinstance(value, np.ndarray) else value)
            if not sizes[1]:
                required = cl.kernel_work_group_info.COMPILE_WORK_GROUP_SIZE
                listed: Any = kernel.get_work_group_info(required, self.queue.device)
                local = tuple(listed[: len(sizes[0])])
                sizes = sizes[0], local if all(local) else None
            try:
                yield Repeater(lambda: cl.enqueue_nd_range_kernel(self.queue, kernel, *sizes), self.queue.flush)
            finally:
                self.queue.finish()
        except cl.Error as error:
            raise InputError(f"{case.name} does not run on {self.queue.device.name}: {str(error)[:300]}") from None
