"""Tables and progress for the terminal. All text is plain, whatever markup or control characters it holds."""

import contextlib
import io
import math
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

from clfreq.core.errors import printable, say

WHOLE_WORD = 24  # only a longer word is ever broken to fit the terminal
LINE_EVERY_S = 10.0  # of progress, where there is no terminal

ShowProgress = Callable[[str, int, int], None]  # what is at hand, how many things are done, and how many there are


def table(columns: Sequence[str], rows: Iterable[Sequence[object]], width: int | None = None) -> str:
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
    width = width or max(100, shutil.get_terminal_size((140, 24)).columns)
    Console(file=out, width=width, color_system=None).print(grid, crop=False)
    return "\n".join(line.rstrip() for line in out.getvalue().splitlines())


class _ProgressLines:
    def __init__(self, title: str) -> None:
        self._title = title
        self._first: tuple[float, int] | None = None  # work that goes on from an earlier run does not start at zero
        self._said_s = -math.inf

    def __call__(self, at_hand: str, done: int, total: int) -> None:
        now_s = time.monotonic()
        first_s, first_done = self._first = self._first or (now_s, done)
        if now_s - self._said_s < LINE_EVERY_S:
            return
        self._said_s, left = now_s, ""
        if done > first_done:
            left_s = (now_s - first_s) / (done - first_done) * (total - done)
            left = f", about {math.ceil(left_s / 60)} min left"
        say(f"{self._title}: {at_hand}: {done} of {total} done{left}")


@contextlib.contextmanager
def progress(title: str) -> Iterator[ShowProgress]:
    """On standard error: a bar on a terminal, and elsewhere a line now and then."""
    from rich.markup import escape
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    console = Console(stderr=True)
    if not console.is_interactive:
        yield _ProgressLines(title)
        return
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    with Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task(escape(printable(title)), total=None)

        def show(at_hand: str, done: int, total: int) -> None:
            bar.update(task, description=escape(printable(f"{title}: {at_hand}")), completed=done, total=total)

        yield show
