"""What a user asks for. ``clfreq.model.pareto`` turns it into clocks."""

from __future__ import annotations

from typing import NamedTuple

from clfreq.core.errors import InputError

POLICIES = ("fastest", "greenest", "balanced", "edp", "ed2p")
ALIASES = {"performance": "fastest", "energy": "greenest"}
BALANCED_SLOWDOWN = 0.05


class Policy(NamedTuple):  # not a dataclass: importing those would slow the start of every wrapped command
    name: str = "balanced"
    max_slowdown: float | None = None

    @property
    def cap(self) -> float | None:
        """The slowdown against stock that a choice may have, if there is a limit."""
        return BALANCED_SLOWDOWN if self.max_slowdown is None and self.name == "balanced" else self.max_slowdown


def parse_name(name: object) -> str:
    key = str(name).strip().lower()
    key = ALIASES.get(key, key)
    if key not in POLICIES:
        raise InputError(
            f"unknown policy {name!r}: use fastest (or performance), greenest (or energy), balanced, edp or ed2p"
        )
    return key


def parse_slowdown(value: object) -> float:
    """``0.03`` or ``"3%"``. A bare number above 1 is refused: ``5`` far more often means 5% than 500%."""
    text = str(value).strip().replace(",", ".")
    percent = text.endswith("%")
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        number = -1.0
    if not 0 <= number <= (10_000 if percent else 1):
        raise InputError(f"max_slowdown {value!r} is neither a fraction up to 1, like 0.03, nor a percentage, like 3%")
    return number / 100 if percent else number
