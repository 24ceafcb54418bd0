"""CUDA's driver through ctypes, for the tests' programs. Handles are plain numbers."""

import ctypes
import threading
from ctypes import byref, c_float, c_int, c_uint, c_uint64, c_void_p
from pathlib import Path

PTX = Path(__file__).with_name("cuda_kernels.ptx")
LEGACY, PER_THREAD = 1, 2
NON_BLOCKING = 1
GLOBAL, THREAD_LOCAL, RELAXED = 0, 1, 2

library = ctypes.CDLL("libcuda.so.1")


def status(name, *arguments):
    """``name`` is a symbol without its ``cu``, or an address."""
    function = ctypes.CFUNCTYPE(c_int)(name) if isinstance(name, int) else getattr(library, f"cu{name}")
    return function(*(c_uint64(one) if isinstance(one, int) else one for one in arguments))


def call(name, *arguments):
    if error := status(name, *arguments):
        raise RuntimeError(f"cu{name} gave {error}")


def get(name, *arguments, kind=c_uint64):
    """For a function that answers through its first parameter."""
    call(name, byref(answer := kind()), *arguments)
    return answer.value


def look_up(name, version, flags=0):
    """The address, and why there is none."""
    call("GetProcAddress_v2", f"cu{name}".encode(), byref(found := c_void_p()), version, flags, byref(why := c_int()))
    return found.value, why.value


def in_thread(work):
    """Runs it to its end in another thread, with this one's context."""
    context, results = get("CtxGetCurrent"), []
    thread = threading.Thread(target=lambda: (call("CtxSetCurrent", context), results.append(work())))
    thread.start()
    thread.join()
    return results[0]


def new_stream(flags=NON_BLOCKING):
    return get("StreamCreate", flags)


def record(stream=0, flags=0):
    call("EventRecord", event := get("EventCreate", flags), stream)
    return event


def elapsed_ms(start, end):
    call("EventSynchronize", end)
    return get("EventElapsedTime", start, end, kind=c_float)


def end_capture(stream):
    """The status, and the graph."""
    return status("StreamEndCapture", stream, byref(graph := c_uint64())), graph.value


def parameters(counter):
    values = c_uint64(counter), c_uint(1000)
    return (ctypes.POINTER(c_uint64) * 2)(*(ctypes.cast(ctypes.pointer(v), ctypes.POINTER(c_uint64)) for v in values))


class Context:
    """Made current, with the tests' kernels and a counter of those that have run."""

    def __init__(self, device=0, is_primary=True):
        call("Init", 0)
        self.handle = get("DevicePrimaryCtxRetain", device) if is_primary else get("CtxCreate_v2", 0, device)
        self.enter()
        self.module = get("ModuleLoadData", PTX.read_bytes())
        self.counter = get("MemAlloc_v2", 16)
        self.parameters = parameters(self.counter)

    def enter(self):
        call("CtxSetCurrent", self.handle)

    def function(self, name):
        return get("ModuleGetFunction", self.module, name.encode())

    def try_launch(self, kernel, blocks=100, stream=0):
        """``kernel`` is a name or a handle."""
        function = self.function(kernel) if isinstance(kernel, str) else kernel
        return status("LaunchKernel", function, blocks, 1, 1, 32, 1, 1, 0, stream, self.parameters, None)

    def launch(self, kernel, blocks=100, stream=0, times=1):
        for _ in range(times):
            if error := self.try_launch(kernel, blocks, stream):
                raise RuntimeError(f"the launch gave {error}")

    def capture(self, *kernels, blocks=100):
        call("StreamBeginCapture_v2", stream := new_stream(), GLOBAL)
        for kernel in kernels:
            self.launch(kernel, blocks, stream)
        error, graph = end_capture(stream)
        assert not error, error
        return graph

    def ran(self):
        call("CtxSynchronize")
        return get("MemcpyDtoH_v2", self.counter, 4, kind=c_uint)
