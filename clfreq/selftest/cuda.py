"""The kernels on CUDA's driver, through ctypes. What is made here lasts as long as the process."""

from __future__ import annotations

import contextlib
import ctypes
from ctypes import addressof, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path

from clfreq.gpu import cuda
from clfreq.selftest.kernels import BLOCK, BUFFER_BYTES, PTX, WORD_BYTES, DriverError

_BLOCKING_SYNC = 4  # a wait then leaves the processor to the governor


class CudaQueue:
    def __init__(self, ordinal: int, kernel: str) -> None:
        self._library = ctypes.CDLL(cuda.LIBRARY)
        device, context, module = c_int(), c_void_p(), c_void_p()
        self._function, self._stream = c_void_p(), c_void_p()
        self._call("cuInit", 0)
        self.driver = self._version()
        self._call("cuDeviceGet", byref(device), ordinal)
        self._call("cuCtxCreate_v2", byref(context), _BLOCKING_SYNC, device)
        self._call("cuModuleLoadData", byref(module), PTX.encode())
        self._call("cuModuleGetFunction", byref(self._function), module, kernel.encode())
        self._call("cuStreamCreate", byref(self._stream), 0)

        self._launches, words, zero = c_uint64(), c_uint64(), c_uint()
        self._call("cuMemAlloc_v2", byref(self._launches), c_size_t(ctypes.sizeof(zero)))
        self._call("cuMemAlloc_v2", byref(words), c_size_t(BUFFER_BYTES))
        self._call("cuMemcpyHtoD_v2", self._launches, byref(zero), c_size_t(ctypes.sizeof(zero)))
        self._arguments = self._launches, words, c_uint(BUFFER_BYTES // WORD_BYTES - 1)  # which the pointers need alive
        self._pointers = (c_void_p * len(self._arguments))(*map(addressof, self._arguments))

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            error = c_char_p()
            self._library.cuGetErrorName(status, byref(error))
            raise DriverError(f"{name} failed with {error.value.decode() if error.value else f'error {status}'}")

    def _version(self) -> str:
        number = c_int()
        self._call("cuDriverGetVersion", byref(number))
        version = f"CUDA {number.value // 1000}.{number.value % 1000 // 10}"
        with contextlib.suppress(OSError):
            version += f", driver {Path('/sys/module/nvidia/version').read_text().strip()}"
        return version

    def launch(self, blocks: int) -> None:
        grid, block, shared_bytes = (blocks, 1, 1), (BLOCK, 1, 1), 0
        self._call("cuLaunchKernel", self._function, *grid, *block, shared_bytes, self._stream, self._pointers, None)

    def finish(self) -> None:
        self._call("cuStreamSynchronize", self._stream)

    def counted(self) -> int:
        count = c_uint()
        self._call("cuMemcpyDtoH_v2", byref(count), self._launches, c_size_t(ctypes.sizeof(count)))
        return count.value
