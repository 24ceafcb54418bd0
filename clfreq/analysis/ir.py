"""LLVM modules to counted kernels: link, inline everything, optimise, count."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import llvmlite.binding as llvm

from clfreq.analysis.operations import FP64, Classifier, Value, add_up
from clfreq.analysis.plan import Planner
from clfreq.analysis.types import Kernel
from clfreq.core.errors import InputError
from clfreq.core.features import FEATURES

Module = Any  # an llvmlite ModuleRef

BITCODE_MAGIC = (b"BC\xc0\xde", b"\xde\xc0\x17\x0b")
TRIPLE = "nvptx64-nvidia-nvcl"
_KERNEL_BODY = "__clang_ocl_kern_imp_"  # from clang 21, a kernel is a stub that calls this
_AGAINST_INLINING = re.compile(r'\b(noinline|optnone)\b|"(target|tune)-[\w-]+"="[^"]*"')
_KERNEL = re.compile(
    r'^define (?=.*(?:\b(?:ptx|spir|amdgpu)_kernel |!kernel_arg_addr_space))[^@]*@("[^"]+"|[^(]+)', re.M
)


def _pass_builder() -> Any:
    llvm.initialize_all_targets()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    options.loop_interleaving = False
    return llvm.create_pass_builder(llvm.Target.from_triple(TRIPLE).create_target_machine(), options)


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
    names = {name.strip('"') for name in _KERNEL.findall(str(module)) if not name.startswith(_KERNEL_BODY)}
    for function in module.functions:
        if not function.is_declaration and function.name not in names:
            function.linkage = "internal"
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, _pass_builder())
    return names


def _optimise(text: str) -> Module:
    """O2 with every helper inlined, but with loops and vectors as they were written."""
    text = re.sub(r"^attributes #.*", lambda line: _AGAINST_INLINING.sub("nounwind", line[0]), text, flags=re.M)
    text = re.sub(r'!"llvm\.loop\.(unroll|vectorize|interleave)[^"]*"', '!"ignored"', text)
    # clang 21 defines a kernel's body as a kernel but calls it as a function, a call that LLVM takes for unreachable.
    text = re.sub(rf'\bptx_kernel (?=void @"?{_KERNEL_BODY})', "", text)
    module = llvm.parse_assembly(text, llvm.create_context())
    for function in module.functions:
        if not function.is_declaration:
            function.add_function_attribute("alwaysinline")
    builder = _pass_builder()
    builder.getModulePassManager().run(module, builder)
    return module


def _count(function: Value, module: Module, callers: frozenset[str] = frozenset()) -> Iterator[Counter[str]]:
    """The operations of each instruction."""
    classifier = Classifier(function, module.triple)
    defined = {other.name: other for other in module.functions if not other.is_declaration}
    for block in function.blocks:
        for instruction in block.instructions:
            callee = list(instruction.operands)[-1].name if instruction.opcode == "call" else ""
            if callee not in defined:
                yield classifier.operations(instruction)
            else:  # only recursion keeps a helper from being inlined
                yield add_up(() if callee in callers else _count(defined[callee], module, callers | {callee}))


def count_kernels(modules: list[bytes]) -> list[Kernel]:
    linked = _link(modules)
    names = _prune(linked)
    module = _optimise(str(linked))
    planner = Planner(str(module))
    kernels = []
    for function in module.functions:
        if function.name in names:
            each = list(_count(function, module))
            counts, plan = add_up(each), None
            with contextlib.suppress(Exception):  # the ten shares stand without it
                plan = planner.plan(function.name, each)
            kernels.append(Kernel(function.name, {name: counts[name] for name in FEATURES}, counts[FP64], plan))
    return kernels
