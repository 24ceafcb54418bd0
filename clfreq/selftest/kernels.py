"""The self-test's two kernels, in OpenCL C and in PTX.

Both take a counter of launches, a buffer of 16-byte words, and a mask that keeps an index inside it. So a launch may
have any number of blocks, and that number alone sets its length. The buffer needs no first values.
"""

from __future__ import annotations

from typing import Protocol

STREAM, SPIN = "stream", "spin"
BOUND_BY = {STREAM: "memory-bound", SPIN: "compute-bound"}
BLOCK = 256  # threads; `stream` counts on it
WORD_BYTES = 16
BUFFER_BYTES = 512 << 20  # a power of two, and twice the largest cache of any GPU


class DriverError(Exception):
    """A call into OpenCL or CUDA has failed."""


class Queue(Protocol):
    """One kernel, ready to run on one device. Any call may raise DriverError."""

    driver: str  # its name and version

    def launch(self, blocks: int) -> None: ...

    def finish(self) -> None: ...

    def counted(self) -> int:
        """The launches that have run, by the kernel's own count."""


# `stream` has four loads under way in each thread, so that it fills the memory's bus at low core clocks too.
# `spin` iterates four chaotic maps, whose values neither overflow nor settle.
OPENCL_C = """
kernel void stream(global uint *launches, global uint4 *words, uint mask) {
    uint first = ((uint)get_group_id(0) * 1024 + (uint)get_local_id(0)) & mask;
    global uint4 *own = words + first;
    uint4 a = own[0], b = own[256], c = own[512], d = own[768];
    uint step = first * 2654435761u;
    own[0] = a + step;
    own[256] = b + step;
    own[512] = c + step;
    own[768] = d + step;
    if (get_global_id(0) == 0) *launches += 1;
}

kernel void spin(global uint *launches, global float *words, uint mask) {
    uint place = (uint)get_global_id(0);
    float a = (place & 1023) * 0x1p-10f, b = a * 0.75f, c = a * 0.5f, d = a * 0.25f;
    for (int i = 0; i < 1024; i++) {
        a = a * a - 1.875f;
        b = b * b - 1.875f;
        c = c * c - 1.875f;
        d = d * d - 1.875f;
    }
    words[place & mask] = (a + b) + (c + d);
    if (place == 0) *launches += 1;
}
"""

# The driver compiles this for any GPU from Maxwell on.
PTX = """
.version 6.0
.target sm_50
.address_size 64

.visible .entry stream(.param .u64 launches, .param .u64 words, .param .u32 mask)
{
    .reg .pred %is_other;
    .reg .b32 %block, %thread, %first, %mask, %step, %either, %count, %a<4>, %b<4>, %c<4>, %d<4>;
    .reg .b64 %own, %offset, %counter;

    mov.u32 %block, %ctaid.x;
    mov.u32 %thread, %tid.x;
    ld.param.u32 %mask, [mask];
    mad.lo.u32 %first, %block, 1024, %thread;
    and.b32 %first, %first, %mask;
    ld.param.u64 %own, [words];
    cvta.to.global.u64 %own, %own;
    mul.wide.u32 %offset, %first, 16;
    add.s64 %own, %own, %offset;

    ld.global.v4.u32 {%a0, %a1, %a2, %a3}, [%own];
    ld.global.v4.u32 {%b0, %b1, %b2, %b3}, [%own+4096];
    ld.global.v4.u32 {%c0, %c1, %c2, %c3}, [%own+8192];
    ld.global.v4.u32 {%d0, %d1, %d2, %d3}, [%own+12288];
    mul.lo.u32 %step, %first, 0x9E3779B1;
    add.u32 %a0, %a0, %step; add.u32 %a1, %a1, %step; add.u32 %a2, %a2, %step; add.u32 %a3, %a3, %step;
    add.u32 %b0, %b0, %step; add.u32 %b1, %b1, %step; add.u32 %b2, %b2, %step; add.u32 %b3, %b3, %step;
    add.u32 %c0, %c0, %step; add.u32 %c1, %c1, %step; add.u32 %c2, %c2, %step; add.u32 %c3, %c3, %step;
    add.u32 %d0, %d0, %step; add.u32 %d1, %d1, %step; add.u32 %d2, %d2, %step; add.u32 %d3, %d3, %step;
    st.global.v4.u32 [%own], {%a0, %a1, %a2, %a3};
    st.global.v4.u32 [%own+4096], {%b0, %b1, %b2, %b3};
    st.global.v4.u32 [%own+8192], {%c0, %c1, %c2, %c3};
    st.global.v4.u32 [%own+12288], {%d0, %d1, %d2, %d3};

    or.b32 %either, %block, %thread;
    setp.ne.u32 %is_other, %either, 0;
    @%is_other bra STREAM_END;
    ld.param.u64 %counter, [launches];
    cvta.to.global.u64 %counter, %counter;
    ld.global.u32 %count, [%counter];
    add.u32 %count, %count, 1;
    st.global.u32 [%counter], %count;
STREAM_END:
    ret;
}

.visible .entry spin(.param .u64 launches, .param .u64 words, .param .u32 mask)
{
    .reg .pred %is_other, %goes_on;
    .reg .b32 %block, %thread, %place, %index, %mask, %round, %count;
    .reg .f32 %a, %b, %c, %d;
    .reg .b64 %own, %offset, %counter;

    mov.u32 %block, %ctaid.x;
    mov.u32 %thread, %tid.x;
    mad.lo.u32 %place, %block, 256, %thread;
    and.b32 %index, %place, 1023;
    cvt.rn.f32.u32 %a, %index;
    mul.f32 %a, %a, 0f3A800000;  // 1/1024
    mul.f32 %b, %a, 0f3F400000;  // 0.75
    mul.f32 %c, %a, 0f3F000000;  // 0.5
    mul.f32 %d, %a, 0f3E800000;  // 0.25

    mov.u32 %round, 0;
SPIN_AGAIN:
    fma.rn.f32 %a, %a, %a, 0fBFF00000;  // -1.875
    fma.rn.f32 %b, %b, %b, 0fBFF00000;
    fma.rn.f32 %c, %c, %c, 0fBFF00000;
    fma.rn.f32 %d, %d, %d, 0fBFF00000;
    add.u32 %round, %round, 1;
    setp.lt.u32 %goes_on, %round, 1024;
    @%goes_on bra SPIN_AGAIN;

    add.f32 %a, %a, %b;
    add.f32 %c, %c, %d;
    add.f32 %a, %a, %c;
    ld.param.u32 %mask, [mask];
    and.b32 %index, %place, %mask;
    ld.param.u64 %own, [words];
    cvta.to.global.u64 %own, %own;
    mul.wide.u32 %offset, %index, 4;
    add.s64 %own, %own, %offset;
    st.global.f32 [%own], %a;

    setp.ne.u32 %is_other, %place, 0;
    @%is_other bra SPIN_END;
    ld.param.u64 %counter, [launches];
    cvta.to.global.u64 %counter, %counter;
    ld.global.u32 %count, [%counter];
    add.u32 %count, %count, 1;
    st.global.u32 [%counter], %count;
SPIN_END:
    ret;
}
"""
