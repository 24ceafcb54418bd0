"""The kernels on OpenCL 1.2, through ctypes. What is made here lasts as long as the process."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_ssize_t, c_uint, c_uint64, c_void_p, sizeof

from clfreq.gpu import opencl
from clfreq.selftest.kernels import BLOCK, BUFFER_BYTES, OPENCL_C, WORD_BYTES, DriverError

_LOADER = "libOpenCL.so.1"
_MAX_MEM_ALLOC_SIZE, _DRIVER_VERSION, _DEVICE_VERSION, _DEVICE_PLATFORM = 0x1010, 0x102D, 0x102F, 0x1031
_CONTEXT_PLATFORM, _BUILD_LOG = 0x1084, 0x1183
_READ_WRITE, _COPY_HOST_PTR = 1 << 0, 1 << 5
_BLOCKING = 1
_LONGEST_ANSWER = 1 << 16


def loader() -> ctypes.CDLL | None:
    """One that lists a device: the system's, or else the one in pyopencl's wheel, if that is installed."""
    with contextlib.suppress(OSError):
        if opencl.device_ids(system := ctypes.CDLL(_LOADER)):
            return system
    with contextlib.suppress(ImportError):
        return ctypes.CDLL(importlib.import_module("pyopencl._cl").__file__)
    return None


def _text(answer: bytes) -> str:
    return answer.rstrip(b"\0").decode(errors="replace").strip()


class OpenClQueue:
    def __init__(self, place: int, kernel: str) -> None:
        """``place`` is the device's among those of all platforms."""
        library = loader()
        if not library or place >= len(listed := opencl.device_ids(library)):
            raise DriverError("OpenCL no longer lists the device")
        self._library, self._device = library, c_void_p(listed[place][0])
        self.driver = f"{_text(self._about(_DEVICE_VERSION))}, driver {_text(self._about(_DRIVER_VERSION))}"
        platform = int.from_bytes(self._about(_DEVICE_PLATFORM), sys.byteorder, signed=True)
        properties = (c_ssize_t * 3)(_CONTEXT_PLATFORM, platform, 0)
        context = self._make("clCreateContext", properties, 1, byref(self._device), None, None)
        self._queue = self._make("clCreateCommandQueue", context, self._device, c_uint64(0))
        self._kernel = self._make("clCreateKernel", self._build(context), kernel.encode())

        most_bytes = int.from_bytes(self._about(_MAX_MEM_ALLOC_SIZE), sys.byteorder)
        buffer_bytes, zero = min(BUFFER_BYTES, 1 << most_bytes.bit_length() - 1), c_uint()
        copied = c_uint64(_READ_WRITE | _COPY_HOST_PTR)
        self._launches = self._make("clCreateBuffer", context, copied, c_size_t(sizeof(zero)), byref(zero))
        words = self._make("clCreateBuffer", context, c_uint64(_READ_WRITE), c_size_t(buffer_bytes), None)
        for index, value in enumerate((self._launches, words, c_uint(buffer_bytes // WORD_BYTES - 1))):
            self._call("clSetKernelArg", self._kernel, index, c_size_t(sizeof(value)), byref(value))

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise DriverError(f"{name} failed with error {status}")

    def _make(self, name: str, *arguments: object) -> c_void_p:
        function, status = getattr(self._library, name), c_int()
        function.restype = c_void_p
        made = function(*arguments, byref(status))
        if status.value:
            raise DriverError(f"{name} failed with error {status.value}")
        return c_void_p(made)

    def _ask(self, name: str, *arguments: object) -> bytes:
        answer, size = ctypes.create_string_buffer(_LONGEST_ANSWER), c_size_t()
        self._call(name, *arguments, c_size_t(len(answer)), answer, byref(size))
        return answer.raw[: size.value]

    def _about(self, what: int) -> bytes:
        return self._ask("clGetDeviceInfo", self._device, what)

    def _build(self, context: c_void_p) -> c_void_p:
        program = self._make("clCreateProgramWithSource", context, 1, byref(c_char_p(OPENCL_C.encode())), None)
        try:
            self._call("clBuildProgram", program, 1, byref(self._device), b"", None, None)
        except DriverError as error:
            log = _text(self._ask("clGetProgramBuildInfo", program, self._device, _BUILD_LOG))
            raise DriverError(f"{error}: {log}") from None
        return program

    def launch(self, blocks: int) -> None:
        offset, sizes = None, (byref(c_size_t(blocks * BLOCK)), byref(c_size_t(BLOCK)))
        self._call("clEnqueueNDRangeKernel", self._queue, self._kernel, 1, offset, *sizes, 0, None, None)

    def finish(self) -> None:
        self._call("clFinish", self._queue)

    def counted(self) -> int:
        count = c_uint()
        span = c_size_t(0), c_size_t(sizeof(count))
        self._call("clEnqueueReadBuffer", self._queue, self._launches, _BLOCKING, *span, byref(count), 0, None, None)
        return count.value
