"""The self-test's application: a process that lists an API's devices, or repeats a kernel on one.

Its argument is an order, and it answers in lines on standard output; both are JSON. While it repeats a kernel, each
byte on standard input asks for a ``Lap``. It ends with that input, and so with the self-test, however that ends.
"""

from __future__ import annotations

import os
import select
import sys
import time
from collections.abc import Iterator

import msgspec

from clfreq.gpu import Device, cuda, opencl
from clfreq.selftest.cuda import CudaQueue
from clfreq.selftest.kernels import DriverError, Queue
from clfreq.selftest.opencl import OpenClQueue, loader

LAUNCH_S = 0.01  # at stock
BATCH = 5  # launches between two waits, so that the host's delays hardly count
FEWEST_BLOCKS, MOST_BLOCKS = 4, 1 << 22  # the kernels' indices have 32 bits


class ListDevices(msgspec.Struct, frozen=True, tag=True):
    """Answered by ``Devices``."""

    api: str


class Repeat(msgspec.Struct, frozen=True, tag=True):
    """Answered by ``Started``, a ``Lap`` for each request, and a last one."""

    api: str
    place: int  # in ``Devices``
    kernel: str
    blocks: int | None  # None finds how many last for LAUNCH_S


class Devices(msgspec.Struct, frozen=True):
    devices: tuple[Device, ...] = ()
    is_under_mps: bool = False


class Started(msgspec.Struct, frozen=True):
    pid: int
    driver: str
    blocks: int


class Lap(msgspec.Struct, frozen=True):
    """At a moment when every launch had finished."""

    at_s: float  # on the monotonic clock
    launches: int
    counted: int  # by the kernel


def _devices(api: str) -> Devices:
    if api == "opencl":
        return Devices(tuple(opencl.devices(library))) if (library := loader()) else Devices()
    if not (driver := cuda.driver()):
        return Devices()
    if driver.error:
        raise DriverError(f"the driver for CUDA {driver.version} does not start: {driver.error}")
    return Devices(driver.devices, driver.is_under_mps)


class _Launcher:
    def __init__(self, queue: Queue) -> None:
        self._queue, self._launches = queue, 0

    def run(self, blocks: int, count: int) -> float:
        """Returns the seconds that they took."""
        began_s = time.monotonic()
        for _ in range(count):
            self._queue.launch(blocks)
        self._queue.finish()
        self._launches += count
        return time.monotonic() - began_s

    def find_blocks(self) -> int:
        blocks = FEWEST_BLOCKS
        while True:
            took_s = min(self.run(blocks, 1) for _ in range(3))  # the first may compile, or fault pages in
            if took_s >= LAUNCH_S / 2 or blocks >= MOST_BLOCKS:
                return min(max(round(blocks * LAUNCH_S / took_s), FEWEST_BLOCKS), MOST_BLOCKS)
            blocks *= 4

    def lap(self) -> Lap:
        return Lap(time.monotonic(), self._launches, self._queue.counted())


def _repeat(order: Repeat) -> Iterator[Started | Lap]:
    queue = (CudaQueue if order.api == "cuda" else OpenClQueue)(order.place, order.kernel)
    launcher = _Launcher(queue)
    blocks = order.blocks or launcher.find_blocks()
    launcher.run(blocks, 1)
    yield Started(os.getpid(), queue.driver, blocks)
    while True:
        launcher.run(blocks, BATCH)
        if select.select([sys.stdin], [], [], 0)[0]:
            yield launcher.lap()
            if not os.read(sys.stdin.fileno(), 1):
                return


def main() -> None:
    order = msgspec.json.decode(sys.argv[1], type=ListDevices | Repeat)
    answers = os.dup(1)
    os.dup2(2, 1)  # drivers print there too
    try:
        for answer in _repeat(order) if isinstance(order, Repeat) else [_devices(order.api)]:
            os.write(answers, msgspec.json.encode(answer) + b"\n")
    except DriverError as error:
        sys.exit(" ".join(str(error).split()))
