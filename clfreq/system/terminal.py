"""Tables for the terminal. Every cell is plain text, whatever markup or control characters it holds."""

import io
import shutil
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

from clfreq.core.errors import printable

WHOLE_WORD = 24  # only a longer word is ever broken to fit the terminal


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A column whose title starts with ``>`` is aligned to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for place, title in enumerate(columns):
        words = " ".join([title.lstrip(">"), *(cell for row in cells for cell in row[place : place + 1])]).split()
        least = min(max(map(len, words), default=0), WHOLE_WORD)
        justify: JustifyMethod = "right" if title[:1] == ">" else "left"
        grid.add_column(Text(title.lstrip(">")), justify=justify, overflow="fold", min_width=least)
    for row in cells:
        grid.add_row(*map(Text, row))
    out = io.StringIO()
    width = max(100, shutil.get_terminal_size((140, 24)).columns)
    Console(file=out, width=width, color_system=None).print(grid, crop=False)
    return "\n".join(line.rstrip() for line in out.getvalue().splitlines())
