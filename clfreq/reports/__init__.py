"""The report of a job: as JSON, as a table and as a page. docs/reports.md describes all three."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from clfreq.core.errors import InputError
from clfreq.system.files import write_atomically

FORMAT = 1


class Report:
    """Prints as a table."""

    def __init__(self, data: dict[str, Any]) -> None:
        self._data = data

    @classmethod
    def empty(cls, policy: str, mode: str) -> Report:
        lists: dict[str, Any] = {name: [] for name in ("ranks", "gpus", "kernels", "phases", "notes")}
        return cls({"format": FORMAT, "policy": policy, "mode": mode, "switches": 0, **lists})

    def to_dict(self) -> dict[str, Any]:
        """A copy of the report's JSON."""
        copy: dict[str, Any] = json.loads(json.dumps(self._data))
        return copy

    def __str__(self) -> str:
        from clfreq.reports import text

        return text.render(self._data)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        from clfreq.reports import page

        return page.fragment(self._data)

    def save(self, path: str | os.PathLike[str]) -> None:
        """As a page if the name ends in ``.html``, and otherwise as JSON. Raises InputError."""
        if (path := Path(path)).suffix.lower() == ".html":
            from clfreq.reports import page

            content = page.render(self._data)
        else:
            content = json.dumps(self._data, separators=(",", ":")) + "\n"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, content.encode())
        except OSError as error:
            raise InputError(f"cannot write the report {path}: {error.strerror}") from None
