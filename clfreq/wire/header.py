"""Writes the shim's copy of the protocol's constants. In a checkout, run ``python -m clfreq.wire.header``."""

from __future__ import annotations

from pathlib import Path
from typing import get_args

from clfreq.analysis.types import MAX_SOURCE_BYTES
from clfreq.core import settings
from clfreq.system.limits import LEAST_LIMITS
from clfreq.wire import hello, shim

PATH = Path(__file__).parents[2] / "shim/core/wire.h"
_PREAMBLE = """\
/* Generated from clfreq/wire/shim.py, which explains these. After a change there: python -m clfreq.wire.header */
/* clang-format off */
#pragma once"""


def _numbers() -> list[str]:
    tuned = {name: value for name, value in vars(shim).items() if name.endswith("_NS") or name.startswith("MAX_")}
    numbers = {"PROTOCOL_VERSION": hello.SHIM[0], **tuned, "MAX_SOURCE_BYTES": MAX_SOURCE_BYTES}
    return [f"#define {name} {value:d}" for name, value in numbers.items()]


def _words(prefix: str, words: list[str]) -> list[str]:
    return [f'#define {prefix}_{word.upper()} "{word}"' for word in words]


def _settings() -> list[str]:
    places = [f"    SETTING_{name.removeprefix('CLFREQ_')}," for name in settings.VARIABLES]
    names = [f'    "{name}",' for name in settings.VARIABLES]
    return [
        "enum {",
        *places,
        "    SETTING_COUNT",
        "};",
        "static const char *const SETTING_VARIABLES[] = {",
        *names,
        "};",
    ]


def _limits() -> list[str]:
    rows = [f'    X({least.resource}, {least.value}, "{least.cause}")' for least in LEAST_LIMITS]
    return [" \\\n".join(["#define LEAST_LIMITS(X)", *rows])]


def render() -> str:
    sections = [
        [_PREAMBLE],
        _numbers(),
        _words("OP", [message.__struct_config__.tag for message in get_args(shim.Message)]),
        _words("ANSWER", [answer.value for answer in shim.Answer]),
        _settings(),
        _limits(),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections) + "\n"


if __name__ == "__main__":
    PATH.write_text(render())
