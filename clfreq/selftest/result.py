"""How a step can end, and the whole result as JSON and as text."""

from __future__ import annotations

import platform
from dataclasses import asdict, dataclass
from typing import Any

from clfreq import __version__
from clfreq.core.errors import printable
from clfreq.reports import words
from clfreq.system import terminal

FORMAT = 1
WIDTH = 100  # whatever the terminal's, so that it can be pasted
_VERDICTS = {True: "passed", False: "FAILED", None: "not run"}


class Failed(Exception):
    """The step has found a fault."""


class InUse(Failed):
    """Someone else is using the GPU, so no further step may."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"the self-test needs the GPU to itself, but {cause}")


class NotRun(Exception):
    """The step cannot be judged here, which is no fault."""


@dataclass(frozen=True)
class Outcome:
    name: str
    passed: bool | None  # None where it was not run
    detail: str


@dataclass(frozen=True)
class Result:
    gpu: str | None
    simulated: bool
    set_clocks: bool
    steps: tuple[Outcome, ...]

    @property
    def failed(self) -> list[str]:
        return [step.name for step in self.steps if step.passed is False]

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, "clfreq": __version__, "system": _system(), **asdict(self)}

    def __str__(self) -> str:
        rows = [(step.name, _VERDICTS[step.passed], step.detail) for step in self.steps]
        passed, not_run = (sum(step.passed is verdict for step in self.steps) for verdict in (True, None))
        counts = f"{passed} of {len(self.steps)} steps passed" + f", and {not_run} did not run" * bool(not_run)
        notes = [f"FAILED: {', '.join(self.failed)}. {counts}." if self.failed else f"No step failed: {counts}."]
        if not self.set_clocks:
            notes.append("It set nothing, so neither the control of clocks nor a saving is proven.")
        if self.simulated:
            notes.append(words.SIMULATED)
        title = printable(f"clfreq {__version__} self-test of {self.gpu or 'no GPU'}, on {_system()}")
        return "\n".join([title, "", terminal.table(("Step", "Result", "Detail"), rows, WIDTH), "", *notes])


def _system() -> str:
    return f"Linux {platform.release()} {platform.machine()}, Python {platform.python_version()}"
