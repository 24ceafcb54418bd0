"""C++ kernels' names in tables and pages. The symbols are nvcc's, for templates that are shaped like PyTorch's."""

import json

import pytest
from bs4 import BeautifulSoup
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT

from clfreq.reports import names, page, symbols, text

ADD = "_ZN2at6native29vectorized_elementwise_kernelILi4ENS0_15CUDAFunctor_addIfEESt5arrayIPcLm3EEEEviT0_T1_"
MULTIPLY = (
    "_ZN2at6native18elementwise_kernelILi128ELi2EZNS0_22gpu_kernel_impl_nocastINS0_13BinaryFunctorIfffNS0"
    "_15binary_internal10MulFunctorIfEEEEEEvRNS_18TensorIteratorBaseERKT_EUliE_EEviT1_"
)
GELU = (
    "_ZN2at6native29vectorized_elementwise_kernelILi4EZZZNS0_18GeluCUDAKernelImplERNS_18TensorIteratorBas"
    "eENS0_8GeluTypeEENKUlvE_clEvENKUlvE0_clEvEUlN3c104HalfEE_St5arrayIPcLm3EEEEviT0_T1_"
)
NORM = "_ZN2at6native36_GLOBAL__N__2591e20b_4_t_cu_efc4435428vectorized_layer_norm_kernelIfLb0EEEviPT_"


def kernel(symbol):
    return {"name": symbols.demangle(symbol), "symbol": symbol, "api": "cuda"}


@pytest.mark.parametrize(
    ("symbol", "width", "short"),
    [
        (ADD, 100, "vectorized_elementwise_kernel<4, CUDAFunctor_add<float>, array<char*, 3ul>>"),
        (ADD, 48, "vectorized_elementwise..<CUDAFunctor_add, float>"),
        (MULTIPLY, 48, "elementwise_kernel<MulFunctor, float>"),
        (GELU, 100, "vectorized_elementwise_kernel<4, GeluCUDAKernelImpl[Half], array<char*, 3ul>>"),
        (GELU, 48, "vectorized_elementwi..<GeluCUDAKernelImpl, Half>"),
        (NORM, 100, "at::native::vectorized_layer_norm_kernel<float, false>"),
        ("_Z5saxpyifPfS_", 48, "saxpy"),
    ],
)
def test_a_short_name_shows_the_operation(symbol, width, short):
    assert names.brief(symbols.demangle(symbol), width) == short


def test_only_symbols_are_demangled_however_long():
    assert symbols.demangle(f"_Z2000{'a' * 2000}v") == "a" * 2000 + "()"
    assert not any(map(symbols.demangle, ["saxpy", "i", "_Zwrong", "_Z1fv and more", "_Z1é", ""]))
    assert symbols.readable("_Z5saxpyifPfS_ + _Zwrong + 2 more") == "saxpy + _Zwrong + 2 more"


def test_different_kernels_are_told_apart():
    kernels = [kernel(ADD), kernel(ADD.replace("ILi4E", "ILi2E")), kernel(ADD), kernel("_Z1fi"), kernel("_Z1fd")]
    first, second, again, *overloads = names.labels(kernels, 48)
    assert first == again != second and "CUDAFunctor_add" in second and len(second) <= 48
    assert overloads == ["f #1", "f #2"]


@settings(max_examples=300, derandomize=True)
@given(st.lists(st.sampled_from([*"<>(), \n&", "::", "a", "float", "void ", "::'lambda'", "b" * 60])))
def test_any_name_fits(parts):
    short = names.brief("".join(parts), 48)
    assert len(short) <= 48 and short.isprintable()


def test_names_stay_text_in_the_table_and_the_page():
    report = json.loads((ROOT / "tests/samples/report-1.json").read_text())
    markup = 'f<"><img src=x>>()'
    report["kernels"][0] |= kernel(ADD)
    report["kernels"][1] |= {"name": markup, "symbol": "_Z1fv"}
    assert text.render(report).count("<CUDAFunctor_add, float>") == 2
    soup = BeautifulSoup(page.render(report), "html.parser")
    assert {span["title"] for span in soup.select("span[title]")} == {markup, symbols.demangle(ADD)}
    assert not soup.find("img")
