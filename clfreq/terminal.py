"""Tables for the terminal. Every cell is plain text, whatever markup or control characters it holds."""

import io
import shutil
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from clfreq.errors import printable


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A column whose title starts with ``>`` is aligned to the right."""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in columns:
        grid.add_column(Text(title.lstrip(">")), justify="right" if title[:1] == ">" else "left", overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    out = io.StringIO()
    Console(file=out, width=max(100, shutil.get_terminal_size((140, 24)).columns), color_system=None).print(grid)
    return "\n".join(line.rstrip() for line in out.getvalue().splitlines())
