"""LLVM modules to counted kernels: link, inline everything, optimise, count."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

import llvmlite.binding as llvm

from clfreq.analysis.flow import Block, callees, functions_in, read_blocks
from clfreq.analysis.members import Layouts
from clfreq.analysis.operations import FP64, Classifier, total_of
from clfreq.analysis.plan import Planner
from clfreq.analysis.types import Kernel
from clfreq.core.errors import InputError
from clfreq.core.features import FEATURES

Module = Any  # an llvmlite ModuleRef

BITCODE_MAGIC = (b"BC\xc0\xde", b"\xde\xc0\x17\x0b")
TRIPLE = "nvptx64-nvidia-nvcl"
_KERNEL_BODY = "__clang_ocl_kern_imp_"  # from clang 21, a kernel is a stub that calls this
_NO_KERNELS = (_KERNEL_BODY, "_GLOBAL__sub_I_")  # the second constructs C++'s global objects
_AGAINST_INLINING = re.compile(r'\b(noinline|optnone)\b|"(target|tune)-[\w-]+"="[^"]*"')
_KERNEL = re.compile(
    r'^define (?=.*(?:\b(?:ptx|spir|amdgpu)_kernel |!kernel_arg_addr_space))[^@]*@("[^"]+"|[^(]+)', re.M
)
# O2 goes over the inlined code about a hundred times, which takes seconds beyond so many lines of clang's output.
LARGE_LINES = 50_000
# What a larger program gets: each helper is simplified before it is inlined, and the kernels once afterwards.
_INLINING_PASSES = (
    *("sroa", "simplify_cfg", "instruction_combine", "simplify_cfg", "loop_rotate"),
    *("always_inliner", "global_dead_code_eliminate", "sroa", "sccp", "simplify_cfg"),
)
_LAST_PASSES = ("instruction_combine", "sroa", "simplify_cfg", "aggressive_dce")
# In between, repeated expressions are merged. In a kernel of more instructions than this, that alone can take a minute.
MOST_MERGED = 40_000


def _pass_builder() -> Any:
    llvm.initialize_all_targets()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    options.loop_interleaving = False
    return llvm.create_pass_builder(llvm.Target.from_triple(TRIPLE).create_target_machine(), options)


def _run_passes(module: Module, names: Sequence[str]) -> None:
    passes = llvm.create_new_module_pass_manager()
    for name in names:
        getattr(passes, f"add_{name}_pass")()
    passes.run(module, _pass_builder())


def _link(modules: list[bytes]) -> Module:
    context = llvm.create_context()
    try:
        first, *others = (
            llvm.parse_bitcode(data, context)
            if data.startswith(BITCODE_MAGIC)
            else llvm.parse_assembly(data.decode(errors="replace"), context)
            for data in modules
        )
        for other in others:
            first.link_in(other)
        first.verify()
    except RuntimeError as error:
        cause = " ".join(str(error).splitlines()[:2])
        raise InputError(f"LLVM {llvm.llvm_version_info[0]} cannot read the IR: {cause[:300]}") from None
    return first


def _prune(module: Module) -> set[str]:
    """Drop the helpers that no kernel calls, which can be most of a program. Returns the kernels' names."""
    names = {name.strip('"') for name in _KERNEL.findall(str(module)) if not name.startswith(_NO_KERNELS)}
    for function in module.functions:
        if not function.is_declaration and function.name not in names:
            function.linkage = "internal"
    _run_passes(module, ["global_dead_code_eliminate"])
    return names


def _inlined_lines(name: str, functions: Mapping[str, str], known: dict[str, int]) -> int:
    if name not in known:
        known[name] = 0  # what a recursion finds
        text = functions.get(name, "")
        known[name] = text.count("\n") + sum(_inlined_lines(callee, functions, known) for callee in callees(text))
    return known[name]


def _merge_expressions(module: Module) -> None:
    for name, text in functions_in(str(module)).items():
        if text.count("\n") <= MOST_MERGED:
            passes = llvm.create_new_function_pass_manager()
            passes.add_new_gvn_pass()
            passes.run(module.get_function(name), _pass_builder())


def _optimise(text: str, kernels: set[str]) -> Module:
    """With every helper inlined, but with loops and vectors as they were written."""
    functions, known = functions_in(text), dict[str, int]()
    is_large = sum(_inlined_lines(name, functions, known) for name in kernels) > LARGE_LINES
    text = re.sub(r"^attributes #.*", lambda line: _AGAINST_INLINING.sub("nounwind", line[0]), text, flags=re.M)
    text = re.sub(r'!"llvm\.loop\.(unroll|vectorize|interleave)[^"]*"', '!"ignored"', text)
    # clang 21 defines a kernel's body as a kernel but calls it as a function, a call that LLVM takes for unreachable.
    text = re.sub(rf'\bptx_kernel (?=void @"?{_KERNEL_BODY})', "", text)
    module = llvm.parse_assembly(text, llvm.create_context())
    for function in module.functions:
        if not function.is_declaration:
            function.add_function_attribute("alwaysinline")
    if is_large:
        _run_passes(module, _INLINING_PASSES)
        _merge_expressions(module)
        _run_passes(module, _LAST_PASSES)
    else:
        builder = _pass_builder()
        builder.getModulePassManager().run(module, builder)
    return module


def _counted(name: str, functions: Mapping[str, str], triple: str, callers: Sequence[str] = ()) -> list[Block]:
    """A function's blocks, with the operations of each instruction."""
    blocks = read_blocks(functions[name])
    instructions = [instruction for block in blocks for instruction in block.instructions]
    classifier = Classifier(instructions, triple)
    for instruction in instructions:
        if (callee := instruction.symbol) not in functions:
            instruction.counts = classifier.operations(instruction)
        elif callee not in callers:  # only recursion keeps a helper from being inlined
            inside = _counted(callee, functions, triple, [*callers, callee])
            instruction.counts = total_of(inside)
    return blocks


def count_kernels(modules: list[bytes], layouts: Layouts) -> list[Kernel]:
    linked = _link(modules)
    names = _prune(linked)
    text = str(_optimise(str(linked), names))
    functions, planner = functions_in(text), Planner(text, layouts)
    kernels = []
    for name in filter(names.__contains__, functions):
        blocks = _counted(name, functions, linked.triple)
        counts, plan = total_of(blocks), None
        with contextlib.suppress(Exception):  # the ten shares stand without it
            plan = planner.plan(functions[name].partition("\n")[0], blocks)
        kernels.append(Kernel(name, {feature: counts[feature] for feature in FEATURES}, counts[FP64], plan))
    return kernels
