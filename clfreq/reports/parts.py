"""A report, merged or not, taken apart into what each rank ran and which GPUs it used."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from clfreq.reports import reader
from clfreq.reports.words import Entry

OF_EACH_RANK = ("command", "user", "policy", "max_slowdown", "mode")  # which a merge keeps with the rank
_WINDOW_KEYS = tuple(key for key in reader.Window.__annotations__ if key != "rank_index")


class Use(NamedTuple):
    """One rank's use of one GPU."""

    gpu: Entry  # which GPU it is, and no more
    window: Entry  # the time that the rank had it for, and the rank's figures


class Part(NamedTuple):
    """One rank, as a rule. An earlier release's merge does not say whose each window is, so it is all one part."""

    ranks: list[Entry]
    who: Entry  # what they have in common
    uses: list[Use]


def _in_common(ranks: Sequence[Entry]) -> Entry:
    return {key: value for key, value in ranks[0].items() if all(rank.get(key) == value for rank in ranks)}


def _use(gpu: Entry, window: Entry) -> Use:
    identity: Entry = {key: gpu[key] for key in ("uuid", "name", "vendor", "simulated") if key in gpu}
    known = window if "controlled" in window else _state(gpu) | window  # an earlier release's windows lack the state
    return Use(identity, {key: known[key] for key in _WINDOW_KEYS if key in known})


def _state(gpu: Entry) -> Entry:
    return {key: gpu[key] for key in ("controlled", "why_not", "restored") if key in gpu}


def split(report: Entry) -> list[Part]:
    of_job = {"max_slowdown": None} | {key: report[key] for key in OF_EACH_RANK if key in report}
    ranks = [rank | {key: rank.get(key, value) for key, value in of_job.items()} for rank in report.get("ranks", ())]
    uses: dict[int | None, list[Use]] = defaultdict(list)
    for gpu in report["gpus"]:
        for window in reader.windows(gpu):
            uses[window.get("rank_index")].append(_use(gpu, window))
    unassigned = uses.pop(None, [])
    if ranks and not unassigned:
        return [Part([rank], rank, uses[index]) for index, rank in enumerate(ranks)]
    others = [rank for index, rank in enumerate(ranks) if index not in uses]
    parts = [Part([ranks[index]], ranks[index], own) for index, own in uses.items() if index is not None]
    return [*parts, Part(others, _in_common(others) if others else of_job, unassigned)]
