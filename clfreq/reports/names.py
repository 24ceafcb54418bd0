"""Kernels' names, cut down to fit a table. A C++ kernel's can be thousands of characters long."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from clfreq.reports import words
from clfreq.reports.words import Entry

LEAST_FUNCTION = 14  # characters of the function's own name that stay, however long its operation's is
_NOISE = re.compile(r"\(anonymous namespace\)::|::operator\(\)|\[abi:\w+\]| const\b|\bvoid |&")
_BRACKET = re.compile(r"([()])")
_NAMESPACE = re.compile(r"\b\w+::")
_WORD = re.compile(r"[<>]|\w+")
_REAL = re.compile(r"float|double|(?:__nv_|__)?(?:half|b?float\d+|fp8)\w*|complex", re.I)
_LAMBDA = re.compile(rf"::'(?:lambda|unnamed)\d*'(?:(?=\((?:\w+::)*({_REAL.pattern})))?", re.I)
_NO_OPERATION = re.compile(r"\d\w*|true|false|bool|char|short|int|long|(?:un)?signed|array|tuple", re.I)


def _without_parentheses(name: str) -> str:
    kept, depth = [], 0
    for piece in _BRACKET.split(name):
        depth += piece == "("
        if depth <= 0:
            kept.append(piece)
        depth -= piece == ")"
    return "".join(kept)


def _operation(arguments: str) -> str | None:
    """Templates wrap what they do, as in ``BinaryFunctor<float, MulFunctor<float>>``: the first wrapper's innermost."""
    operation, its_depth, depth = None, -1, 0
    for word in _WORD.findall(arguments):
        if word in "<>":
            depth += 1 if word == "<" else -1
        elif not _NO_OPERATION.fullmatch(word) and not _REAL.fullmatch(word):
            if depth <= its_depth:
                break
            operation, its_depth = word, depth
    return operation


def _forms(name: str, width: int) -> Iterator[str]:
    """Each shorter than the last."""
    # A lambda goes by the function that it is in, and by the type of number that it takes.
    named = _LAMBDA.sub(lambda found: f"[{found[1]}]" if found[1] else "", _NOISE.sub("", name))
    qualified = _without_parentheses(named).strip() or name
    yield qualified
    yield (plain := _NAMESPACE.sub("", qualified))
    function, _, arguments = plain.partition("<")
    real = next(filter(_REAL.fullmatch, _WORD.findall(name.partition("<")[2])), None)
    gist = [word for word in (_operation(arguments), real) if word]
    for count in range(len(gist), 0, -1):
        ending = f"<{', '.join(gist[:count])}>"
        yield function + ending
        yield function[: max(width - len(ending) - 2, LEAST_FUNCTION)] + ".." + ending
    if not gist:
        yield plain


def brief(name: str, width: int) -> str:
    """Of a demangled name. Parameters go first, then namespaces, then all but the operation and its type of number."""
    for form in _forms(name, width):
        if len(form) <= width:
            break
    return words.shorten(form, width)


def labels(kernels: Sequence[Entry], width: int) -> list[str]:
    """Different names that would look the same are numbered, in their order here."""

    def label(kernel: Entry, room: int) -> str:
        return brief(kernel["name"], room) if kernel.get("symbol") else words.shorten(kernel["name"], room)

    by_name = {kernel["name"]: kernel for kernel in kernels}
    shown = {name: label(kernel, width) for name, kernel in by_name.items()}
    uses = Counter(shown.values())
    alike = [name for name in shown if uses[shown[name]] > 1]
    numbers = Counter[str]()
    for name in alike:
        stem = label(by_name[name], width - len(f" #{len(alike)}"))
        numbers[stem] += 1
        shown[name] = f"{stem} #{numbers[stem]}"
    return [shown[kernel["name"]] for kernel in kernels]
