"""The report as one HTML file that needs no network."""

from __future__ import annotations

import html
import json
from collections.abc import Iterable, Iterator, Sequence

from clfreq.reports import figures, frame, names, words
from clfreq.reports.words import Entry

MAX_TIMELINES, MAX_PLOTS, MAX_ROWS, MAX_NOTES = 8, 100, 200, 50
NOTEBOOK_ROWS = 20
LONGEST_NAME, LONGEST_TITLE = 100, 1000
Named = Sequence[tuple[str, Entry]]


class Markup(str):
    """Text that is already HTML. Any other is escaped as it goes into a tag."""


def _tag(name: str, *children: str) -> Markup:
    """``name`` may end in classes, as in ``p.quiet.small``."""
    element, *classes = name.split(".")
    inner = "".join(child if isinstance(child, Markup) else html.escape(child, quote=False) for child in children)
    attribute = f' class="{" ".join(classes)}"' if classes else ""
    return Markup(f"<{element}{attribute}>{inner}</{element}>")


def _name(entry: Entry) -> str:
    return words.shorten(entry["name"], LONGEST_NAME)


def _kernel_names(kernels: Sequence[Entry]) -> list[Markup]:
    """Pointing at a C++ kernel's name shows more of it."""

    def name(label: str, kernel: Entry) -> Markup:
        shown = html.escape(label, quote=False)
        if not kernel.get("symbol"):
            return Markup(shown)
        return Markup(f'<span title="{html.escape(words.shorten(kernel["name"], LONGEST_TITLE))}">{shown}</span>')

    return list(map(name, names.labels(kernels, LONGEST_NAME), kernels))


def _basis(basis: str) -> str:
    kind = next((word for word in ("simulated", "predicted", "measured") if word in basis), "estimated")
    return _tag(f"span.basis.{kind}", basis) if basis else ""


def _plot(kind: str, label: str, figure: Entry) -> Markup:
    data = html.escape(json.dumps(figure, separators=(",", ":")), quote=False).replace("'", "&#39;")
    return Markup(f"""<div class="{kind}" role="img" aria-label="{label}" data-figure='{data}'></div>""")


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]], numbers: range, total: int) -> Markup:
    def row(cell: str, texts: Sequence[str]) -> Markup:
        return _tag("tr", *(_tag(cell + ".number" * (i in numbers), text) for i, text in enumerate(texts)))

    rest = _tag("p.quiet.small", f"{total - MAX_ROWS:,} more are only in the JSON.") if total > MAX_ROWS else ""
    return _tag("div.card.wide.scrolls", _tag("table", row("th", heads), *(row("td", texts) for texts in rows)), rest)


def _forecasts(report: Entry) -> Iterator[Markup]:
    if rows := [[policy, *forecast] for policy, forecast in words.forecasts(report).items()]:
        yield _table(words.FORECAST, rows, range(1, 5), len(rows))


def _headline(report: Entry) -> Iterator[Markup]:
    yield _tag("h1", "clfreq report")
    yield _tag("p.quiet", words.title(report))
    if who := words.who_ran(report):
        yield _tag("p.quiet.small", _tag("code", who))
    caveats = words.caveats(report)
    if words.SIMULATED in caveats:
        yield _tag("p.warning", words.SIMULATED)
    cards = [
        _tag("div.card", _tag("div.quiet", label), _tag("div.value", value), _tag("div", detail), _basis(basis))
        for label, value, detail, basis in words.headline(report)
    ]
    yield _tag("div.cards", *cards)
    yield from _forecasts(report)
    yield from (_tag("p.quiet.small", line) for line in caveats if line != words.SIMULATED)
    yield from (_tag("p.warning", words.shorten(note)) for note in report.get("notes", [])[:MAX_NOTES])


def _timelines(report: Entry) -> Iterator[Markup]:
    drawn = [gpu for gpu in report["gpus"] if gpu.get("timeline")][:MAX_TIMELINES]
    if drawn:
        yield _tag("h2", "Clocks, power and phases")
    if 0 < len(drawn) < len(report["gpus"]):
        yield _tag("p.quiet.small", f"Of {len(drawn)} of the {len(report['gpus']):,} GPUs.")
    for gpu in drawn:
        which = f" {words.shorten(gpu['uuid'], 40)} " if len(report["gpus"]) > 1 else " "
        heading = _tag("h3", _name(gpu), _tag("span.quiet.small", which), _basis(words.measured(gpu["simulated"])))
        yield _tag("div.card.wide", heading, _plot("timeline", "Clocks and power over time", figures.timeline(gpu)))


def _card(name: str, kernel: Entry, simulated: bool, all_s: float) -> Markup:
    time_share, clocks, saving, basis, reason = words.decision(kernel, simulated, all_s)
    choice = "Stock clocks" if clocks == "stock" else f"{clocks} MHz" + f" saves {saving}" * bool(basis)
    shares = sorted((kernel.get("features") or {}).items(), key=lambda share: -share[1])
    mix = ", ".join(f"{words.shorten(part, 12)} {words.percent(share)}" for part, share in shares[:3] if share)
    guesses = kernel.get("guessed_bounds")
    return _tag(
        "div.card",
        _tag("h3", name, " ", _basis(basis)),
        _tag("div", choice),
        _tag("div.quiet.small", reason if time_share == words.NONE else f"{time_share} of the time; {reason}"),
        _plot("pareto", "Energy against speed for each pair of clocks", figures.pareto(kernel, simulated)),
        _tag("div.quiet.small", mix or "not analysed"),
        *([_tag("div.quiet.small", words.shorten(words.guessed_bounds(guesses), 120))] if guesses else []),
    )


def _paretos(report: Entry, kernels: Named) -> Iterator[Markup]:
    simulated, all_s, total = words.is_simulated(report), words.all_busy_s(report), len(report["kernels"])
    if not (drawn := [(name, kernel) for name, kernel in kernels if kernel.get("curve")][:MAX_PLOTS]):
        return
    yield _tag("h2", "Each kernel's choice" if len(drawn) == total else f"The {len(drawn)} busiest kernels")
    key = [
        ("faint", "●", "predicted"),
        ("model", "●", "Pareto set"),
        ("ink", "■", "stock"),
        ("choice", "◯", "choice"),
        ("reading", "◆", f"{words.measured(simulated)} at the choice"),
    ]
    marks = (_tag("span", Markup(f'<b style="color:var(--{ink})">{mark}</b> '), text) for ink, mark, text in key)
    yield _tag("p.key.small", *(part for mark in marks for part in (mark, " ")))
    yield _tag("div.cards", *(_card(name, kernel, simulated, all_s) for name, kernel in drawn))


def _decisions(heading: str, subjects: Named, report: Entry, total: int) -> Markup:
    simulated, all_s = words.is_simulated(report), words.all_busy_s(report)
    decided = ((name, words.decision(subject, simulated, all_s)) for name, subject in subjects[:MAX_ROWS])
    rows = ([name, one.time_share, one.clocks, one.saving, _basis(one.basis), one.reason] for name, one in decided)
    return _table([heading, *words.DECISION], rows, range(1, 4), total)


def _tables(report: Entry, kernels: Named, simulated: bool) -> Iterator[Markup]:
    yield _tag("h2", "Decisions" if kernels else "No kernel was launched")
    if kernels:
        yield _decisions("Kernel", kernels, report, len(report["kernels"]))
    if phases := [(f"{number}: {_name(phase)}", phase) for number, phase in enumerate(report.get("phases", ()), 1)]:
        yield _decisions("Phase", sorted(phases, key=lambda phase: -phase[1]["time_s"]), report, len(phases))
    if kernels:
        yield _tag("h2", "Readings and the model's first guesses, against stock")
        bases = ["", "", *[words.measured(simulated)] * 2, *[words.FIRST_GUESS] * 2, ""]
        heads = [_tag("span", head, " ", _basis(basis)) for head, basis in zip(words.EVIDENCE, bases, strict=True)]
        rows = ([name, *words.evidence(kernel)] for name, kernel in kernels[:MAX_ROWS])
        yield _table(["Kernel", *heads], rows, range(1, 8), len(report["kernels"]))
    if gpus := report["gpus"]:
        yield _tag("h2", "GPUs")
        columns = ["GPU", "UUID", "State", "Energy used", "Basis"]
        yield _table(columns, map(_gpu_row, gpus[:MAX_ROWS]), range(3, 4), len(gpus))


def _gpu_row(gpu: Entry) -> list[str]:
    used = words.used([gpu])
    return [_name(gpu), words.shorten(gpu["uuid"], 40), words.state(gpu), used.value, _basis(used.basis)]


def fragment(report: Entry) -> str:
    """For a notebook, which brings its own style and may run no script."""
    shown = words.busiest(report)[:NOTEBOOK_ROWS]
    headline = (
        _tag("tr", _tag("th", label), *(_tag("td", cell) for cell in rest)) for label, *rest in words.headline(report)
    )
    rest = len(report["kernels"]) - len(shown)
    lines = [*words.caveats(report), *map(words.shorten, report.get("notes", [])[:MAX_NOTES])]
    return _tag(
        "div.tex2jax_ignore.mathjax_ignore",  # a dollar sign in a name is no formula
        _tag("p", _tag("b", "clfreq: "), words.title(report)),
        *(_tag("p", f"{_name(gpu)}, {words.state(gpu)}") for gpu in report["gpus"][:MAX_TIMELINES]),
        _tag("table", *headline),
        *_forecasts(report),
        _decisions("Kernel", list(zip(_kernel_names(shown), shown, strict=True)), report, len(shown)) if shown else "",
        *(_tag("p", _tag("small", line)) for line in [*[words.count(rest, "more kernel")] * bool(rest), *lines]),
    )


def render(report: Entry) -> str:
    busiest, simulated = words.busiest(report), words.is_simulated(report)
    plotted = [kernel for kernel in busiest[MAX_ROWS:] if kernel.get("curve")][:MAX_PLOTS]
    shown = busiest[:MAX_ROWS] + plotted
    kernels = list(zip(_kernel_names(shown), shown, strict=True))
    parts = [
        _headline(report),
        _timelines(report),
        _paretos(report, kernels),
        _tables(report, kernels, simulated),
    ]
    return frame.around("\n".join(markup for part in parts for markup in part))
