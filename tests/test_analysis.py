import json
import os
import shutil
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clfreq.analysis import Analyser, Unit, analyse_file, analyse_source, clang
from clfreq.analysis.launch import describe
from clfreq.core.errors import InputError


@pytest.fixture(scope="module")
def analyser(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CLFREQ_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        shared = Analyser()
    yield shared
    shared.close()


def counts(analyser, source, options="", **more):
    (kernel,) = analyser.analyse([Unit(source, options, **more)]).kernels
    return {name: count for name, count in kernel.counts.items() if count}


@pytest.mark.parametrize(
    ("kind", "statement", "expected"),
    [
        ("int", "a[0] = a[1] + a[2]", {"int_add": 1, "gl_access": 3}),
        ("int", "a[0] = a[1] * a[2]", {"int_mul": 1, "gl_access": 3}),
        ("int", "a[0] = a[1] % a[2]", {"int_div": 1, "gl_access": 3}),
        ("int", "a[0] = rotate(a[1] ^ a[2], 3)", {"int_bw": 2, "gl_access": 3}),
        ("int", "a[0] = mad24(a[1], a[2], 7)", {"int_mul": 1, "int_add": 1, "gl_access": 3}),
        ("int", "atomic_add(a, 1); atomic_inc(l)", {"gl_access": 1, "loc_access": 1}),
        ("float", "a[0] = a[1] - a[2]", {"float_add": 1, "gl_access": 3}),
        ("float", "a[0] = a[1] * a[2] + 1.f", {"float_mul": 1, "float_add": 1, "gl_access": 3}),
        ("float", "a[0] = a[1] / a[2]", {"float_div": 1, "gl_access": 3}),
        ("float", "a[0] = native_sin(exp(a[1]))", {"sf": 2, "gl_access": 2}),
        ("float", "l[0] = a[0]", {"gl_access": 1, "loc_access": 1}),
        ("float", "vstore4(vload4(1, a), 0, l)", {"gl_access": 4, "loc_access": 4}),
        ("float4", "a[0] = a[1] * a[2]", {"float_mul": 4, "gl_access": 12}),
        ("float8", "a[0] = sqrt(a[1])", {"sf": 8, "gl_access": 16}),
        ("float", "/* a[1] = sin(a[2]) * 3; */ float dead = a[3] / a[4]; a[0] = 1", {"gl_access": 1}),
    ],
)
def test_operations_are_counted(analyser, kind, statement, expected):
    assert counts(analyser, f"kernel void k(global {kind} *a, local {kind} *l) {{ {statement}; }}") == expected


def test_helpers_are_inlined_at_every_call(analyser):
    source = """__attribute__((noinline)) float wave(float x) { return sin(x); }
                kernel void k(global float *a) { a[0] = wave(a[1]); a[2] = wave(a[3]); }"""
    assert counts(analyser, source, "-cl-opt-disable") == {"sf": 2, "gl_access": 4}


def test_generic_pointers_are_followed_to_their_memory(analyser):
    source = """void copy(float *to, float *from) { *to = *from; }
                kernel void k(global float *a, local float *l) { copy(l + 1, a + 2); }"""
    assert counts(analyser, source, "-cl-std=CL2.0") == {"gl_access": 1, "loc_access": 1}


@pytest.mark.parametrize("standard", ["CLC++", "clc++1.0", "CLC++2021"])
def test_cpp_counts_as_the_same_kernel_in_c(analyser, standard):
    source = """namespace waves {
                template <typename T> struct Scaled { T by; T operator()(const T &x) const { return sin(x) * by; } };
                }
                struct Table { Table() { first = 1; } int first; } table;
                kernel void k(global float4 *a, local float *l, waves::Scaled<float4> f) {
                    auto store = [&](float x) { if (l != NULL) *l = x; };
                    store(length(f(a[get_global_id(0)])));
                    barrier(CLK_LOCAL_MEM_FENCE);
                    printf("%d", atomic_fetch_add((global atomic_int *)a, as_int(M_PI_F)));
                }"""
    plain = """kernel void k(global float4 *a, local float *l, float4 by) {
               *l = length(sin(a[get_global_id(0)]) * by); atomic_inc((global int *)a); }"""
    assert counts(analyser, source, f"-cl-std={standard}") == counts(analyser, plain)


def test_a_very_long_kernel_keeps_its_counts_and_its_loop(analyser):
    source = """#define TEN(x) x x x x x x x x x x
                void mix_up(uint *a, uint *b) { TEN(*a = rotate(*a, 7u) + *b; *b ^= *a * *a;) }
                kernel void k(global uint2 *x, int n) {
                    uint a = x->x, b = x->y;
                    for (int i = 0; i < n; i++) { TEN(TEN(mix_up(&a, &b); mix_up(&b, &a); mix_up(&a, &b);)) }
                    x[get_global_id(0)] = (uint2)(a, b);
                }"""
    (kernel,) = analyser.analyse([Unit(source)]).kernels
    assert (kernel.counts["int_mul"], kernel.counts["int_bw"], kernel.counts["int_add"]) == (3000, 6000, 3001)
    assert describe(kernel, [1], {"n": 100}).work["int_ops"] == pytest.approx(100 * 12000, rel=0.01)


def test_macros_and_extensions_select_the_code(analyser):
    source = """kernel void k(global float *a) {
                #ifdef cl_khr_fp64
                a[0] = OP(a[1]);
                #endif
                }"""
    assert counts(analyser, source, '-D "OP(x)=cos(x)" -cl-nv-verbose') == {"sf": 1, "gl_access": 2}
    assert counts(analyser, source, "-DOP=", extensions="") == {}


def test_shares_sum_to_one_and_double_precision_is_noted():
    source = "kernel void idle() {} kernel void k(global double *d, global float *f) { d[0] *= 3; f[0] *= 3; }"
    idle, mixed = analyse_source(source)
    assert sum(idle.shares.values()) == sum(mixed.shares.values()) == pytest.approx(1)
    assert mixed.shares["float_mul"] == pytest.approx(1 / 3)
    assert mixed.fp64_share == 0.5


def test_units_are_linked(analyser):
    helper = Unit('#include "lib/op.h"\nfloat f(float x) { return OP(x); }', headers={"lib/op.h": "#define OP log"})
    main = Unit("float f(float); kernel void k(global float *a) { a[0] = f(a[1]); }")
    assert analyser.analyse([helper, main]).kernels[0].counts["sf"] == 1


def test_the_cache_follows_included_files(analyser, tmp_path):
    first, second = tmp_path / "first folder", tmp_path / "second"
    first.mkdir()
    second.mkdir()
    source = '#include "op.h"\nkernel void k(global float *a) { a[0] = OP(a[1]); }'

    def arithmetic():
        found = counts(analyser, source, '-I "first folder" -Isecond', folder=str(tmp_path))
        return found.keys() - {"gl_access"}

    (second / "op.h").write_text("#define OP(x) sin(x)")
    assert arithmetic() == {"sf"}
    (second / "op.h").write_text("#define OP(x) (x * 3)")
    assert arithmetic() == {"float_mul"}
    (first / "op.h").write_text("#define OP(x) (x + 3)")
    assert arithmetic() == {"float_add"}


def test_a_cache_hit_starts_no_process(monkeypatch):
    source = "kernel void k(global int *a) { a[0] *= a[1]; }"
    fresh = analyse_source(source)
    monkeypatch.delattr(subprocess, "Popen")
    assert analyse_source(source) == fresh
    assert "llvmlite" not in subprocess_modules(monkeypatch)


def test_the_stub_that_clang_21_makes_of_a_kernel_counts_as_its_body(tmp_path):
    (tmp_path / "k.ll").write_text("""
target triple = "nvptx64-nvidia-nvcl"
define ptx_kernel void @k(ptr addrspace(1) %a) {
  call void @__clang_ocl_kern_imp_k(ptr addrspace(1) %a)
  ret void
}
define ptx_kernel void @__clang_ocl_kern_imp_k(ptr addrspace(1) %a) {
  store i32 1, ptr addrspace(1) %a
  ret void
}""")
    assert [(kernel.name, kernel.counts["gl_access"]) for kernel in analyse_file(tmp_path / "k.ll")] == [("k", 1)]


def subprocess_modules(monkeypatch):
    monkeypatch.undo()
    code = "import sys, clfreq.analysis; print(*sys.modules)"
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()


@pytest.mark.parametrize("damage", [lambda text: text[:20], lambda text: text.replace('"int_mul": 1', '"int_mul": 9')])
def test_a_damaged_cache_is_mended_with_one_line(tmp_path, capfd, damage):
    source = "kernel void k(global int *a) { a[0] *= a[1]; }"
    fresh = analyse_source(source)
    (entry,) = tmp_path.glob("cache/analyses/*/*.json")
    entry.write_text(damage(entry.read_text()))
    assert analyse_source(source) == fresh
    assert "damaged" in capfd.readouterr().err
    assert json.loads(entry.read_text())["kernels"][0]["counts"]["int_mul"] == 1


def test_a_rejected_kernel_is_named_with_its_line():
    with pytest.raises(InputError, match=r"line 2.*undeclared identifier 'b'"):
        analyse_source("kernel void k(global int *a) {\n a[0] = b; }")


def test_limits_of_size_time_and_memory(tmp_path):
    with pytest.raises(InputError, match="limit of 16 MB"):
        analyse_source(" " * (17 << 20))
    os.mkfifo(tmp_path / "never.h")
    impatient = Analyser(seconds=1)
    with pytest.raises(InputError, match="limit of 1 s"):
        impatient.analyse([Unit(f'#include "{tmp_path}/never.h"')])
    with open(tmp_path / "huge.h", "wb") as huge:
        huge.truncate(2000 << 20)
    with pytest.raises(InputError, match="memory"):
        analyse_source(f'#include "{tmp_path}/huge.h"')


def test_a_header_name_cannot_leave_its_folder(analyser, tmp_path):
    with pytest.raises(InputError, match="leads out"):
        analyser.analyse([Unit("kernel void k() {}", headers={str(tmp_path / "planted"): "x"})])
    assert not (tmp_path / "planted").exists()


@settings(max_examples=200, derandomize=True)
@given(st.lists(st.sampled_from(["-D", "-I", "-o", "-Xclang", "-load", "@x", "A=1", '"', "-cl-mad-enable", "\\"])))
def test_only_known_options_reach_clang(words):
    for option in clang.known_options(" ".join(words)):
        assert option == "-cl-mad-enable" or (option[:2] in ("-D", "-I") and option[2:])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_from_windows_read_like_clean_ones(tmp_path, encoding):
    (tmp_path / "op.h").write_text("#define OP sin")
    source = '// café\r\n#include "op.h"\r\nkernel void k(global float *a) { a[0] = \\\r\n OP(a[1]); }\r\n'
    (tmp_path / "K.CL").write_bytes(source.encode(encoding))
    assert analyse_file(tmp_path / "K.CL")[0].counts["sf"] == 1


@pytest.mark.parametrize(("suffix", "flag"), [(".ll", "-S"), (".bc", "-c")])
@pytest.mark.parametrize("target", ["nvptx64-nvidia-nvcl", "spir64"])
def test_a_builds_ir_gives_the_same_counts(tmp_path, suffix, flag, target):
    source = b"kernel void k(global float *a, constant float *c, local float *l) { l[0] = a[1] * c[2]; }"
    path = tmp_path / f"k{suffix}"
    flags = ["-x", "cl", "-target", target, "-nogpulib", "-cl-no-stdinc", "-emit-llvm", "-O0", flag, "-o", path, "-"]
    subprocess.run([*clang.command(), *flags], input=source, check=True)
    assert analyse_file(path)[0].counts == analyse_source(source)[0].counts


def test_a_system_clang_gives_the_same_counts(monkeypatch):
    system = next(filter(shutil.which, ["clang", *(f"clang-{version}" for version in range(14, 23))]), None)
    if not system:
        pytest.skip("no system clang")
    source = "kernel void k(global float4 *a) { a[0] = sin(a[1]) * as_float4((int4)(INT_MAX / 2)); }"
    bundled = analyse_source(source)[0].counts
    monkeypatch.setenv("CLFREQ_CLANG", system)
    assert analyse_source(source)[0].counts == bundled
