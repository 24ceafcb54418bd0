"""The tables of docs/replay.md, as Markdown."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from replay.figures import ONE_MEMORY_CLOCK, Figures
from replay.results import FIRST, GEEPAFS, POLICIES, RUNS
from replay.suite import LOOKAHEADS, PEER_GROUPS

Rows = list[list[str]]  # the first is the heading

LABELS = {
    "paper": "Paper's model at every launch",
    "single clock": "Best single clock for all programs",
    "geepafs": "GEEPAFS's method",
    "geepafs, exact": "GEEPAFS's method, exact readings",
    "fixed": "Best fixed clock, in hindsight",
    "first run": "clfreq, first run",
    "second run": "clfreq, second run",
    "oracle": "Oracle",
}
NAMES = [request.name for request in POLICIES]
REQUESTS = {
    "greenest": "`greenest`",
    "balanced, 2%": "`balanced`, 2%",
    "balanced": "`balanced`, 5%",
    "balanced, 15%": "`balanced`, 15%",
    "balanced, on the GPU": "5% on the GPU's work",
}
READINGS = {name: "exact" if is_exact else "NVML's" for name, is_exact in GEEPAFS.items()}


def percent(value: float | None, digits: int = 1) -> str:
    return "" if value is None else f"{value:.{digits}%}".replace("-", "−")


def _times(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}×".replace("-", "−")


def _for_each_policy(first: str, *others: str) -> list[str]:
    return [column for policy in NAMES for column in (f"`{policy}`: {first}", *others)]


def _savings(summary: Figures) -> Rows:
    rows = [["", *_for_each_policy("saving", "of the oracle's", "slowdown"), "over the limit"]]
    for name in (name for name in LABELS if name in summary["balanced"]):
        cells = []
        for one in (summary[policy][name] for policy in NAMES):
            cells += [percent(one["saving"]), percent(one["share"], 0), percent(one.get("slowdown"))]
        over = summary["balanced"][name].get("over_cap")
        rows.append([LABELS[name], *cells, "" if over is None else percent(over / summary["balanced"]["runs"])])
    return rows


def _promises(groups: Mapping[str, Figures]) -> Rows:
    rows = [["Policy", "Runs", "Over the limit by more than a point", "Over 1% more energy than stock"]]
    rows[0] += ["Reported slowdown within a point", "The saving's 90% interval holds"]
    for label, one in ((label, groups[name]) for name, label in REQUESTS.items() if name in groups):
        faults = percent(one["over_limit"]), percent(one["wasted"])
        reports = percent(one["slowdown_is_right"], 0), percent(one["interval_holds"], 0)
        rows.append([label, f"{one['runs']:,}", *faults, *reports])
    return rows


def _shapes(figures: Figures) -> Rows:
    rows = [["Stream", *_for_each_policy("fixed clock", "first run", "second"), "Report"]]
    switches = {f"all, {label}": summary for label, summary in figures["switches"].items()}
    for label, summary in {**figures["shapes"], **switches}.items():
        shares = [percent(summary[policy][name]["share"], 0) for policy in NAMES for name in ("fixed", *RUNS)]
        rows.append([label, *shares, percent(_at(figures, "promises_by_shape", label, "slowdown_is_right"), 0)])
    return rows


def peer(groups: Mapping[str, Figures]) -> Rows:
    rows = [["Programs", "Readings", "Runs", "GEEPAFS: saving", "slowdown", "clfreq: saving", "slowdown"]]
    rows[0] += ["over the limit", "Ratio of savings", "the oracle's"]
    for label, by_readings in groups.items():
        for name, one in by_readings.items():
            means = [percent(one[key]) for key in ("peer_saving", "peer_slowdown", "saving", "slowdown")]
            over, ratios = percent(one["over_cap"] / one["runs"]), map(_times, (one["ratio"], one["oracle_ratio"]))
            rows.append([label, READINGS[name], f"{one['runs']:,}", *means, over, *ratios])
    return rows


def _lookaheads(groups: Mapping[str, Figures]) -> Rows:
    rows = [["Policy", "Switch", *(f"`{name}`" for name in LOOKAHEADS)]]
    for policy in NAMES:
        for label in (label for label in groups if label.endswith(" switch")):
            runs = [groups[label][policy][name] for name in LOOKAHEADS]
            cells = [f"{percent(one['saving'], 2)}, {percent(one['slowdown'])}" for one in runs]
            rows.append([f"`{policy}`", label.removesuffix(" switch"), *cells])
    return rows


def _cuda(figures: Figures) -> Rows:
    rows = [["Stream", *_for_each_policy("the oracle saves", "share, first run", "second")]]
    streams = {label: one for label, one in figures["cuda_streams"].items() if not label.endswith(" switch")}
    for label, summary in {**streams, "all": figures["cuda"]}.items():
        cells = []
        for one in (summary[policy] for policy in NAMES):
            cells += [percent(one["oracle"]["saving"]), *(percent(one[run]["share"], 0) for run in RUNS)]
        rows.append([label, *cells])
    return rows


def unlike(groups: Mapping[str, Figures]) -> Rows:
    rows = [["GPU", *_for_each_policy("the oracle saves", "first run", "second")]]
    rows[0] += ["Runs", "Over 1% more energy", "Over the limit"]
    for label, summary in groups.items():
        cells = [percent(summary[policy][name]["saving"]) for policy in NAMES for name in ("oracle", *RUNS)]
        faults = [sum(summary[one][run][key] for one in NAMES for run in RUNS) for key in ("wasted", "over_cap")]
        rows.append([label, *cells, *map(str, (len(RUNS) * sum(summary[one]["runs"] for one in NAMES), *faults))])
    return rows


def forecasts(groups: Mapping[str, Figures]) -> Rows:
    rows = [["Jobs", "Runs", "The interval holds", "Its median width, in points", "Mean forecast", "Mean saving"]]
    for label, one in groups.items():
        means = percent(one["forecast"]), percent(one["saving"])
        rows.append([label, f"{one['runs']:,}", percent(one["holds"], 0), f"{100 * one['width']:.1f}", *means])
    return rows


def _at(figures: Figures, *keys: str) -> Any:
    """None where it was not run."""
    found: Any = figures
    for key in keys:
        found = None if found is None else found.get(key)
    return found


def _headlines(figures: Figures) -> Iterator[tuple[str, Sequence[str]]]:
    """Each with the keys that lead to it."""
    groups = {"all": "", "basic": ", basic shapes"}
    if figures.get("all") == figures.get("basic"):
        del groups["all"]
    for group, words in groups.items():
        for policy in NAMES:
            for name in ("fixed", *RUNS):
                contender = "best fixed clock" if name == "fixed" else name
                yield f"Of the oracle's: `{policy}`, {contender}{words}", (group, policy, name, "share")
    for run in RUNS:
        yield f"Of the oracle's: `balanced` at barriers, {run}", ("shapes", "barriers", "balanced", run, "share")
    yield f"Worst slowdown at barriers, {FIRST}", ("shapes", "barriers", "balanced", FIRST, "worst_slowdown")
    yield "Runs over the limit of 5%", ("promises", "balanced", "over_limit")
    for group in (*PEER_GROUPS, *(name + ONE_MEMORY_CLOCK for name in PEER_GROUPS)):
        for name, readings in READINGS.items():
            yield f"Against GEEPAFS with {readings} readings, {group}", ("peer", group, name, "ratio")


def seeds(figures: Figures) -> Rows:
    """The main figures, and how far they vary with the seed."""
    by_seed = figures.get("by_seed", {})
    rows = [[f"Seeds {', '.join(by_seed)}", "Over all", "Least", "Most"]]
    for label, keys in _headlines(figures):
        if values := [value for one in by_seed.values() if (value := _at(one, *keys)) is not None]:
            written = _times if keys[-1] == "ratio" else percent
            rows.append([label, written(_at(figures, *keys)), written(min(values)), written(max(values))])
    return rows


def _tables(figures: Figures) -> Iterator[tuple[str, Rows]]:
    for key, title in (("all", "Savings"), ("basic", "Savings, basic shapes"), ("single_launch", "Single launches")):
        if key in figures:
            yield title, _savings(figures[key])
    if "peer" in figures:
        yield "Against GEEPAFS", peer(figures["peer"])
    if "promises" in figures:
        yield "The limit and the report", _promises(figures["promises"])
    if "shapes" in figures:
        yield "By shape", _shapes(figures)
    if "lookahead" in figures:
        yield "Look-ahead", _lookaheads(figures["lookahead"])
    if "cuda" in figures:
        yield "CUDA programs", _cuda(figures)
        yield "CUDA programs, savings", _savings(figures["cuda"])
        yield "CUDA programs, the limit and the report", _promises(figures["cuda_promises"])
    if "unlike" in figures:
        yield "Unlike GPUs", unlike(figures["unlike"])
    if "forecast" in figures:
        yield "The forecast", forecasts(figures["forecast"])
    if len(rows := seeds(figures)) > 1:
        yield "By seed", rows


def markdown(figures: Figures) -> str:
    sections = []
    for title, (heading, *rows) in _tables(figures):
        lines = [f"| {' | '.join(row)} |" for row in (heading, *rows)]
        lines.insert(1, "|---|" + "--:|" * (len(heading) - 1))
        sections.append(f"## {title}\n\n" + "\n".join(lines))
    return "\n\n".join(sections)
