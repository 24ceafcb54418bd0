import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT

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


def counted(kernel):
    return {name: count for name, count in kernel.counts.items() if count}


def test_nvccs_ptx():
    kernels = ptx.count_kernels((ROOT / "tests/samples/cuda/kernels.ptx").read_text())
    assert {kernel.name: counted(kernel) for kernel in kernels} == {
        "pairs": {"gl_access": 4, "float_mul": 2, "float_add": 2},
        "staged": {"gl_access": 8, "loc_access": 8, "int_add": 5, "int_mul": 1, "int_bw": 2},
        "tiles": {"gl_access": 24, "float_mul": 128, "float_add": 128, "int_add": 1},
        "_ZN4demo5scaleIfLi4EEEvPT_S1_": {"gl_access": 2, "float_mul": 1, "int_add": 1, "int_mul": 1},
        "_ZN4demo5rootsEPd": {"gl_access": 2, "sf": 1, "int_add": 1, "int_mul": 1},
    }
    assert [kernel.fp64 for kernel in kernels] == [0, 0, 0, 0, 1]


@pytest.mark.parametrize(
    ("instruction", "counts"),
    [
        ("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32", {"float_mul": 64, "float_add": 64}),
        ("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32", {"int_mul": 128, "int_add": 128}),
        ("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16", {"float_mul": 1024, "float_add": 1024}),
        ("tcgen05.mma.cta_group::1.kind::f16", {"float_mul": 2048, "float_add": 2048}),
        ("tcgen05.mma.cta_group::1.kind::i8", {"int_mul": 2048, "int_add": 2048}),
        ("wgmma.wait_group.sync.aligned", {}),
        ("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16", {"loc_access": 4}),
        ("cp.async.ca.shared.global", {"gl_access": 1, "loc_access": 1}),
        ("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group", {"gl_access": 32, "loc_access": 32}),
        ("cp.async.mbarrier.arrive.noinc.shared.b64", {}),
        ("@%p1 ld.global.L1::evict_last.v2.b32", {"gl_access": 2}),
        ("ex2.approx.ftz.bf16x2", {"sf": 2}),
        ("dp4a.s32.s32", {"int_mul": 4, "int_add": 4}),
        ("/* add.f32 a; */ add.f16", {"float_add": 1}),
    ],
)
def test_instructions_of_newer_gpus(instruction, counts):
    (kernel,) = ptx.count_kernels(f".entry k() {{ {instruction} {{%r1, %r2}}, [%rd1]; }}")
    assert counted(kernel) == counts


@settings(max_examples=150, derandomize=True)
@given(st.integers(0, len(PTX)), st.integers(0, 200))
def test_damaged_ptx_gives_shares_or_a_refusal(start, length):
    try:
        kernels = ptx.count_kernels(PTX[:start] + PTX[start + length :])
    except InputError:
        return
    assert all(sum(kernel.shares.values()) == pytest.approx(1) for kernel in kernels)
