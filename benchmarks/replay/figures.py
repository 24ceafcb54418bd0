"""Sums up the benchmark's results."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean, median
from typing import Any

from virtual.shapes import BASIC_SHAPES, SHAPES

from replay.results import FIRST, POINT, POLICIES, Result
from replay.suite import PEER_GROUPS

ONE_MEMORY_CLOCK = ", GPUs with one memory clock"

Figures = dict[str, Any]
Summarise = Callable[[Sequence[Result]], Figures]


def _groups(results: Sequence[Result], key: Callable[[Result], str], summarise: Summarise) -> dict[str, Figures]:
    return {name: summarise([one for one in results if key(one) == name]) for name in dict.fromkeys(map(key, results))}


def _contender(results: Sequence[Result], name: str, oracle: float) -> Figures:
    savings, slowdowns = zip(*(result.score(name) for result in results), strict=True)
    limit = results[0].request.policy.cap
    if name in results[0].runs:
        over_limit = sum(result.runs[name].is_over_limit for result in results)
    else:
        beyond_grace = [slowdown - result.grace for slowdown, result in zip(slowdowns, results, strict=True)]
        over_limit = sum(limit is not None and slowdown > limit + POINT for slowdown in beyond_grace)
    return {
        "saving": fmean(savings),
        "share": fmean(savings) / oracle if oracle > 0 else None,
        "slowdown": fmean(slowdowns),
        "worst_slowdown": max(slowdowns),
        "least_saving": min(savings),
        "wasted": sum(saving < -POINT for saving in savings),
        "over_cap": over_limit,
    }


def _contenders(results: Sequence[Result]) -> Figures:
    """Those that ran every program."""
    oracle = fmean(result.oracle or 0.0 for result in results)
    names = [name for name in results[0].rivals if all(name in one.rivals for one in results)] + list(results[0].runs)
    return {
        "runs": len(results),
        **{name: _contender(results, name, oracle) for name in names},
        "oracle": {"saving": oracle, "share": 1.0 if oracle > 0 else None},
    }


def savings(results: Sequence[Result]) -> Figures:
    """By policy and contender. ``share`` is of the oracle's mean saving; ``wasted`` and ``over_cap`` count runs."""
    return _groups([one for one in results if one.request in POLICIES], _by_request, _contenders)


def promises(results: Sequence[Result]) -> Figures:
    """How often the limit was broken, energy was wasted, and the report was right, as shares of the runs."""
    runs = [run for result in results for run in result.runs.values()]
    excesses = [run.excess for run in runs if run.excess is not None]
    return {
        "runs": len(runs),
        "saving": fmean(run.saving for run in runs),
        "over_limit": fmean(excess > POINT for excess in excesses) if excesses else None,
        "worst_excess": max(excesses, default=None),
        "wasted": fmean(run.saving < -POINT for run in runs),
        "slowdown_is_right": fmean(run.slowdown_is_right for run in runs),
        "interval_holds": fmean(run.interval_holds for run in runs),
        "both": fmean(run.slowdown_is_right and run.interval_holds for run in runs),
    }


def _against_peer(results: Sequence[Result]) -> Figures:
    """Of one kind of GEEPAFS. A ratio is of the mean savings."""
    runs, peers = [one.runs[FIRST] for one in results], [one.rivals[one.request.name] for one in results]
    saving, peer_saving = fmean(run.saving for run in runs), fmean(peer.saving for peer in peers)
    oracle = fmean(result.oracle or 0.0 for result in results)
    return {
        "runs": len(results),
        "peer_saving": peer_saving,
        "peer_slowdown": fmean(peer.slowdown for peer in peers),
        "saving": saving,
        "slowdown": fmean(run.slowdown for run in runs),
        "ratio": saving / peer_saving if peer_saving > 0 else None,
        "oracle_ratio": oracle / peer_saving if peer_saving > 0 else None,
        "over_cap": sum(run.is_over_limit for run in runs),
    }


def _against_peers(results: Sequence[Result]) -> Figures:
    return _groups(results, _by_request, _against_peer)


def _forecast(results: Sequence[Result]) -> Figures:
    pairs = [(result.forecast, result.runs[FIRST].saving) for result in results if result.forecast]
    return {
        "runs": len(pairs),
        "holds": fmean(forecast.low <= saving <= forecast.high for forecast, saving in pairs),
        "width": median(forecast.high - forecast.low for forecast, _ in pairs),
        "forecast": fmean(forecast.saving for forecast, _ in pairs),
        "saving": fmean(saving for _, saving in pairs),
    }


def _forecasts(results: Sequence[Result]) -> dict[str, Figures]:
    def kind(result: Result) -> str:
        if result.shape not in SHAPES:
            return "CUDA programs"
        return f"kernels, on a GPU with {'a' if result.forecast and result.forecast.is_informed else 'no'} sweep"

    groups = {**_groups(results, kind, _forecast), **_groups(results, lambda one: f"`{one.request.name}`", _forecast)}
    return {**groups, "all": _forecast(results)} if results else {}


def _by_steadiness(result: Result) -> str:
    return next(group for group, names in PEER_GROUPS.items() if result.shape in names)


def _by_request(result: Result) -> str:
    return result.request.name


def _by_shape(result: Result) -> str:
    return result.shape


def _by_source(result: Result) -> str:
    return f"GPUs {'with' if result.has_shares else 'without'} the ten shares"


def _savings_by_switch(results: Sequence[Result]) -> dict[str, Figures]:
    ordered = sorted(results, key=lambda result: result.switch_s)
    return _groups(ordered, lambda result: f"{1e3 * result.switch_s:g} ms switch", savings)


def figures(results: Mapping[str, Sequence[Result]]) -> Figures:
    """From the results by part. What was not run is left out."""
    streams, lookahead = results.get("streams", []), results.get("lookahead", [])
    cuda, peer = results.get("cuda", []), results.get("peer", [])
    compared = [result for result in streams if result.request in POLICIES]
    basic = [result for result in compared if result.shape in BASIC_SHAPES]
    same_knob = [result for result in peer if result.memory_clocks == 1]  # GEEPAFS sets only the core clock
    found = {
        "basic": savings(basic),
        "all": savings(compared),
        "shapes": _groups(compared, _by_shape, savings),
        "switches": _savings_by_switch(compared),
        "gpus": _groups(compared, lambda result: result.gpu, savings),
        "sources": _groups(basic, _by_source, savings),
        "promises": {**_groups(streams, _by_request, promises), "all": promises(streams)} if streams else {},
        "promises_by_shape": _groups(streams, _by_shape, promises),
        "single_launch": savings(results.get("single", [])),
        "peer": {
            **_groups(peer, _by_steadiness, _against_peers),
            **_groups(same_knob, lambda result: _by_steadiness(result) + ONE_MEMORY_CLOCK, _against_peers),
        },
        "peer_by_shape": _groups(peer, _by_shape, _against_peers),
        "peer_by_gpu": _groups(peer, lambda result: f"{_by_steadiness(result)}, {result.gpu}", _against_peers),
        "cuda": savings(cuda),
        "cuda_streams": {**_groups(cuda, _by_shape, savings), **_savings_by_switch(cuda)},
        "cuda_promises": _groups(cuda, _by_request, promises),
        "forecast": _forecasts(results.get("forecast", [])),
        "unlike": _groups(results.get("unlike", []), lambda result: result.gpu, savings),
        "lookahead": {**_savings_by_switch(lookahead), **_groups(lookahead, _by_shape, savings)},
    }
    return {name: some for name, some in found.items() if some}


def _combined(key: str, values: Sequence[Any]) -> Any:
    if not (values := [value for value in values if value is not None]):
        return None
    if isinstance(values[0], dict):
        keys = dict.fromkeys(key for value in values for key in value)
        return {key: _combined(key, [value.get(key) for value in values]) for key in keys}
    if key.startswith(("worst_", "least_")):
        return max(values) if key.startswith("worst_") else min(values)
    return sum(values) if isinstance(values[0], int) else fmean(values)


def over_seeds(by_seed: Mapping[str, Figures]) -> Figures:
    """The mean of each figure. Counts are summed, and extremes are those of any seed."""
    return {**(_combined("", list(by_seed.values())) or {}), "by_seed": dict(by_seed)}
