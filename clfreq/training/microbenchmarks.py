"""The paper's 106 micro-benchmarks: each of the ten features at 2^0 to 2^8 operations, and 16 mixes.

The operations are written out, not looped, so that the ten shares show them. Each needs the result of the one before,
in a sequence that no optimiser can shorten and whose values neither overflow nor die away.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import cycle, islice

from clfreq.core.features import FEATURES

GROUP = 256  # work-items
LANES = 2  # words to an access and an operation: with one, too few bytes are under way to fill a fast memory
INTENSITIES = [2**power for power in range(9)]
# The kernels' scalar arguments. The input is odd, and between 1 and 2 when read as a float.
WHOLE, FACTOR = 1000003, 1.0001

# `a` and `x` are the latest integer and float, `b` and `y` those before. The quotient `q` never becomes zero.
_STATEMENTS = {
    "int_div": ["q = word / q;"],
    "int_mul": ["NEXT(a, b, a * b)"],
    "int_add": ["NEXT(a, b, a + b)"],
    "int_bw": ["a = rotate(a, b);", "a ^= b;"],
    "float_div": ["x = factor / x;"],
    "float_mul": ["x *= factor;"],
    "sf": ["x = native_sin(x);"],
    "float_add": ["NEXT(x, y, x - y)"],
}
_HEAD = "#define NEXT(last, before, value) { __typeof__(last) next = value; before = last; last = next; }\n"
_INTEGER, _FLOATING = FEATURES[:4], FEATURES[4:8]
_MIXES = [
    *(dict.fromkeys(FEATURES, count) for count in (1, 4, 16)),
    *(dict.fromkeys(FEATURES, count) | {"gl_access": 1} for count in (2, 8, 32)),
    *(dict.fromkeys(features, count) for features in (_INTEGER, _FLOATING) for count in (4, 32)),
    {"float_mul": 128, "float_add": 128},
    {"float_mul": 64, "float_add": 64, "gl_access": 8},
    {"sf": 32, "gl_access": 4},
    {"float_mul": 32, "float_add": 32, "loc_access": 32},
    {"int_add": 64, "int_bw": 64, "loc_access": 16},
    {"loc_access": 16, "gl_access": 16},
]
# A quick calibration has each feature where it begins to limit the speed and where it does, and four mixes.
QUICK = {f"{name}_{count}" for name in FEATURES for count in (8, 128)} | {"mix_1", "mix_5", "mix_11", "mix_14"}


@dataclass(frozen=True)
class Microbenchmark:
    name: str  # also the kernel's
    pattern: str  # a feature, or "mix"
    operations: Mapping[str, int]  # a global access is a load and a store

    @property
    def accesses(self) -> int:
        """How often each work-item reads, and writes."""
        return self.operations.get("gl_access", 1)

    @property
    def source(self) -> str:
        counts = self.operations
        integer, floating = (any(name in counts for name in kind) for kind in (_INTEGER, _FLOATING))
        lines = [
            f"size_t first = get_group_id(0) * {GROUP * self.accesses} + get_local_id(0);",
            "to += first, from += first;",
            "uint2 word = *from, a = word, b = whole, q = whole;",
            "float2 x = as_float2(word), y = x.yx;",
            *(f"to[{k * GROUP}] = from[{k * GROUP}];" for k in range(1, self.accesses)),
        ]
        for feature, statements in _STATEMENTS.items():
            lines += islice(cycle(statements), counts.get(feature, 0))
            if feature == "int_add" and feature in counts:
                lines.append("a ^= b;")  # or the last two additions become a shift and one
        if "int_div" in counts:
            lines.append("a ^= q;" if len(counts) > 1 else "a = q;")
        if floating:
            lines.append("a ^= as_uint2(x);" if integer else "a = as_uint2(x);")
        if "loc_access" in counts:
            lines += [f"volatile local uint2 words[{GROUP}];", "volatile local uint2 *own = words + get_local_id(0);"]
            lines += islice(cycle(["*own = a;", "a = *own;"]), counts["loc_access"])
        parameters = "global uint2 *restrict to, global const uint2 *restrict from, uint whole, float factor"
        return f"kernel void {self.name}({parameters}) {{\n    " + "\n    ".join([*lines, "*to = a;"]) + "\n}\n"


def microbenchmarks() -> list[Microbenchmark]:
    patterns = [Microbenchmark(f"{name}_{count}", name, {name: count}) for name in FEATURES for count in INTENSITIES]
    return patterns + [Microbenchmark(f"mix_{number}", "mix", mix) for number, mix in enumerate(_MIXES, 1)]


def program(pattern: str) -> str:
    """The source of all kernels of one pattern."""
    return _HEAD + "\n".join(each.source for each in microbenchmarks() if each.pattern == pattern)
