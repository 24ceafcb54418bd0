"""SPIR-V gets the ten features, from a file and in a running program, or else one line that names it."""

import contextlib
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, the_line, wrapped
from test_native import NEEDS_POCL, build

from clfreq.analysis import analyse_file, analyse_source, spirv
from clfreq.cli import main
from clfreq.core.errors import InputError

SAMPLE = ROOT / "tests/samples/spirv/kernels.spv"
MODULE = SAMPLE.read_bytes()
WORDS = struct.unpack(f"<{len(MODULE) // 4}I", MODULE)


def counted(kernels):
    return {kernel.name: (kernel.counts, kernel.fp64) for kernel in kernels}


def test_it_counts_as_its_source_does_in_either_byte_order():
    expected = counted(analyse_file(SAMPLE.with_suffix(".cl")))
    assert counted(analyse_file(SAMPLE)) == expected
    assert counted(analyse_source(struct.pack(f">{len(WORDS)}I", *WORDS))) == expected


@pytest.mark.parametrize(
    ("data", "cause"),
    [(MODULE[:-3], "SPIR-V is damaged"), (MODULE[:20], "SPIR-V has no OpenCL kernel"), (b"kernel", "no SPIR-V binary")],
    ids=["cut short", "empty", "text"],
)
def test_what_cannot_be_counted_is_named(tmp_path, capfd, data, cause):
    (tmp_path / "k.spv").write_bytes(data)
    assert main(["predict", str(tmp_path / "k.spv"), "--gpu", "t4"]) == 2
    assert cause in the_line(capfd.readouterr().err)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.dictionaries(st.integers(1, len(WORDS) - 1), st.integers(0, 99) | st.integers(0, 2**32 - 1), max_size=9))
def test_any_damage_is_counted_or_refused(damage):
    data = struct.pack(f"<{len(WORDS)}I", *(damage.get(place, word) for place, word in enumerate(WORDS)))
    with contextlib.suppress(InputError):
        assert all(min(kernel.counts.values()) >= 0 for kernel in spirv.count_kernels(data.decode("latin-1")))


@NEEDS_POCL
def test_a_running_programs_spirv(tmp_path, gpu):
    driver = build(tmp_path / "libil.so", "-shared", "-fPIC", "-Wno-unused", "-ldl", source="tests/native/il_driver.c")
    app = build(tmp_path / "app", driver, "-lOpenCL", source="tests/native/il_app.c")
    done, report = wrapped(tmp_path, [app, SAMPLE])
    assert (report["kernels"][0]["features"], done.stderr) == (analyse_file(SAMPLE)[0].shares, "")
    (tmp_path / "cut.spv").write_bytes(MODULE[:-3])
    done, report = wrapped(tmp_path, [app, tmp_path / "cut.spv"])
    assert "SPIR-V is damaged" in the_line(done.stderr) and not report["kernels"][0]["analysed"]
