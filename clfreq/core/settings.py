"""What a user has asked of a job, from arguments and variables."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from clfreq.core.errors import InputError
from clfreq.core.policy import Policy, parse_name, parse_slowdown

MODES = ("control", "observe", "off")
SWITCHES = ("auto", "launch")
LIMITS_ON = ("wall", "gpu")
APIS = ("opencl", "cuda")
# In the order in which the shim sends them.
VARIABLES = tuple(
    f"CLFREQ_{name}" for name in "POLICY MAX_SLOWDOWN MODE SWITCH CLOCKS HOST_WATTS STRICT LIMIT_ON APIS".split()
)


class Settings(NamedTuple):
    policy: Policy = Policy()
    mode: str = "control"
    switch: str = "auto"
    clocks: tuple[int, int | None] | None = None  # core, and memory if it was given
    host_w: float = 0.0
    strict: bool = False
    limit_on: str = "wall"


def parse_word(what: str, value: object, words: tuple[str, ...]) -> str:
    """The first of ``words`` is the default."""
    word = str(value).strip().lower() or words[0]
    if word not in words:
        raise InputError(f"{what} is {value!r}: use {', '.join(words[:-1])} or {words[-1]}")
    return word


def _clocks(text: str) -> tuple[int, int | None]:
    if not (
        match := re.fullmatch(r"\s*([1-9]\d{1,4})\s*(?:mhz\s*)?(?:[,;/]\s*([1-9]\d{1,4})\s*(?:mhz\s*)?)?", text, re.I)
    ):
        raise InputError(f"CLFREQ_CLOCKS is {text!r}: give the core clock, like 900, or core and memory, like 900,877")
    return int(match[1]), int(match[2]) if match[2] else None


def _watts(text: str) -> float:
    if not (match := re.fullmatch(r"\s*(\d{1,5}(?:[.,]\d*)?)\s*w?\s*", text, re.I)):
        raise InputError(f"CLFREQ_HOST_WATTS is {text!r}: give a power in watts, like 150")
    return float(match[1].replace(",", "."))


def parse_apis(value: str) -> tuple[str, ...]:
    named = tuple(re.findall(r"[^\s,;:+]+", value.lower()))
    if not set(named) <= set(APIS):
        raise InputError(f"CLFREQ_APIS is {value!r}: use {' or '.join(APIS)}, or both with a comma between")
    return named or APIS


def is_strict(value: str) -> bool:
    return value.strip().lower() in ("1", "true", "yes")


def parse(
    policy: str,
    slowdown: str,
    mode: str,
    switch: str,
    clocks: str,
    host_watts: str,
    strict: str,
    limit_on: str = "",
    apis: str = "",
) -> Settings:
    """An empty string leaves the default. Raises InputError."""
    parse_apis(apis)  # the shim alone acts on it
    return Settings(
        Policy(parse_name(policy.strip() or "balanced"), parse_slowdown(slowdown) if slowdown.strip() else None),
        parse_word("CLFREQ_MODE", mode, MODES),
        parse_word("CLFREQ_SWITCH", switch, SWITCHES),
        _clocks(clocks) if clocks.strip() else None,
        _watts(host_watts) if host_watts.strip() else 0.0,
        is_strict(strict),
        parse_word("CLFREQ_LIMIT_ON", limit_on, LIMITS_ON),
    )


def resolve(policy: object = None, max_slowdown: object = None, mode: object = None) -> dict[str, str]:
    """The first three variables, with these arguments in their place. Only arguments are checked.

    ``CLFREQ_MODE=observe`` or ``off`` wins over the argument, and so does a misspelt one, which then stops all control.
    """
    values = {name: os.environ.get(name, "") for name in VARIABLES[:3]}
    if policy is not None:
        values["CLFREQ_POLICY"] = parse_name(policy)
    if max_slowdown is not None:
        values["CLFREQ_MAX_SLOWDOWN"] = f"{parse_slowdown(max_slowdown) * 100:.10g}%"
    if mode is not None:
        mode = parse_word("mode", mode, MODES)
        if values["CLFREQ_MODE"].strip().lower() in ("", "control"):
            values["CLFREQ_MODE"] = mode
    values["CLFREQ_POLICY"] = values["CLFREQ_POLICY"].strip() or "balanced"
    return values
