import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clfreq.analysis import ptx
from clfreq.core.errors import InputError

PTX = """
// .entry in_a_comment(
.version 8.0
.target sm_90
.func (.param .b32 out) root(.param .b32 in);
.visible .entry first(.param .u64 .ptr .global .align 4 a)
.maxntid 256, 1, 1
{
    .reg .f32 %f<4>;
    ld.param.u64 %rd1, [a];
    .loc 1 7 3
    ld.global.nc.v4.f32 {%f1, %f2, %f3, %f4}, [%rd1];
$L__loop:
    @!%p1 fma.rn.f64 %fd1, %fd1, %fd2, %fd3;
    and.pred %p1, %p2, %p3;
    { mad.lo.cc.u32 %r1, %r2, %r3, %r4; }
    shl.b32 %r1, %r1, 2;
    st.shared::cta.f32 [%rd2], %f1;
    st.local.f32 [%rd3], %f1;
    call.uni (result), root, (argument);
    call.uni (result), root, (argument);
    ret;
}
.func (.param .b32 out) root(.param .b32 in)
{
    sqrt.rn.f32 %f1, %f1;
}
.entry second() { atom.global.add.u32 %r2, [%rd1], %r1; div.rn.f32 %f1, %f1, %f2; }
"""


def test_instructions_are_counted_with_their_callees():
    first, second = ptx.count_kernels(PTX)
    assert (first.name, first.fp64, second.name) == ("first", 2, "second")
    assert {name: count for name, count in first.counts.items() if count} == {
        **{"gl_access": 4, "loc_access": 1, "float_mul": 1, "float_add": 1},
        **{"int_mul": 1, "int_add": 1, "int_bw": 1, "sf": 2},
    }
    assert {name for name, count in second.counts.items() if count} == {"gl_access", "float_div"}


@settings(max_examples=150, derandomize=True)
@given(st.integers(0, len(PTX)), st.integers(0, 200))
def test_damaged_ptx_gives_shares_or_a_refusal(start, length):
    try:
        kernels = ptx.count_kernels(PTX[:start] + PTX[start + length :])
    except InputError:
        return
    assert all(sum(kernel.shares.values()) == pytest.approx(1) for kernel in kernels)
