"""The ten features from PTX, which is what NVIDIA's program binaries are."""

from __future__ import annotations

import re
from collections import Counter

from clfreq.analysis.types import Kernel
from clfreq.core.errors import InputError
from clfreq.core.features import FEATURES

_FP64 = "fp64"
_ARITHMETIC = {
    **dict.fromkeys(("add", "addc", "sub", "subc"), ("add",)),
    **dict.fromkeys(("mul", "mul24"), ("mul",)),
    **dict.fromkeys(("mad", "madc", "mad24", "fma"), ("mul", "add")),
    **dict.fromkeys(("div", "rem", "rcp"), ("div",)),
}
_BITWISE = {"and", "or", "xor", "not", "shl", "shr", "shf", "bfe", "bfi", "brev", "clz", "popc", "prmt", "lop3"}
_SPECIAL = {"sin", "cos", "ex2", "lg2", "sqrt", "rsqrt", "tanh"}
_MEMORY = {"ld", "ldu", "st", "atom", "red"}
_IMAGES = {"tex", "tld4", "suld", "sust"}
_FUNCTION = re.compile(r"\.(entry|func)\s+(?:\([^)]*\)\s*)?([\w$]+)")
_INSTRUCTION = re.compile(r"[\s{}]*(?:[\w$]+:[\s{}]*)*(?:@!?%?\w+\s+)?([a-z][\w.:]*)(.*)", re.S)
_CALLEE = re.compile(r"\s*(?:\([^)]*\)\s*,\s*)?([\w$]+)")


def _operations(opcode: str) -> Counter[str]:
    name, *qualifiers = (part.partition("::")[0] for part in opcode.split("."))
    lanes = next((int(q[1:]) for q in qualifiers if q in ("v2", "v4", "v8")), 2 if "f16x2" in qualifiers else 1)
    is_float = any(re.fullmatch(r"b?f\d\d(x2)?", q) for q in qualifiers)
    features: list[str] = []
    if name in _ARITHMETIC:
        features = [f"{'float' if is_float else 'int'}_{operation}" for operation in _ARITHMETIC[name]]
    elif name in _SPECIAL:
        features = ["sf"]
    elif name in _BITWISE and "pred" not in qualifiers:
        return Counter(int_bw=1)
    elif name in _IMAGES or (name in _MEMORY and not {"param", "local"}.intersection(qualifiers)):
        return Counter({"loc_access" if "shared" in qualifiers else "gl_access": lanes})
    return Counter(lanes * (features + [_FP64] * len(features) * ("f64" in qualifiers)))


def count_kernels(ptx: str) -> list[Kernel]:
    """PTX has address arithmetic and library routines spelt out, so it shows more integer work than the IR does."""
    _, *parts = _FUNCTION.split(re.sub(r"//.*|^\s*\.(loc|file)\b.*", "", ptx, flags=re.M))
    own: dict[str, Counter[str]] = {}
    calls: dict[str, list[str]] = {}
    for name, text in zip(parts[1::3], parts[2::3], strict=True):
        statements = [match for s in text.partition("{")[2].split(";") if (match := _INSTRUCTION.match(s))]
        own[name] = Counter()
        for opcode, times in Counter(match[1] for match in statements).items():
            own[name].update({feature: count * times for feature, count in _operations(opcode).items()})
        callees = (_CALLEE.match(match[2]) for match in statements if match[1].startswith("call"))
        calls[name] = [callee[1] for callee in callees if callee]
    whole: dict[str, Counter[str]] = {}

    def count(name: str) -> Counter[str]:
        if name in own and name not in whole:
            whole[name] = own[name]  # what a recursive call adds
            whole[name] = sum(map(count, calls[name]), own[name])
        return whole.get(name, Counter())

    entries = [name for what, name in zip(parts[::3], parts[1::3], strict=True) if what == "entry"]
    if not entries:
        raise InputError("the PTX has no kernel")
    return [
        Kernel(name, {feature: count(name)[feature] for feature in FEATURES}, count(name)[_FP64]) for name in entries
    ]
