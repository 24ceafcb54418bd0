"""C++ kernels' symbols, demangled. This loads a library, so the application's process never imports it.

libstdc++ would need no package, but it refuses symbols of more than 1,024 characters, which templates often have.
"""

from __future__ import annotations

import re

from clfreq.reports import names

LONGEST_SYMBOL = 16_384
IN_A_LABEL = 60  # characters for each kernel
_SYMBOL = re.compile(r"\b_Z[\w$.]+", re.ASCII)


def demangle(symbol: str) -> str | None:
    """None for any other name."""
    if len(symbol) > LONGEST_SYMBOL or not _SYMBOL.fullmatch(symbol):
        return None
    import pydemumble

    name: str = pydemumble.demangle(symbol)
    return name or None


def readable(label: str) -> str:
    """With a short name in the place of each symbol."""

    def replacement(symbol: re.Match[str]) -> str:
        name = demangle(symbol[0])
        return names.brief(name, IN_A_LABEL) if name else symbol[0]

    return _SYMBOL.sub(replacement, label)
