"""The report as a table. This runs in the application's process, so it uses the standard library alone."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Sequence

from clfreq.reports import names, words
from clfreq.reports.words import Entry

WIDTH, NARROWEST_NAME = 100, 20
CUDA_WIDTH, CUDA_NAME = 120, 48  # less would not show which operation a template stands for
MAX_KERNELS, MAX_PHASES, MAX_LINES = 20, 8, 8  # the last is for GPUs, and for notes


def _columns(rows: Sequence[Sequence[str]], align: str, is_wide: bool = False) -> list[str]:
    """Where they do not fit, the first column gives way, and then the last one wraps."""
    whole, narrowest = (CUDA_WIDTH, CUDA_NAME) if is_wide else (WIDTH, NARROWEST_NAME)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    widths[0] = min(widths[0], max(narrowest, whole - sum(width + 2 for width in widths[1:])))
    lines = []
    for name, *middle, last in rows:
        cells = [name if len(name) <= widths[0] else words.shorten(name, widths[0]), *middle]
        start = "".join(f"{cell:{side}{width}}  " for cell, side, width in zip(cells, align, widths, strict=False))
        first, *more = textwrap.wrap(last, max(whole - len(start), 12)) or [""]
        lines += [(start + first).rstrip(), *(" " * len(start) + line for line in more)]
    return lines


def _prose(lines: Sequence[str], limit: int) -> list[str]:
    shown = [*lines[:limit], *[f"and {len(lines) - limit:,} more"] * (len(lines) > limit)]
    return [part for line in shown for part in textwrap.wrap(line, WIDTH)]


def _decisions(heading: str, subjects: Sequence[tuple[str, Entry]], report: Entry, is_wide: bool) -> list[str]:
    simulated, all_s = words.is_simulated(report), words.all_busy_s(report)
    rows = [[words.shorten(name), *words.decision(subject, simulated, all_s)] for name, subject in subjects]
    return _columns([[heading, *words.DECISION], *rows], "<>>><", is_wide) if rows else []


def _forecasts(report: Entry) -> list[str]:
    rows = [[policy, *forecast, ""] for policy, forecast in words.forecasts(report).items()]
    return _columns([[*words.FORECAST, ""], *rows], "<>>>>") if rows else []


def _evidence(kernels: Sequence[tuple[str, Entry]], simulated: bool, is_wide: bool) -> list[str]:
    rows = [["Kernel", *words.EVIDENCE], *([name, *words.evidence(kernel)] for name, kernel in kernels)]
    lines = _columns([[*row[:3], "|", *row[3:5], "|", *row[5:]] for row in rows], "<>><>><>>", is_wide)
    above = f"Against stock{'':{lines[0].index('|') - 13}}| {words.measured(simulated):^15} |  {words.FIRST_GUESS}"
    return [above, *lines]


def render(report: Entry) -> str:
    simulated, kernels = words.is_simulated(report), words.busiest(report)
    shown, rest = kernels[:MAX_KERNELS], kernels[MAX_KERNELS:]
    is_wide = any(kernel.get("api") == "cuda" for kernel in shown)
    named = list(zip(names.labels(shown, CUDA_NAME if is_wide else words.LONGEST_TEXT), shown, strict=True))
    phases = sorted(enumerate(report.get("phases", ()), 1), key=lambda phase: -phase[1].get("time_s", 0))
    named_phases = [(f"{number}: {phase['name']}", phase) for number, phase in phases[:MAX_PHASES]]
    gpus = Counter(f"{words.shorten(gpu['name'])}, {words.state(gpu)}" for gpu in report["gpus"])
    left_out = []
    if rest:
        share = sum(map(words.busy_s, rest)) / (words.all_busy_s(report) or 1)
        left_out.append(f"{words.count(len(rest), 'more kernel')}, with {words.percent(share)} of the kernels' time")
    if phases[MAX_PHASES:]:
        left_out.append(words.count(len(phases) - MAX_PHASES, "more phase"))
    blocks = [
        _prose([f"clfreq: {words.title(report)}"], 1)
        + [words.shorten(who, WIDTH) for who in [words.who_ran(report)] if who]
        + _prose([f"{number:,} x {gpu}" if number > 1 else gpu for gpu, number in gpus.items()], MAX_LINES),
        _columns(words.headline(report), "<<<"),
        _forecasts(report),
        _prose(words.caveats(report), MAX_LINES),
        _decisions("Kernel", named, report, is_wide) or ["No kernel was launched."],
        _decisions("Phase", named_phases, report, is_wide),
        _evidence(named, simulated, is_wide) if shown else [],
        _prose([f"Only in the JSON: {'; '.join(left_out)}."] if left_out else [], 1),
        _prose([f"Note: {words.shorten(note)}" for note in report.get("notes", ())], MAX_LINES),
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block)
