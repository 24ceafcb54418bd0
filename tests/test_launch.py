import contextlib
import dataclasses
import math
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clfreq.analysis import Analyser, Unit
from clfreq.analysis.launch import describe, describe_live, guessed_bounds, guessed_bounds_live
from clfreq.core.errors import InputError
from clfreq.gpu import catalog
from clfreq.model import roofline
from clfreq.model.evidence import Work

# Each has one sine in its innermost body. The mean number of sines, with n = 1000 and 4096 work-items:
LOOPS = {
    "counted": ("for (int k = 0; k < n; k++) BODY", 1000),
    "inclusive": ("for (int k = 1; k <= n; k += 3) BODY", 334),
    "down": ("for (int k = n; k > 0; k -= 2) BODY", 500),
    "down_unsigned": ("for (uint k = n; k--;) BODY", 1000),
    "constant": ("for (int k = 0; k < 37; k++) BODY", 37),
    "nested": ("for (int j = 0; j < n; j++) for (int k = 0; k < n / 10; k++) BODY", 100_000),
    "triangular": ("for (int j = 0; j < n; j++) for (int k = 0; k < j; k++) BODY", 499_500),
    "up_to_id": ("for (int k = 0; k < i; k++) BODY", 2047.5),
    "chunk": ("for (int k = i * n; k < (i + 1) * n; k++) BODY", 1000),
    "grid_stride": ("for (size_t k = i; k < n * 100; k += get_global_size(0)) BODY", 100_000 / 4096),
    "halving": ("for (int k = n; k > 0; k >>= 1) BODY", 10),
    "dividing": ("for (int k = n; k > 1; k /= 10) BODY", 3),
    "doubling": ("for (int k = 1; k < n; k *= 2) BODY", 10),
    "tree": ("for (int k = get_local_size(0) / 2; k; k /= 2) if (get_local_id(0) < k) BODY", 1),
    "pointer": ("for (global float *p = a; p < a + n; p += 4) x = sin(x + *p);", 250),
    "floating": ("for (float t = 0; t < n; t += 0.5f) BODY", 2000),
    "window": ("for (int k = max(i - n, 0); k < min(i + 1, 5 * n); k++) BODY", 878.8),
    "guarded": ("if (i >= n) return; BODY", 1000 / 4096),
    "range_check": ("if (i > 99 && i < 1124) BODY", 0.25),
    "skipped": ("if (n < 10) for (int k = 0; k < 99; k++) BODY", 0),
    "first_of_group": ("if (get_local_id(0) == 0) for (int k = 0; k < n; k++) BODY", 1000 / 256),
    "switched": ("switch (n) { case 1: x = 1 / x; break; case 1000: BODY break; case 7: a[1] = 0; }", 1),
    "early_exit": ("for (int k = 0; k < n && x < 4; k++) BODY", 500),  # entered half of the time
    "breaking": ("for (int k = 0; k < n; k++) { BODY if (x > 4) break; }", 1000),
    "one_after_another": ("for (int k = 0; k < n; k++) x *= x; for (int k = 0; k < 2 * n; k++) BODY", 2000),
    "data_bound": ("do BODY while (x < 0.5f);", 16),
    "data_guard": ("if (x > 0) { BODY a[0] = 1; }", 0.5),
}
# The bytes that reach DRAM for each of 1024 × 1024 work-items, with n = 1024.
ACCESSES = {
    "stream": ("c[i] = a[i] + b[i];", 12),
    "in_place": ("c[i] *= 2;", 8),
    "vectors": ("vstore4(vload4(i, a), i, c);", 32),
    "broadcast": ("c[i] = a[0] + b[x];", 4),
    "strided": ("c[i] = a[i * 64];", 36),
    "planes": ("float s = 0; for (int k = 0; k < 8; k++) s += a[k * n * n + i]; c[i] = s;", 36),
    "stencil": ("c[i] = a[i] + a[i - 1] + a[i + 1] + a[i - n] + a[i + n];", 8),
    "multiply": ("float s = 0; for (int k = 0; k < n; k++) s += a[y * n + k] * b[k * n + x]; c[i] = s;", 12),
    "convolve": (
        "float s = 0; for (int v = 0; v < 9; v++) for (int u = 0; u < 9; u++)"
        "s += a[clamp(y + v - 4, 0, n - 1) * n + clamp(x + u - 4, 0, n - 1)] * b[v * 9 + u]; c[i] = s;",
        8,
    ),
    "table": ("c[i] = b[as_int(a[i]) & 255];", 8),
    "gather": ("c[i] = b[as_int(a[i])];", 12),
    "half_guarded": ("if (y < n / 2) c[i] = a[i];", 4),
    "passes": (
        "float s = 0; for (int p = 0; p < 5; p++) for (int k = 0; k < n; k++) s += s * a[(long)k * n * n + i];"
        "c[i] = s;",
        5 * 4096,
    ),
}
# Guards of a loop of n = 100 sines, and how many of 1024 × 1024 work-items pass them. A work-group is 16 × 16.
FEW = {
    "first": ("x == 0 && y == 0", 1),
    "flat_first": ("y * get_global_size(0) + x == 0", 1),
    "last": ("x == get_global_size(0) - 1 && y == get_global_size(1) - 1", 1),
    "named": ("x == n && y == 700", 1),
    "corner": ("x < 3 && y < 5", 15),
    "range": ("x >= 500 && x < 502 && y > 1020", 6),
    "row": ("y == 0", 1024),
    "borders": ("x == 0 || y == 0 || x == 1023 || y == 1023", 4092),
    "first_group": ("get_group_id(0) == 0 && get_group_id(1) == 0", 256),
    "leader": ("get_local_id(0) + get_group_id(0) * get_local_size(0) == 40 && y == 0", 1),
    "every_512th": ("get_global_id(0) % 512 == 0 && y == 9", 2),
    "divided": ("x / n == 3 && y >> 1 == 9", 200),
    "nobody": ("x == 2000", 0),
}
# Bounds of a loop of sines, as members of arguments, and the name of the one that is 200.
MEMBERS = {
    "plain": ("p.steps", "p.steps"),
    "narrow": ("p.inner.small", "p.inner.small"),
    "lane": ("p.inner.size.z", "p.inner.size.z"),
    "element": ("p.table[1][2]", "p.table[1][2]"),
    "of_element": ("p.more[1].small", "p.more[1].small"),
    "of_union": ("p.whole", "p.whole"),
    "passed_on": ("steps_of(p)", "p.steps"),
    "copied": ("(p.table[0][i & 1] = x, a[1] = p.table[0][i % 3], p.steps)", "p.steps"),
    "vector": ("v.y", "v.y"),
}
OTHERS = """
struct Inner { uchar small; int3 size; };
typedef struct {
    float gain; int width, steps; struct Inner inner, more[2]; long table[2][3]; union { int whole; float real; };
} Parameters;
int steps_of(Parameters p) { return p.steps; }
kernel void summed(global const float *a, global float *sum, int n) {
    if (get_global_id(0) != 0) return;
    float s = 0;
    for (int k = 0; k < n; k++) s += a[k];
    *sum = s;
}
kernel void bounded(global float *a, Parameters p, global int *ends) {
    int i = get_global_id(0);
    if (i >= p.width) return;
    for (int k = 0; k < p.steps; k++) a[i] = sin(a[i]);
    if (p.whole == 1) for (int k = 0; k < ends[i]; k++) a[i] = cos(a[i]);
}
typedef struct { char tag; double scale; int rounds; } Options;
kernel void by_value(global double *a, Options options, int2 size, uchar more) {
    double x = a[0];
    for (int k = 0; k < options.rounds * size.y + more; k++) x = x * x + sqrt(x);
    a[0] = x;
}
kernel void native(global float *a) { a[0] = native_sin(a[1]); }
kernel void precise(global float *a) { a[0] = sin(a[1]); }
kernel void quotient(global int *a) { a[0] = a[1] / a[2]; }
kernel void tangled(global int *a, int n) {
    int k = a[0];
    if (k) goto inside;
    while (k < n) { a[k] = k; inside: k += a[k + 1]; }
}
kernel void picture(read_only image2d_t from, write_only image2d_t to, sampler_t how) {
    int2 at = (int2)(get_global_id(0), get_global_id(1));
    write_imagef(to, at, read_imagef(from, how, at) + read_imagef(from, how, at + 1));
}
"""


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    source = "#define BODY x = sin(x);\n" + OTHERS
    for name, (text, _) in LOOPS.items():
        source += f"""kernel void {name}_(global float *a, int n) {{
            int i = get_global_id(0); float x = a[i]; {text} a[i] = x; }}\n"""
    for name, (text, _) in ACCESSES.items():
        source += f"""kernel void {name}_(global const float *a, global const float *b, global float *c, int n) {{
            int x = get_global_id(0), y = get_global_id(1), i = y * n + x; {text} }}\n"""
    for name, (guard, _) in FEW.items():
        source += f"""kernel void {name}_(global float *a, int n) {{
            int x = get_global_id(0), y = get_global_id(1);
            if ({guard}) for (int k = 0; k < n; k++) a[x] = sin(a[x]); }}\n"""
    for name, (bound, _) in MEMBERS.items():
        source += f"""kernel void {name}_(global float *a, Parameters p, int2 v) {{
            int i = get_global_id(0); float x = a[i]; int n = {bound};
            for (int k = 0; k < n; k++) BODY a[i] = x; }}\n"""
    source += "kernel void branchy(global float *a, int n) { int i = get_global_id(0);"
    source += "".join(f"if (i % {k} < n) for (int k = 0; k < n + {k}; k++) a[i * {k} + k] += 1;" for k in range(2, 99))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CLFREQ_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        with contextlib.closing(Analyser()) as analyser:
            return {kernel.name.rstrip("_"): kernel for kernel in analyser.analyse([Unit(source + "}")]).kernels}


@pytest.mark.parametrize("name", LOOPS)
def test_trip_counts_and_guards(kernels, name):
    work = describe(kernels[name], [4096], {"n": 1000}).work
    assert work["sf_ops"] / 4096 == pytest.approx(LOOPS[name][1], rel=0.15 if name == "tree" else 0.03)


@pytest.mark.parametrize("name", ACCESSES)
def test_dram_bytes_allow_for_reuse(kernels, name):
    work = describe(kernels[name], [1024, 1024], {"n": 1024}).work
    assert work["dram_bytes"] / 1024**2 == pytest.approx(ACCESSES[name][1], rel=0.05)


@pytest.mark.parametrize("name", FEW)
def test_the_work_of_a_few_work_items_is_found(kernels, name):
    work = describe(kernels[name], [1024, 1024], {"n": 100}).work
    assert work["fp32_ops"] == pytest.approx(
        100 * FEW[name][1] * describe(kernels["precise"], [1], {}).work["fp32_ops"]
    )


@pytest.mark.parametrize("size", [1, 1000, 1024, 1 << 24])
def test_one_work_item_reads_all(kernels, size):
    work = describe(kernels["summed"], [size], {"n": 10**8}).work
    assert (work["fp32_ops"], work["dram_bytes"]) == pytest.approx((1e8, 4e8), rel=0.01)
    assert 1 <= round(work["parallel_items"], 6) < 1.2
    assert not roofline.memory_bound(Work(**work), catalog.named("v100-sxm2"))


def test_the_first_of_a_large_work_group_is_found(kernels):
    work = describe_live(kernels["first_of_group"], [4096], [1024], {1: struct.pack("i", 1000)}, {}).work
    assert work["sf_ops"] == pytest.approx(4000)


@pytest.mark.parametrize("name", MEMBERS)
def test_members_are_given_by_name(kernels, name):
    member = MEMBERS[name][1]
    assert describe(kernels[name], [64], {member: 200}).work["sf_ops"] == 64 * 200
    assert guessed_bounds(kernels[name], [64], {}) == {member: 16}


def test_an_unsigned_member_is_read_as_one(kernels):
    assert describe_live(kernels["narrow"], [1], None, {1: bytes(16) + b"\xc8"}, {}).work["sf_ops"] == 200


def test_guessed_bounds_are_named(kernels):
    assert describe(kernels["bounded"], [999], {}).work["sf_ops"] == 999 * 16  # the width alone is the global size
    assert guessed_bounds(kernels["bounded"], [64], {"p.steps": 5}) == {}
    assert guessed_bounds(kernels["bounded"], [64], {"p.whole": 1}) == {"p.steps": 16, "data in memory": 16}
    assert guessed_bounds(kernels["constant"], None, {}) == {}
    assert guessed_bounds(kernels["grid_stride"], None, {"n": 5}) == {"global size": 1 << 20}
    assert guessed_bounds_live(kernels["tree"], [4096], None, {}) == {"local size": 256}
    assert guessed_bounds_live(kernels["counted"], [64], None, {1: struct.pack("i", 9)}) == {}
    assert "a long formula" in guessed_bounds(kernels["branchy"], [64], {"n": 99})


def test_loads_that_need_each_other_are_waited_for_in_turn(kernels):
    waits = {name: describe(kernels[name], [1, 1], {"n": 8}).work["load_waits"] for name in ACCESSES}
    assert [waits[name] for name in ("stream", "stencil", "gather", "planes")] == [1, 1, 2, 2]


def test_a_loop_count_moves_the_shares_and_not_the_bytes(kernels):
    once, often = (describe(kernels["counted"], [1 << 20], {"n": n}) for n in (1, 1024))
    assert once.shares["gl_access"] > 0.25 > 0.001 > often.shares["gl_access"]
    assert once.work["dram_bytes"] == often.work["dram_bytes"] == pytest.approx(8 << 20, rel=0.01)
    assert sum(often.shares.values()) == pytest.approx(1)
    assert Work(**often.work).items == 1 << 20


def test_what_is_not_given_gets_a_default(kernels):
    assert describe(kernels["counted"], None, {}).work["sf_ops"] == 16 << 20
    assert describe(kernels["guarded"], [5000], {}).work["sf_ops"] == 5000
    assert describe(kernels["multiply"], None, {}) == describe(kernels["multiply"], [1024, 1024], {"n": 1024})


def test_bad_arguments_are_named(kernels):
    with pytest.raises(InputError, match=r"no scalar argument 'm'; it has n$"):
        describe(kernels["counted"], None, {"m": 1})
    with pytest.raises(InputError, match="finite"):
        describe(kernels["counted"], None, {"n": math.inf})
    with pytest.raises(InputError, match="global size"):
        describe(kernels["counted"], [4, 0], {})


def test_a_live_launch_is_read_from_its_bytes(kernels):
    scalars = {1: struct.pack("bdi4x", 1, 2.0, 7), 2: struct.pack("2i", 99, 3), 3: b"\xc8"}
    _, fp64_share, work = describe_live(kernels["by_value"], [1], None, scalars, {})
    assert (work["sf_ops"], work["fp64_ops"], work["fp32_ops"]) == (221, 221 * (3 + 9), 0)  # a root takes nine more
    assert fp64_share == kernels["by_value"].fp64_share == 1  # its integer operations do not count
    too_long = describe_live(kernels["counted"], [64], [64], {1: struct.pack("q", 1000)}, {})
    assert too_long == describe(kernels["counted"], [64], {})


def test_the_local_size_and_the_buffers_sizes_count(kernels):
    n = {1: struct.pack("i", 1000), 3: struct.pack("i", 1024)}
    assert describe_live(kernels["first_of_group"], [4096], [32], n, {}).work["sf_ops"] == 128_000
    work = describe_live(kernels["gather"], [1024, 1024], None, n, {1: 4096}).work
    assert work["dram_bytes"] == pytest.approx(8 << 20, rel=0.02)


def test_work_counts_the_routines_behind_divisions_and_functions(kernels):
    native, precise, quotient = (describe(kernels[name], [1], {}) for name in ("native", "precise", "quotient"))
    assert native.shares == precise.shares
    assert native.work["fp32_ops"] == 1 < 20 < precise.work["fp32_ops"]
    assert quotient.shares["int_div"] == 0.25
    assert quotient.work["int_ops"] > 10


def test_images_move_a_pixel_for_each_work_item(kernels):
    assert describe(kernels["picture"], [1024, 1024], {}).work["dram_bytes"] == pytest.approx(8 << 20, rel=0.02)


def test_a_plan_stays_short(kernels):
    assert all(kernel.plan and len(kernel.plan["steps"]) < 350 for kernel in kernels.values())


def test_without_a_plan_each_operation_counts_once(kernels):
    bare = dataclasses.replace(kernels["counted"], plan=None)
    shares, _, work = describe(bare, [100], {"n": 5})
    assert shares == bare.shares
    assert (work["sf_ops"], work["dram_bytes"]) == (100, 800)


sizes = st.none() | st.lists(st.integers(-1, 2**64), max_size=4)
raw = st.dictionaries(st.integers(0, 4), st.binary(min_size=4, max_size=4) | st.binary(max_size=30))


@settings(max_examples=25, derandomize=True, deadline=None)
@given(sizes, sizes, raw, st.dictionaries(st.integers(0, 4), st.integers(-1, 2**64)))
def test_any_live_launch_gives_finite_work(kernels, global_size, local_size, scalars, buffers):
    for kernel in kernels.values():
        shares, fp64_share, work = describe_live(kernel, global_size, local_size, scalars, buffers)
        assert sum(shares.values()) == pytest.approx(1)
        assert 0 <= fp64_share <= 1
        assert all(0 <= value < math.inf for value in work.values())
