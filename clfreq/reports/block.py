"""The report of one stretch of a job, from the whole job's and its running totals at the stretch's two ends.

The governor makes those *marks*. This runs in the application's process, so it uses the standard library alone.
"""

from __future__ import annotations

from clfreq.reports.words import Entry

_SETTINGS = ("policy", "max_slowdown", "mode", "switch")
NO_MARK: Entry = {"gpus": {}, "kernels": [], "phases": {}}  # of a job that has not begun
_NO_TOTALS: Entry = {
    **dict.fromkeys(("time_s", "working_s", "switches", "energy_j", "saved_j", "slowdown"), 0),
    "saved_interval_j": [0, 0],
}


def _lost_s(totals: Entry) -> float:
    return float(totals["working_s"] * totals["slowdown"] / (1 + totals["slowdown"]))


def _forecast(before: Entry, after: Entry) -> Entry:
    """Each figure is a mean over the job so far, of which the stretch is the last part."""
    weight = "energy_j" if before["energy_j"] is not None and after["energy_j"] else "time_s"
    earlier = before[weight] / max(after[weight] - before[weight], 1e-9)

    def own(then: float, now: float) -> float:
        return min(max(now + earlier * (now - then), min(now, 0)), 1)

    forecasts = {}
    for policy, now in after["forecast"].items():
        then = before.get("forecast", {}).get(policy, {"saving": 0, "interval": [0, 0], "slowdown": 0})
        low, saving, high = sorted([own(then["saving"], now["saving"]), *map(own, then["interval"], now["interval"])])
        forecasts[policy] = {"saving": saving, "interval": [low, high], "slowdown": now["slowdown"]}
    return forecasts


def _savings(before: Entry, after: Entry) -> Entry:
    saved_j, lost_s = after["saved_j"] - before["saved_j"], max(_lost_s(after) - _lost_s(before), 0)
    doubts_j = [totals["saved_interval_j"][1] - totals["saved_j"] for totals in (before, after)]
    working_s = after["working_s"] - before["working_s"]
    # Better measurements narrow the earlier doubt too, so the stretch keeps at least its share of the whole.
    doubt_j = max(doubts_j[1] - doubts_j[0], doubts_j[1] * working_s / (after["working_s"] or 1))
    return {
        "saved_j": saved_j,
        "saved_interval_j": [saved_j - doubt_j, saved_j + doubt_j],
        "slowdown": lost_s / max(working_s - lost_s, working_s / 100, 1e-9),
    }


def _gpu(gpu: Entry, before: Entry, after: Entry) -> Entry:
    from_s, until_s = before["time_s"], after["time_s"]
    is_read = None not in (before["energy_j"], after["energy_j"])
    energy_j = after["energy_j"] - before["energy_j"] if is_read else None
    own = {key: value for key, value in gpu.items() if key not in ("forecast", "saving")} | after
    own |= {
        "began_unix_s": after["began_unix_s"] + from_s,
        "time_s": until_s - from_s,
        "energy_j": energy_j,
        "counter_j": [after["counter_j"][1] - energy_j, after["counter_j"][1]]
        if is_read and after["counter_j"]
        else None,
        "switches": after["switches"] - before["switches"],
        "timeline": [[round(at_s - from_s, 3), *rest] for at_s, *rest in gpu["timeline"] if from_s <= at_s <= until_s],
        **_savings(before, after),
    }
    if "forecast" in after:
        own["forecast"] = _forecast(before, after)
    del own["working_s"]
    return own


def _kernels(job: Entry, before: Entry, after: Entry) -> list[Entry]:
    """A program that was still being analysed at a mark has had another digest since."""
    digests, found = job["mark"]["digests"], []
    gains: dict[tuple[str, str], list[float]] = {}
    for sign, mark in ((-1, before), (1, after)):
        for program, name, *amounts in mark["kernels"]:
            gain = gains.setdefault((digests.get(program, program), name), [0, 0, 0])
            gain[:] = [total + sign * amount for total, amount in zip(gain, amounts, strict=True)]
    for kernel in job["kernels"]:
        launches, timed, busy_s = gains.get((kernel["program"], kernel["symbol"] or kernel["name"]), (0, 0, 0))
        if launches > 0:
            busy_s = busy_s if busy_s > 0 else launches * (kernel["measured"] or {}).get("time_ms", 0) / 1e3
            times = {"time_ms": 1e3 * busy_s / launches, "timed_launches": timed} if busy_s else {}
            measured = kernel["measured"] and kernel["measured"] | times
            found.append(kernel | {"launches": launches, "measured": measured, "time_share": busy_s})
    all_s = sum(kernel["time_share"] for kernel in found) or 1
    return [kernel | {"time_share": kernel["time_share"] / all_s} for kernel in found]


def between(job: Entry, before: Entry, after: Entry) -> Entry:
    """``job`` is a report with a mark of its own. Decisions and their evidence stay those of the whole job."""
    gpus = [
        _gpu(gpu, before["gpus"].get(gpu["uuid"], _NO_TOTALS), after["gpus"][gpu["uuid"]])
        for gpu in job["gpus"]
        if gpu["uuid"] in after["gpus"]
    ]
    kernels, phases = _kernels(job, before, after), {}
    for place, (key, phase) in enumerate(zip(job["mark"]["phases"], job["phases"], strict=False)):
        then_s, now_s = (mark["phases"].get(key, 0) for mark in (before, after))
        if now_s > then_s:
            phases[place] = phase | {"time_s": now_s - then_s}
    places = {place: new for new, place in enumerate(phases)}
    return {
        **{key: value for key, value in job.items() if key != "mark"},
        **{key: after[key] for key in _SETTINGS if key in after},
        "switches": sum(gpu["switches"] for gpu in gpus),
        "gpus": gpus,
        "kernels": [kernel | {"phase": places.get(kernel["phase"])} for kernel in kernels],
        "phases": list(phases.values()),
    }
