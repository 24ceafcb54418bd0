"""The ten features from PTX, which is what NVIDIA's OpenCL binaries are, and what many CUDA modules hold."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

from clfreq.analysis.types import Kernel
from clfreq.core.errors import InputError
from clfreq.core.features import FEATURES

_FP64 = "fp64"
_ARITHMETIC = {
    **dict.fromkeys(("add", "addc", "sub", "subc"), ("add",)),
    **dict.fromkeys(("mul", "mul24"), ("mul",)),
    **dict.fromkeys(("mad", "madc", "mad24", "fma", "dp2a", "dp4a"), ("mul", "add")),
    **dict.fromkeys(("div", "rem", "rcp"), ("div",)),
}
_BITWISE = {"and", "or", "xor", "not", "shl", "shr", "shf", "bfe", "bfi", "brev", "clz", "popc", "prmt", "lop3"}
_SPECIAL = {"sin", "cos", "ex2", "lg2", "sqrt", "rsqrt", "tanh"}
_MEMORY = {"ld", "ldu", "st", "atom", "red", "multimem"}
_IMAGES = {"tex", "tld4", "suld", "sust"}
_LANES = {"v2": 2, "v4": 4, "v8": 8, "x2": 2, "x4": 4, "dp2a": 2, "dp4a": 4}
_FLOAT = re.compile(r"[bt]?f\d\d(x2)?")

# An instruction that threads carry out together counts as one thread's part of it.
_WARP, _WARP_GROUP = 32, 128
_SHAPE = re.compile(r"m(\d+)n(\d+)k(\d+)")
_USUAL_SHAPE = 128, 128, 16  # of tcgen05.mma, whose own is in a register
_USUAL_BULK_WORDS = 32  # a tile of 16 KB for a warp group; the size of a bulk copy is in a register or a descriptor

_HEADER = re.compile(r"\.(entry|func)\s+(?:\.attribute\s*\(.*\)\s*)?(?:\([^)]*\)\s*)?([\w$]+)")
_COMMENT = re.compile(r"/(?:/[^\n]*|\*.*?(?:\*/|\Z))", re.S)
_LINE_INFORMATION = re.compile(r"\.(?:loc|file)\s.*")  # which ends with its line, and no semicolon
_INSTRUCTION = re.compile(r"[\s{}]*(?:[\w$]+:[\s{}]*)*(?:@!?%?[\w$]+\s+)?([a-z][\w.:]*)(.*)", re.S)
_CALLEE = re.compile(r"\s*(?:\([^)]*\)\s*,\s*)?([\w$]+)")
_LONGEST_INDENT = 200  # of a function's header, with its linkage


def _arithmetic(operations: tuple[str, ...], words: list[str], times: int) -> Counter[str]:
    number = "float" if any(map(_FLOAT.fullmatch, words)) else "int"
    counts = Counter({f"{number}_{operation}": times for operation in operations})
    counts[_FP64] = counts.total() * ("f64" in words)
    return counts


def _matrix_operations(words: list[str]) -> Counter[str]:
    shape = next(filter(None, map(_SHAPE.fullmatch, words)), None)
    m, n, k = map(int, shape.groups()) if shape else _USUAL_SHAPE
    if words[0] == "tcgen05" and "i8" not in words:
        words = [*words, "f32"]
    if "mma" in words or "mma_async" in words:
        threads = _WARP if words[0] in ("mma", "wmma") else _WARP_GROUP
        return _arithmetic(("mul", "add"), words, m * n * k // threads)
    if words[0] == "wmma":  # a load or a store
        elements = m * k if "a" in words else k * n if "b" in words else m * n
        return Counter({"loc_access" if "shared" in words else "gl_access": elements // _WARP})
    return Counter()


def _copy_operations(words: list[str]) -> Counter[str]:
    if "shared" not in words or "mbarrier" in words[:3]:  # it only waits, commits or prefetches
        return Counter()
    length = _USUAL_BULK_WORDS if "bulk" in words else 4 if "cg" in words else 1
    return Counter(gl_access=length * ("global" in words), loc_access=length)


@lru_cache(maxsize=4096)
def _operations(opcode: str) -> Counter[str]:
    words = [part.replace("kind::", "").partition("::")[0] for part in opcode.split(".")]
    name, lanes = words[0], next((_LANES[word] for word in words if word in _LANES), 1)
    if any(word.endswith("x2") and _FLOAT.fullmatch(word) for word in words):
        lanes *= 2
    if name in _ARITHMETIC:
        return _arithmetic(_ARITHMETIC[name], words, lanes)
    if name in _SPECIAL:
        return Counter({"sf": lanes, _FP64: lanes * ("f64" in words)})
    if name in _BITWISE and "pred" not in words:
        return Counter(int_bw=1)
    if name in _IMAGES or (name in _MEMORY and not {"param", "local"}.intersection(words)):
        return Counter({"loc_access" if "shared" in words else "gl_access": lanes})
    if name in ("ldmatrix", "stmatrix"):
        return Counter(loc_access=lanes)
    if name in ("mma", "wmma", "wgmma", "tcgen05"):
        return _matrix_operations(words)
    return _copy_operations(words) if name == "cp" else Counter()


def _headers(ptx: str, directive: str) -> Iterator[re.Match[str]]:
    """``str.find`` is several times as quick as a pattern's own search."""
    at = -1
    while (at := ptx.find(directive, at + 1)) >= 0:
        before = ptx[max(at - _LONGEST_INDENT, 0) : at].rpartition("\n")[2]
        if "//" not in before and (header := _HEADER.match(ptx, at)):
            yield header


class Listing:
    """A library's PTX can be tens of megabytes, so a function is read only when a kernel that uses it is asked for."""

    def __init__(self, ptx: str) -> None:
        self._ptx = ptx = ptx.replace("\0", "\n")  # a cubin ends each line with a zero
        headers = sorted((*_headers(ptx, ".entry"), *_headers(ptx, ".func")), key=re.Match.start)
        spans = pairwise([*(header.start() for header in headers), len(ptx)])
        # A definition comes after its declaration, and so replaces it.
        self._spans = {header[2]: span for header, span in zip(headers, spans, strict=True)}
        self._counts: dict[str, Counter[str]] = {}
        self.entries = dict.fromkeys(header[2] for header in headers if header[1] == "entry").keys()

    def kernel(self, name: str) -> Kernel:
        """PTX has address arithmetic and library routines spelt out, so it shows more integer work than the IR does."""
        counts = self._count(name)
        return Kernel(name, {feature: counts[feature] for feature in FEATURES}, counts[_FP64])

    def _statements(self, name: str) -> list[re.Match[str]]:
        start, end = self._spans.get(name, (0, 0))
        text = _LINE_INFORMATION.sub("", _COMMENT.sub("", self._ptx[start:end]))
        return list(filter(None, map(_INSTRUCTION.match, text.partition("{")[2].split(";"))))

    def _count(self, name: str) -> Counter[str]:
        if name not in self._counts:
            statements, own = self._statements(name), Counter[str]()
            for opcode, times in Counter(statement[1] for statement in statements).items():
                own.update({feature: count * times for feature, count in _operations(opcode).items()})
            calls = [_CALLEE.match(statement[2]) for statement in statements if statement[1].startswith("call")]
            self._counts[name] = own  # what a recursive call adds
            self._counts[name] = sum((self._count(callee[1]) for callee in calls if callee), own)
        return self._counts[name]


def count_kernels(ptx: str) -> list[Kernel]:
    listing = Listing(ptx)
    if not listing.entries:
        raise InputError("the PTX has no kernel")
    return [listing.kernel(name) for name in listing.entries]
