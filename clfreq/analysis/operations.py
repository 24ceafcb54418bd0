"""What one LLVM instruction does, in terms of the ten features."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

Value = Any  # an llvmlite ValueRef

FP64 = "fp64"  # counted beside the features
# Also beside them, for a launch's work: what the GPU executes on top of the features, by the unit that does it.
MORE = MORE_INT, MORE_FP32, MORE_FP64, MORE_SF = "more_int", "more_fp32", "more_fp64", "more_sf"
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
# Rough lengths of the routines that stand for one operation, in operations.
INTEGER_DIVISION, DIVISION_BY_CONSTANT, FLOAT_DIVISION, LONG_FUNCTION = 16, 3, 4, 24
SHORT_FUNCTIONS = {"sqrt": 3, "rsqrt": 3, "exp2": 3, "exp": 10, "exp10": 10}
WITH_A_ROOT = {"length", "distance", "normalize", "fast_length", "fast_distance", "fast_normalize"}
MEMORY_BUILT_INS = re.compile(r"v(load|store)|atom(ic)?_(?!work_item_fence)|async_work_group")
# The address spaces of global, constant and local memory, and the generic one that can stand for any of them.
NVPTX_SPACES = {1: "gl_access", 4: "gl_access", 3: "loc_access", 0: "generic"}
SPIR_SPACES = {1: "gl_access", 2: "gl_access", 3: "loc_access", 4: "generic"}


def _lanes(type_name: str) -> int:
    match = re.match(r"(?:\{ )?<(\d+) x ", type_name)
    return int(match[1]) if match else 1


def add_up(counts: Iterable[Counter[str]]) -> Counter[str]:
    total: Counter[str] = Counter()
    for each in filter(None, counts):
        total.update(each)
    return total


def plain_name(symbol: str) -> str:
    """``_Z10native_sinf`` is ``sin``, and ``llvm.fmuladd.f32`` is ``fmuladd``."""
    if match := re.match(r"_Z(\d+)", symbol):
        return re.sub("^(native|half)_", "", symbol[match.end() :][: int(match[1])])
    return symbol.split(".")[1] if symbol.startswith("llvm.") else ""


class Classifier:
    """For the instructions of one function."""

    def __init__(self, function: Value, triple: str) -> None:
        self._function = function
        self._spaces = SPIR_SPACES if triple.startswith("spir") else NVPTX_SPACES
        self._definitions: dict[Value, Value] | None = None

    def operations(self, instruction: Value) -> Counter[str]:
        """The features that one execution adds to, a vector's elements each counted."""
        opcode = instruction.opcode
        if opcode in OPCODES:
            type_name = str(instruction.type)
            logical = re.search(r"\bi1\b", type_name)  # joins comparisons
            counts = Counter() if logical else _arithmetic(OPCODES[opcode], type_name)
            if counts["int_div"] and list(instruction.operands)[1].is_constant:
                return counts + Counter({MORE_INT: counts["int_div"] * DIVISION_BY_CONSTANT})
            return _lowered(counts, opcode)
        if opcode in ("load", "atomicrmw", "cmpxchg"):
            return self._access([next(instruction.operands)], _lanes(str(instruction.type)))
        if opcode == "store":
            value, pointer = instruction.operands
            return self._access([pointer], _lanes(str(value.type)))
        if opcode == "call":
            *arguments, callee = instruction.operands
            opcode = plain_name(callee.name)
            if counts := self._call(opcode, arguments, str(instruction.type)):
                return counts if re.match(r"_Z\d+(native|half)_", callee.name) else _lowered(counts, opcode)
        return Counter({MORE_INT: _lanes(str(instruction.type))} if SMALL_STEPS.fullmatch(opcode) else {})

    def _call(self, name: str, arguments: list[Value], result: str) -> Counter[str]:
        if name in BUILT_INS and arguments:
            type_name = str(arguments[0].type)
            counts = _arithmetic(BUILT_INS[name], type_name)
            if name in WITH_A_ROOT:
                counts += _arithmetic(["sf"], "double" if "double" in type_name else "float")
            return counts
        if name.startswith(("read_image", "write_image")):
            return Counter(gl_access=_lanes(result if name[0] == "r" else str(arguments[-1].type)))
        pointers = [argument for argument in arguments if argument.type.is_pointer]
        if name in ("memcpy", "memmove", "memset"):
            size = arguments[2].get_constant_value() if arguments[2].value_kind.name == "constant_int" else 4
            return self._access(pointers, max(1, size // 4))
        if MEMORY_BUILT_INS.match(name):
            width = re.search(r"\d+", name)
            return self._access(pointers[: 2 if name.startswith("async") else 1], int(width[0]) if width else 1)
        return Counter()

    def _access(self, pointers: list[Value], lanes: int) -> Counter[str]:
        counts: Counter[str] = Counter()
        for pointer in pointers:
            if feature := self._memory(pointer):
                counts[feature] += lanes
        return counts

    def _memory(self, pointer: Value) -> str | None:
        """The feature for the memory behind a pointer. A generic pointer is followed back to where it came from."""
        waiting, seen = [pointer], {pointer}
        while waiting:
            value = waiting.pop()
            constant = value.value_kind.name == "constant_expr"
            space = re.search(r"addrspace\((\d+)\)", str(value if constant else value.type))
            feature = self._spaces.get(int(space[1]) if space else 0)
            if feature != "generic":
                return feature
            if self._definitions is None:  # llvmlite lists operands only for values that it reached through a block
                self._definitions = {i: i for block in self._function.blocks for i in block.instructions}
            source = self._definitions.get(value)
            if source is not None and source.opcode in ("addrspacecast", "getelementptr", "phi", "select", "bitcast"):
                origins = [origin for origin in source.operands if origin.type.is_pointer and origin not in seen]
                seen.update(origins)
                waiting += origins
        return None


def _lowered(counts: Counter[str], name: str) -> Counter[str]:
    """No GPU divides in one instruction, and only the native special functions take one."""
    if counts["int_div"]:
        counts.update({MORE_INT: counts["int_div"] * INTEGER_DIVISION, MORE_SF: counts["int_div"]})
    elif counts["float_div"] or counts["sf"]:
        function = SHORT_FUNCTIONS["sqrt"] if name in WITH_A_ROOT else SHORT_FUNCTIONS.get(name, LONG_FUNCTION)
        length = counts["float_div"] * FLOAT_DIVISION + counts["sf"] * function
        counts.update({MORE_FP64: 3 * length} if counts[FP64] else {MORE_FP32: length})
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
