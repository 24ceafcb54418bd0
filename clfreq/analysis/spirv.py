"""The ten features of the kernels in a SPIR-V module, counted as it stands. The numbers are the specification's."""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from clfreq.analysis.operations import BUILT_INS, FLOATING, FP64, WITH_A_ROOT
from clfreq.analysis.types import Kernel
from clfreq.core.errors import InputError
from clfreq.core.features import FEATURES

_BYTE_ORDERS = {b"\x03\x02\x23\x07": "<", b"\x07\x23\x02\x03": ">"}  # by the magic number
_HEADER_WORDS = 5
_KERNEL_MODEL = 6

_IMPORT, _EXTENDED, _ENTRY_POINT, _CONSTANT, _FUNCTION, _CALL = 11, 12, 15, 43, 54, 57
_TYPES, _FLOAT_TYPE, _VECTOR_TYPE, _POINTER_TYPE = range(19, 39), 22, 23, 32
_LOAD, _STORE, _COPY, _SIZED_COPY, _ASYNC_COPY, _DOT = 61, 62, 63, 64, 259, 148
_IMAGE_READS, _IMAGE_WRITE = (88, 98), 99
_ATOMICS = {*range(227, 243), 318, 319, 5614, 5615, 6035}
_SAME_MEMORY = (65, 66, 67, 70, 83, 121, 124, 245)  # access chains, copies, casts and phis of a pointer
_ARITHMETIC = {
    opcode: [feature]
    for feature, opcodes in {
        "int_add": (126, 128, 130, 149, 150),
        "int_mul": (132, 151, 152),
        "int_div": (134, 135, 137, 138, 139),
        "int_bw": range(194, 206),
        "float_add": (129, 131),
        "float_mul": (133, 142),
        "float_div": (136, 140, 141),
    }.items()
    for opcode in opcodes
}
_MEMORIES = {0: "gl_access", 5: "gl_access", 4: "loc_access"}  # by storage class: constant, global, local
_GENERIC = 8

# The instructions of OpenCL.std, by number, under the names of the built-in functions.
_FAST = "cos divide exp exp2 exp10 log log2 log10 powr recip rsqrt sin sqrt tan "
_MATHEMATICS = (
    "acos acosh acospi asin asinh asinpi atan atan2 atanh atanpi atan2pi cbrt ceil copysign cos cosh cospi erfc erf "
    "exp exp2 exp10 expm1 fabs fdim floor fma fmax fmin fmod fract frexp hypot ilogb ldexp lgamma lgamma_r log log2 "
    "log10 log1p logb mad maxmag minmag modf nan nextafter pow pown powr remainder remquo rint rootn round rsqrt sin "
    f"sincos sinh sinpi sqrt tan tanh tanpi tgamma trunc {_FAST * 2} clamp degrees max min mix radians step "
    "smoothstep sign cross distance length normalize fast_distance fast_length fast_normalize"
)
_INTEGERS = (
    "abs abs_diff add_sat add_sat hadd hadd rhadd rhadd clamp clamp clz ctz mad_hi mad_sat mad_sat max max min min "
    "mul_hi rotate sub_sat sub_sat upsample upsample popcount mad24 mad24 mul24 mul24"
)
_STANDARD = dict(enumerate(_MATHEMATICS.split())) | dict(enumerate(_INTEGERS.split(), 141))
_STANDARD |= {186: "bitselect", 202: "abs_diff", 203: "mul_hi", 204: "mad_hi"}
_VECTOR_LOADS, _VECTOR_STORES = (171, 173, 174, 179), (172, 175, 176, 177, 178, 180, 181)


class _Type(NamedTuple):
    lanes: int = 1
    is_double: bool = False
    storage: int | None = None  # of a pointer


def is_spirv(source: str) -> bool:
    """``source`` holds one character for each byte."""
    return source[:4].encode("latin-1") in _BYTE_ORDERS


def _instructions(data: bytes) -> Iterator[tuple[int, Sequence[int]]]:
    words = struct.unpack(f"{_BYTE_ORDERS[data[:4]]}{len(data) // 4}I", data)
    at = _HEADER_WORDS
    while at < len(words):
        length, opcode = divmod(words[at], 1 << 16)
        if not 0 < length <= len(words) - at:
            raise IndexError
        yield opcode, words[at + 1 : at + length]
        at += length


def _string(words: Sequence[int]) -> str:
    return struct.pack(f"<{len(words)}I", *words).partition(b"\0")[0].decode(errors="replace")


class _Module:
    def __init__(self, data: bytes) -> None:
        self.kernels: dict[str, int] = {}  # each one's function
        self._types: dict[int, _Type] = {}
        self._values: dict[int, _Type] = {}
        self._constants: dict[int, int] = {}
        self._standard: int | None = None  # the id of OpenCL.std
        self._own: dict[int, Counter[str]] = {}
        self._calls: dict[int, list[int]] = {}
        self._totals: dict[int, Counter[str]] = {}
        function = None
        for opcode, operands in _instructions(data):
            self._declare(opcode, operands)
            if opcode == _FUNCTION:
                function = operands[1]
                self._own[function], self._calls[function] = Counter(), []
            elif function is not None and opcode == _CALL:
                self._calls[function].append(operands[2])
            elif function is not None:
                self._own[function].update(self._operations(opcode, operands))

    def total(self, function: int) -> Counter[str]:
        """A called function counts at each call."""
        if function not in self._totals:
            self._totals[function] = own = self._own.get(function, Counter())  # what a recursive call adds
            self._totals[function] = sum(map(self.total, self._calls.get(function, ())), own)
        return self._totals[function]

    def _declare(self, opcode: int, operands: Sequence[int]) -> None:
        if opcode == _ENTRY_POINT and operands[0] == _KERNEL_MODEL:
            self.kernels[_string(operands[2:])] = operands[1]
        elif opcode == _IMPORT and _string(operands[1:]) == "OpenCL.std":
            self._standard = operands[0]
        elif opcode == _VECTOR_TYPE:
            self._types[operands[0]] = self._types[operands[1]]._replace(lanes=operands[2])
        elif opcode in _TYPES:
            is_double = opcode == _FLOAT_TYPE and operands[1] == 64
            self._types[operands[0]] = _Type(1, is_double, operands[1] if opcode == _POINTER_TYPE else None)
        elif len(operands) > 1 and operands[0] in self._types:  # the type of a result, and the result
            kind = self._types[operands[0]]
            if kind.storage == _GENERIC and opcode in _SAME_MEMORY:
                kind = self._values.get(operands[2], kind)
            self._values[operands[1]] = kind
            if opcode == _CONSTANT:
                self._constants[operands[1]] = operands[2]

    def _operations(self, opcode: int, operands: Sequence[int]) -> Counter[str]:
        if opcode in _ARITHMETIC:
            return self._arithmetic(_ARITHMETIC[opcode], operands[1])
        if opcode == _DOT:
            return self._arithmetic(BUILT_INS["dot"], operands[2])
        if opcode == _EXTENDED and operands[2] == self._standard:
            return self._built_in(operands[3], operands[1], operands[4:])
        if opcode == _LOAD:
            return self._access(operands[2:3], self._type(operands[1]).lanes)
        if opcode == _STORE:
            return self._access(operands[:1], self._type(operands[1]).lanes)
        if opcode in _ATOMICS:
            return self._access(operands[2:3] if operands[0] in self._types else operands[:1], 1)
        if opcode in (_COPY, _SIZED_COPY):
            size = self._constants.get(operands[2], 0) if opcode == _SIZED_COPY else 0
            return self._access(operands[:2], max(1, size // 4))
        if opcode == _ASYNC_COPY:
            return self._access(operands[3:5], 1)
        if opcode in (*_IMAGE_READS, _IMAGE_WRITE):
            return Counter(gl_access=self._type(operands[2 if opcode == _IMAGE_WRITE else 1]).lanes)
        return Counter()

    def _built_in(self, number: int, result: int, arguments: Sequence[int]) -> Counter[str]:
        if number in _VECTOR_LOADS:
            return self._access(arguments[1:2], self._type(result).lanes)
        if number in _VECTOR_STORES:
            return self._access(arguments[2:3], self._type(arguments[0]).lanes)
        name = _STANDARD.get(number, "")
        counts = self._arithmetic(BUILT_INS.get(name, []), arguments[0])
        if name in WITH_A_ROOT:
            counts.update({"sf": 1, FP64: int(self._type(arguments[0]).is_double)})
        return counts

    def _type(self, value: int) -> _Type:
        return self._values.get(value, _Type())

    def _arithmetic(self, features: Sequence[str], value: int) -> Counter[str]:
        kind, counts = self._type(value), Counter[str]()
        for feature in features:
            counts.update({feature: kind.lanes, FP64: kind.lanes * (kind.is_double and feature in FLOATING)})
        return counts

    def _access(self, pointers: Sequence[int], lanes: int) -> Counter[str]:
        """A generic pointer that cannot be followed counts as global."""
        counts = Counter[str]()
        for storage in (self._type(pointer).storage for pointer in pointers):
            if storage == _GENERIC or storage in _MEMORIES:
                counts[_MEMORIES.get(storage, "gl_access")] += lanes
        return counts


def count_kernels(source: str) -> list[Kernel]:
    try:
        module = _Module(source.encode("latin-1"))
        totals = {name: module.total(function) for name, function in module.kernels.items()}
    except (LookupError, struct.error, RecursionError):
        raise InputError("the SPIR-V is damaged or cut short") from None
    if not totals:
        raise InputError("the SPIR-V has no OpenCL kernel")
    return [Kernel(name, {each: counts[each] for each in FEATURES}, counts[FP64]) for name, counts in totals.items()]
