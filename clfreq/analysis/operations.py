"""What one LLVM instruction does, in terms of the ten features."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache

from clfreq.analysis.flow import Block, Instruction, operand, type_of

Counts = Mapping[str, int]

FP64 = "fp64"  # counted beside the features
# Also beside them, for a launch's work: what the GPU executes on top of the features, by the unit that does it.
MORE = MORE_INT, MORE_FP32, MORE_FP64, MORE_SF = "more_int", "more_fp32", "more_fp64", "more_sf"
FUSED = "fused"  # single-precision multiply-adds: two operations in one instruction
WAITS = "waits"  # for loads from global memory; those that can be under way together are one
FLOATING = {"float_add", "float_mul", "float_div", "sf"}


def _table(groups: dict[str, str]) -> dict[str, list[str]]:
    return {name: features.split() for features, names in groups.items() for name in names.split()}


OPCODES = _table(
    {
        "int_add": "add sub",
        "int_mul": "mul",
        "int_div": "sdiv udiv srem urem",
        "int_bw": "and or xor shl lshr ashr",
        "float_add": "fadd fsub",
        "float_mul": "fmul",
        "float_div": "fdiv frem",
    }
)
# OpenCL's built-in functions and LLVM's intrinsics. Comparisons, selections and conversions are no feature.
BUILT_INS = _table(
    {
        "int_add": "abs_diff add_sat sub_sat hadd rhadd sadd uadd ssub usub",
        "int_mul": "mul24 mul_hi smul umul",
        "int_mul int_add": "mad24 mad_hi mad_sat",
        "int_bw": "rotate clz ctz popcount bitselect upsample fshl fshr ctlz cttz ctpop bswap bitreverse",
        "float_add": "fdim",
        "float_mul": "degrees radians",
        "float_mul float_add": "fma mad fmuladd dot length distance fast_length fast_distance",
        "float_mul float_add float_add": "mix",
        "float_mul float_mul float_add": "cross normalize fast_normalize",
        "float_mul float_mul float_mul float_add float_add float_add float_div": "smoothstep",
        "float_div": "divide recip fmod remainder remquo",
        "sf": "acos acosh acospi asin asinh asinpi atan atan2 atanh atanpi atan2pi cbrt cos cosh cospi erf erfc exp "
        "exp2 exp10 expm1 hypot lgamma lgamma_r log log2 log10 log1p pow powi pown powr rootn rsqrt sin sinh sinpi "
        "sqrt tan tanh tanpi tgamma",
        "sf sf": "sincos",
    }
)
SMALL_STEPS = re.compile(
    r"[if]cmp|select|[suf]?(min|max)(num)?|clamp|abs|floor|ceil|rint|[su]itofp|fpto[su]i|convert_(float|int).*"
)
# Rough lengths of the routines that stand for one operation, in instructions, as NVIDIA's compiler makes them.
INTEGER_DIVISION, DIVISION_BY_CONSTANT, FLOAT_DIVISION, DOUBLE_DIVISION, LONG_FUNCTION = 16, 3, 7, 12, 24
DOUBLE_FUNCTION = 3  # times as long as in single precision
GLOBAL_ID = 3  # two special registers are read, and a multiply-add joins them
OTHER_FUNCTIONS = {"sqrt": 3, "rsqrt": 3, "exp2": 3, "exp": 10, "exp10": 10, "tanh": 15, "pow": 88}
WITH_A_ROOT = {"length", "distance", "normalize", "fast_length", "fast_distance", "fast_normalize"}
MEMORY_BUILT_INS = re.compile(r"v(load|store)|atom(ic)?_(?!work_item_fence)|async_work_group")
# The address spaces of global, constant and local memory, and the generic one that can stand for any of them.
NVPTX_SPACES = {1: "gl_access", 4: "gl_access", 3: "loc_access", 0: "generic"}
SPIR_SPACES = {1: "gl_access", 2: "gl_access", 3: "loc_access", 4: "generic"}
_POINTER = re.compile(r"\bptr\b")
_CAST_TARGET = re.compile(r" to ptr(?: addrspace\(\d+\))?$")
_REGISTER = re.compile(r"%\d+")
_ORDERING = re.compile(r" (syncscope|unordered|monotonic|acquire|release|seq_cst)\b.*")


def _lanes(text: str) -> int:
    """Of the first vector type that is named."""
    match = re.search(r"<(\d+) x ", text)
    return int(match[1]) if match else 1


def add_up(counts: Iterable[Counts]) -> Counter[str]:
    total: Counter[str] = Counter()
    for each in counts:
        for name, count in each.items():
            total[name] += count
    return +total


def total_of(blocks: Iterable[Block]) -> Counter[str]:
    return add_up(instruction.counts for block in blocks for instruction in block.instructions)


def pointers_of(instruction: Instruction) -> list[str]:
    """The operands that are pointers, with their types."""
    parts = instruction.parts[1:2] if instruction.opcode in ("load", "store") else instruction.parts
    return [_ORDERING.sub("", part) for part in parts if _POINTER.search(part)]


class Classifier:
    """For the instructions of one function."""

    def __init__(self, instructions: Iterable[Instruction], triple: str) -> None:
        self._definitions = {instruction.name: instruction for instruction in instructions}
        self._spaces = SPIR_SPACES if triple.startswith("spir") else NVPTX_SPACES

    def operations(self, instruction: Instruction) -> Counts:
        """The features that one execution adds to, a vector's elements each counted."""
        action, text = instruction.action, instruction.text
        if instruction.opcode in ("load", "store", "atomicrmw", "cmpxchg"):
            return self._access(pointers_of(instruction)[:1], _lanes(text))
        if action.startswith(("read_image", "write_image")):
            pixel = text.partition("@")[0] if action.startswith("read") else instruction.parts[-1]
            return {"gl_access": _lanes(pixel)}
        if action in ("memcpy", "memmove", "memset"):
            size = instruction.operands[2]
            return self._access(pointers_of(instruction), max(1, int(size) // 4) if size.isdigit() else 1)
        if MEMORY_BUILT_INS.match(action):
            width, pointers = re.search(r"\d+", action), pointers_of(instruction)
            return self._access(pointers[: 2 if action.startswith("async") else 1], int(width[0]) if width else 1)
        return {} if action == "phi" else _computation(instruction.opcode, _REGISTER.sub("%0", text))

    def _access(self, pointers: list[str], lanes: int) -> Counts:
        return add_up({feature: lanes} for pointer in pointers if (feature := self._memory(pointer)))

    def _memory(self, pointer: str) -> str | None:
        """The feature for the memory behind a pointer. A generic pointer is followed back to where it came from."""
        waiting, seen = [pointer], set[str]()
        while waiting:
            text = waiting.pop()
            for space in re.findall(r"addrspace\((\d+)\)", text) or ["0"]:
                if (feature := self._spaces.get(int(space))) != "generic":
                    return feature
            name = operand(text)
            if name not in seen and (source := self._definitions.get(name)):
                seen.add(name)
                if source.opcode == "phi":
                    waiting += [f"{source.text.partition('[')[0]}{value}" for value, _ in source.incoming]
                elif source.opcode in ("addrspacecast", "getelementptr", "select", "bitcast"):
                    parts = source.parts[1:2] if source.opcode == "getelementptr" else source.parts
                    waiting += [_CAST_TARGET.sub("", part) for part in parts if _POINTER.match(part)]
        return None


@lru_cache(maxsize=4096)
def _computation(opcode: str, text: str) -> Counts:
    """Of an instruction that touches no memory. Once its registers are alike, a long kernel has few different ones."""
    instruction = Instruction("", opcode, text, Block(""))
    action, parts = instruction.action, instruction.parts
    if opcode in OPCODES:
        type_name = type_of(parts[0])
        if re.search(r"\bi1\b", type_name):  # joins comparisons
            return {}
        counts = _arithmetic(OPCODES[opcode], type_name)
        if counts["int_div"] and not parts[1].startswith("%"):
            return counts + Counter({MORE_INT: counts["int_div"] * DIVISION_BY_CONSTANT})
        return _lowered(counts, opcode)
    if opcode == "call" and action in BUILT_INS and parts:
        type_name = type_of(parts[0])
        counts = _arithmetic(BUILT_INS[action], type_name)
        if not counts[FP64]:
            counts[FUSED] = min(counts["float_mul"], counts["float_add"])
        if action in WITH_A_ROOT:
            counts += _arithmetic(["sf"], "double" if "double" in type_name else "float")
        return counts if re.match(r"_Z\d+(native|half)_", instruction.symbol) else _lowered(counts, action)
    if action == "getelementptr":  # a constant offset is part of the access
        return {MORE_INT: sum(name.startswith("%") for name in instruction.operands[2:])}
    if action == "get_global_id":
        return {MORE_INT: GLOBAL_ID}
    return {MORE_INT: _lanes(text)} if SMALL_STEPS.fullmatch(action) else {}


def _lowered(counts: Counter[str], name: str) -> Counter[str]:
    """No GPU divides in one instruction, and only the native special functions take one."""
    if counts["int_div"]:
        counts.update({MORE_INT: counts["int_div"] * INTEGER_DIVISION, MORE_SF: counts["int_div"]})
    elif counts["float_div"] or counts["sf"]:
        length = counts["sf"] * OTHER_FUNCTIONS.get("sqrt" if name in WITH_A_ROOT else name, LONG_FUNCTION)
        if counts[FP64]:
            counts[MORE_FP64] += counts["float_div"] * DOUBLE_DIVISION + length * DOUBLE_FUNCTION
        else:
            counts[MORE_FP32] += counts["float_div"] * FLOAT_DIVISION + length
        counts[MORE_SF] += counts["float_div"]
    return counts


def _arithmetic(features: list[str], type_name: str) -> Counter[str]:
    counts: Counter[str] = Counter()
    lanes = _lanes(type_name)
    for feature in features:
        counts[feature] += lanes
        if feature in FLOATING and "double" in type_name:
            counts[FP64] += lanes
    return counts
