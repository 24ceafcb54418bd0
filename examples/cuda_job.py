"""A CUDA program through the driver's API, which knows nothing of clfreq: steps of short kernels, eager and as a graph.

It is written for the simulated driver, on which a launch takes a microsecond for each block.
"""

import ctypes
from ctypes import byref, c_uint, c_void_p

STEPS, LAUNCHES_PER_STEP, BLOCKS = 30, 200, 250
PTX = b"""
.version 7.0
.target sm_70
.address_size 64
.visible .entry update(.param .u64 counter)
{
    .reg .b64 %rd<2>;
    .reg .b32 %r<3>;
    ld.param.u64 %rd1, [counter];
    ld.global.u32 %r1, [%rd1];
    add.s32 %r2, %r1, 1;
    st.global.u32 [%rd1], %r2;
    ret;
}
"""

driver = ctypes.CDLL("libcuda.so.1")


def call(name: str, *arguments: object) -> None:
    if status := getattr(driver, name)(*arguments):
        raise SystemExit(f"{name} failed with error {status}")


def make(name: str, *arguments: object) -> c_void_p:
    call(name, byref(made := c_void_p()), *arguments)
    return made


call("cuInit", 0)
call("cuCtxSetCurrent", make("cuDevicePrimaryCtxRetain", 0))
update = make("cuModuleGetFunction", make("cuModuleLoadData", PTX), b"update")
stream, counter = make("cuStreamCreate", 0), make("cuMemAlloc_v2", ctypes.c_size_t(4))
parameters = (c_void_p * 1)(ctypes.addressof(counter))


def step() -> None:
    for _ in range(LAUNCHES_PER_STEP):
        call("cuLaunchKernel", update, BLOCKS, 1, 1, 128, 1, 1, 0, stream, parameters, None)


for _ in range(STEPS):
    step()

call("cuStreamBeginCapture_v2", stream, 0)
step()
call("cuStreamEndCapture", stream, byref(graph := c_void_p()))
executable = make("cuGraphInstantiateWithFlags", graph, ctypes.c_uint64(0))
for _ in range(STEPS):
    call("cuGraphLaunch", executable, stream)

call("cuMemcpyDtoH_v2", byref(ran := c_uint()), counter, ctypes.c_size_t(4))
print(f"{ran.value} kernels ran, of {2 * STEPS * LAUNCHES_PER_STEP}")
