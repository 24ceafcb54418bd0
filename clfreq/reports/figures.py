"""The page's plots, as the JSON that plotly.js draws."""

from __future__ import annotations

import html
from collections import Counter
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import Any

from clfreq.core.clocks import Clocks
from clfreq.reports import words
from clfreq.reports.words import Entry

MAX_SAMPLES, MAX_POINTS = 2001, 96
INK, FAINT, GRID, MODEL, CHOICE, READING = "#1c2530", "#aab4c0", "#e9edf1", "#2f6fd0", "#e2620e", "#0b8a5f"
PHASE_COLOURS = ("#7b61c4", "#e0a526", "#3aa6b9", "#c9547d", "#7fa33a", "#8a6a4f")


def _thin(rows: Sequence[Any], limit: int) -> Sequence[Any]:
    return rows[:: -(-len(rows) // limit)]


def _axis(title: str, **more: object) -> Entry:
    return {"title": {"text": title, "standoff": 6}, "gridcolor": GRID, "zeroline": False, "automargin": True, **more}


def _figure(data: list[Entry], **layout: object) -> Entry:
    font = {"family": "system-ui, sans-serif", "size": 12, "color": INK}
    return {"data": data, "layout": {"font": font, "margin": {"l": 52, "r": 12, "t": 8, "b": 40}, **layout}}


def _bars(samples: Sequence[Any]) -> list[Entry]:
    """What the clocks were for. Those that ran longest get a colour of their own."""
    firsts = [next(run) for _, run in groupby(samples, key=lambda sample: sample[4])]
    spans = [(first[4], first[0], after[0] - first[0]) for first, after in pairwise([*firsts, samples[-1]]) if first[4]]
    totals: Counter[str] = Counter()
    for label, _, length_s in spans:
        totals[label] += length_s
    colours = dict(zip((label for label, _ in totals.most_common()), PHASE_COLOURS, strict=False))
    bars = []
    for shown, colour in [*colours.items(), (None, FAINT)]:
        if own := [span for span in spans if (span[0] if span[0] in colours else None) == shown]:
            name = html.escape(words.shorten(shown or "others", 40), quote=False)  # plotly reads tags in text
            where = {"base": [span[1] for span in own], "x": [round(span[2], 3) for span in own], "y": [0] * len(own)}
            look = {"marker": {"color": colour, "line": {"width": 0}}, "hoverinfo": "name", "width": 1}
            bars.append({"type": "bar", "orientation": "h", "yaxis": "y3", "name": name, **where, **look})
    return bars


def timeline(gpu: Entry) -> Entry:
    samples = _thin(gpu["timeline"], MAX_SAMPLES)
    times_s, cores, memories, powers, _ = zip(*samples, strict=True)

    def line(name: str, values: Sequence[object], colour: str, dash: str = "solid", **more: object) -> Entry:
        look = {"color": colour, "width": 1.6, "shape": "hv", "dash": dash}
        return {"name": name, "x": times_s, "y": values, "mode": "lines", "line": look, **more}

    data = [line("core clock", cores, INK)]
    if len(set(memories)) > 1:
        data.append(line("memory clock", memories, MODEL))
    if stock := gpu.get("stock"):
        data.insert(0, line("stock", [stock["core_mhz"]] * 2, FAINT, "dash", x=[0, times_s[-1]]))
    top_mhz = max(mhz or 1 for trace in data for mhz in trace["y"])
    watts = [power and round(power, 1) for power in powers]
    data.append(line("power", watts, READING, yaxis="y2", fill="tozeroy", fillcolor=READING + "1f"))
    return _figure(
        data + _bars(samples),
        barmode="overlay",
        hovermode="x",
        hoverlabel={"namelength": -1},
        legend={"orientation": "h", "x": 0, "y": 1.01, "yanchor": "bottom", "traceorder": "normal"},
        xaxis=_axis("seconds", anchor="y3", range=[0, times_s[-1]]),
        yaxis=_axis("clock, MHz", domain=[0.54, 1], range=[0, 1.08 * top_mhz], fixedrange=True),
        yaxis2=_axis("power, W", domain=[0.13, 0.48], rangemode="tozero", fixedrange=True),
        yaxis3=_axis("", domain=[0, 0.07], tickvals=[0], ticktext=["phase"], showgrid=False, fixedrange=True),
    )


def pareto(kernel: Entry, simulated: bool) -> Entry:
    def trace(name: str, rows: Sequence[Any], marker: Entry, **more: object) -> Entry:
        x, y, text = [row[2] for row in rows], [row[3] for row in rows], [f"{Clocks(*row[:2])} MHz" for row in rows]
        hover = "%{text}<br>speed %{x:.1%}, energy %{y:.1%}"
        look = {"mode": "markers", "marker": marker, "hovertemplate": hover}
        return {"name": name, "x": x, "y": y, "text": text, **look, **more}

    choice, stock = (kernel.get(key) or {"core_mhz": "?", "mem_mhz": "?"} for key in ("choice", "stock"))
    pair, seen = [choice["core_mhz"], choice["mem_mhz"]], kernel.get("measured") or {}
    points, chosen = _thin(kernel["curve"], MAX_POINTS), [row for row in kernel["curve"] if list(row[:2]) == pair][:1]
    front = sorted((row for row in points if row[4]), key=lambda row: row[2])
    read = [[*pair, seen["speedup"], seen["energy"]]] if "speedup" in seen and "energy" in seen else []
    data = [
        trace("predicted", points, {"color": FAINT, "size": 5}),
        trace("Pareto set", front, {"color": MODEL, "size": 5}, mode="lines+markers", line={"width": 1.6}),
        trace("stock", [[stock["core_mhz"], stock["mem_mhz"], 1, 1]], {"color": INK, "size": 9, "symbol": "square"}),
        trace("choice", chosen, {"color": CHOICE, "size": 17, "symbol": "circle-open", "line": {"width": 3}}),
        trace(words.measured(simulated), read, {"color": READING, "size": 10, "symbol": "diamond"}),
    ]
    # Very low clocks can use several times the energy, which would flatten the part that matters.
    top = max([1.3, *(row[3] for row in [*chosen, *read])])
    in_view = [[0, 0, 1, 1], *chosen, *read, *(row for row in points if row[3] <= top)]
    x, y = ([min(row[i] for row in in_view) - 0.05, max(row[i] for row in in_view) + 0.05] for i in (2, 3))
    return _figure(
        data,
        showlegend=False,
        hovermode="closest",
        xaxis=_axis("speed against stock", tickformat=".0%", range=x),
        yaxis=_axis("energy against stock", tickformat=".0%", range=y),
    )
