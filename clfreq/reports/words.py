"""What the table and the page both say. Only the keys that every report has are taken for granted."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Mapping, Sequence
from operator import mul
from statistics import fmean
from typing import Any, NamedTuple

from clfreq.core.clocks import Clocks
from clfreq.core.errors import printable

Entry = dict[str, Any]
Unit = Callable[[float], str]
NONE = "-"
LONGEST_TEXT = 300
KWH_J = 3.6e6
SIMULATED = "SIMULATED GPU: its clocks, power and energy say nothing about real hardware."
TOO_BRIEF = "too brief to switch"
NO_BASIS = "none"  # of a saving, where the clocks were not as they were set, or the sensors disagreed
FIXED = "fixed"  # in place of a policy, under CLFREQ_CLOCKS
FIRST_GUESS = "first guess"  # the model's, from before any reading
FORECAST = ("Forecast for", "Saving", "90% interval", "Energy", "Slowdown")
DECISION = ("Time", "Core/mem MHz", "Saving", "Basis", "Reason")
_FORECAST_ORDER = ("balanced", "fastest", "ed2p", "edp", "greenest")
EVIDENCE = ("Launches", "Time each", "Speed", "Energy", "Speed", "Energy", "Model")


class Figure(NamedTuple):
    label: str
    value: str
    detail: str
    basis: str


class Forecast(NamedTuple):
    saving: str
    interval: str
    energy: str
    slowdown: str


class Decision(NamedTuple):
    time_share: str
    clocks: str
    saving: str
    basis: str
    reason: str


def shorten(text: object, width: int = LONGEST_TEXT) -> str:
    """Printable, and cut in the middle, since generated names tend to differ at the end."""
    shown, tail = printable(text), (width - 2) // 3
    return shown if len(shown) <= width else f"{shown[: width - 2 - tail]}..{shown[-tail:]}"


def count(number: int, noun: str, ending: str = "s") -> str:
    return f"{number:,} {noun}{ending * (number != 1)}"


def _scaled(value: float, units: Sequence[tuple[float, str]]) -> str:
    size, unit = next((pair for pair in units if abs(value) >= 0.9995 * pair[0]), units[-1])
    return f"{value / size:,.0f} {unit}" if abs(value / size) >= 99.5 else f"{value / size:.3g} {unit}"


def joules(energy_j: float) -> str:
    """From a tenth of a kilowatt-hour on, in the units of an electricity bill."""
    if abs(energy_j) >= KWH_J / 10:
        return _scaled(energy_j / KWH_J, [(1e6, "GWh"), (1e3, "MWh"), (1, "kWh")])
    return _scaled(round(energy_j, 2) or 0, [(1e3, "kJ"), (1, "J")])


def seconds(time_s: float) -> str:
    return _scaled(time_s, [(3600, "h"), (1, "s"), (1e-3, "ms"), (1e-6, "us")])


def percent(share: float | None, style: str = ".0f") -> str:
    return NONE if share is None else f"{round(100 * share, int(style[-2])) or 0:{style}}%"


def clocks(pair: Entry | None) -> str:
    return str(Clocks(pair["core_mhz"], pair["mem_mhz"])) if pair else NONE


def is_simulated(report: Entry) -> bool:
    return any(gpu["simulated"] for gpu in report["gpus"])


def measured(simulated: bool) -> str:
    """What a reading is called."""
    return "simulated" if simulated else "measured"


def busy_s(kernel: Entry) -> float:
    time_ms: float = (kernel.get("measured") or {}).get("time_ms") or 0
    return float(time_ms * kernel["launches"] / 1e3)


def all_busy_s(report: Entry) -> float:
    return sum(map(busy_s, report["kernels"]))


def busiest(report: Entry) -> list[Entry]:
    return sorted(report["kernels"], key=lambda kernel: (-busy_s(kernel), -kernel["launches"]))


def title(report: Entry) -> str:
    ranks, kernels = len(report.get("ranks", ())), report["kernels"]
    parts = [
        "fixed clocks" if report["policy"] == FIXED else f"policy {report['policy']}",
        f"mode {report['mode']}",
        *[count(ranks, "rank")] * (ranks > 1),
        count(sum(kernel["launches"] for kernel in kernels), "launch", "es") + f" of {count(len(kernels), 'kernel')}",
        count(report["switches"], "switch", "es"),
    ]
    return shorten(", ".join(parts))


def who_ran(report: Entry) -> str:
    """Empty where the report does not say."""
    user = f" (user {report['user']})" if report.get("user") else ""
    return shorten(shlex.join(report["command"]) + user) if report.get("command") else ""


def used(gpus: Sequence[Entry]) -> Figure:
    if not (read := [gpu for gpu in gpus if gpu["energy_j"] is not None]):
        return Figure("Energy used", "unknown", "no reading from a GPU", "")
    time_s = max(gpu.get("time_s", 0) for gpu in read)
    detail = [f"in {seconds(time_s)}"] if time_s else []
    if len(gpus) > 1:
        detail.append(f"on {len(gpus):,} GPUs" if len(read) == len(gpus) else f"on {len(read):,} of {len(gpus):,} GPUs")
    basis = measured(any(gpu["simulated"] for gpu in read))
    if any(gpu.get("energy_from") == "power" for gpu in read):
        basis += ", from sampled power"
    return Figure("Energy used", joules(sum(gpu["energy_j"] for gpu in read)), " ".join(detail), basis)


def no_saving() -> Entry:
    """A GPU's keys where none can be claimed."""
    return {"saved_j": 0.0, "saved_interval_j": [0.0, 0.0], "slowdown": 0.0, "savings_basis": NO_BASIS}


def _claims_nothing(report: Entry) -> bool:
    return _bases(report) == {NO_BASIS}


def _bases(report: Entry) -> set[str | None]:
    return {gpu.get("savings_basis") for gpu in report["gpus"] if gpu.get("switches", 1)}


def _is_compared(report: Entry) -> bool:
    """Whether the saving rests on measurements, on every GPU whose clocks were changed."""
    return _bases(report) <= {"measured", NO_BASIS}


def _share_saved(gpus: Sequence[Entry]) -> Figure:
    """Without a reading of energy, there is at most a prediction."""
    if not (savings := [gpu["saving"] for gpu in gpus if "saving" in gpu]):
        return Figure("Energy saved", "unknown", "no reading from a GPU", "")
    share = fmean(saving["share"] for saving in savings)
    low, high = (fmean(saving["interval"][end] for saving in savings) for end in (0, 1))
    return Figure("Energy saved", percent(share), f"{percent(low)} to {percent(high)}", "predicted")


def forecasts(report: Entry) -> dict[str, Forecast]:
    """By policy, over the GPUs that have one. Their errors are added up, as if all were wrong in the same way."""
    gpus = [gpu for gpu in report["gpus"] if gpu.get("forecast")]
    used_j = sum(gpu["energy_j"] or 0 for gpu in gpus)
    weights = [(gpu["energy_j"] or 0) / used_j if used_j else 1 / len(gpus) for gpu in gpus]
    found = {}
    for policy in (policy for policy in _FORECAST_ORDER if gpus and all(policy in gpu["forecast"] for gpu in gpus)):
        rows = [(one["saving"], *one["interval"], one["slowdown"]) for one in (gpu["forecast"][policy] for gpu in gpus)]
        saving, low, high, slowdown = (sum(map(mul, weights, column)) for column in zip(*rows, strict=True))
        energy = joules(saving * used_j) if used_j else NONE
        found[policy] = Forecast(
            percent(saving), f"{percent(low)} to {percent(high)}", energy, percent(slowdown, ".1f")
        )
    return found


def _forecast_figures(expected: Mapping[str, Forecast], policy: str) -> list[Figure]:
    policy = policy if policy in expected else next(iter(expected))
    saving, interval, energy, slowdown = expected[policy]
    value = saving if energy == NONE else f"{energy}, {saving}"
    return [
        Figure("Would save", value, f"{interval}, under {policy}", "predicted"),
        Figure("Would slow by", slowdown, "", "predicted"),
    ]


def headline(report: Entry) -> list[Figure]:
    """Energy used, energy saved and slowdown; or, where nothing was set, what those would be."""
    energy, gpus = used(report["gpus"]), [gpu for gpu in report["gpus"] if "saved_j" in gpu]
    if not report["switches"] and (expected := forecasts(report)):
        return [energy, *_forecast_figures(expected, report["policy"])]
    if not report["switches"] or not gpus:
        value, why = ("unknown", "not in this report") if report["switches"] else ("none", "no clock was changed")
        return [energy, Figure("Energy saved", value, why, ""), Figure("Slowdown", value, "", "")]
    if _claims_nothing(report):
        return [energy, Figure("Energy saved", "unknown", "see the notes", ""), Figure("Slowdown", "unknown", "", "")]
    basis = f"estimated from {'simulated readings' if is_simulated(report) else 'measurements'}"
    if not _is_compared(report):
        basis = "predicted"
    cap = report.get("max_slowdown")
    limit = ["of the slowest GPU"] * (len(gpus) > 1) + ([] if cap is None else [f"limit {100 * cap:g}%"])
    slowdown = Figure("Slowdown", percent(max(gpu.get("slowdown", 0) for gpu in gpus), ".1f"), ", ".join(limit), basis)
    if not (used_j := sum(gpu["energy_j"] or 0 for gpu in gpus)):
        return [energy, _share_saved(gpus), slowdown]
    saved_j = sum(gpu["saved_j"] for gpu in gpus)
    low_j, high_j = (sum(gpu.get("saved_interval_j", [gpu["saved_j"]] * 2)[end] for gpu in gpus) for end in (0, 1))
    share = f", {percent(saved_j / (used_j + saved_j))}" if used_j + saved_j > 0 else ""
    interval = f"{joules(low_j)} to {joules(high_j)}"
    return [energy, Figure("Energy saved", joules(saved_j) + share, interval, basis), slowdown]


def caveats(report: Entry) -> list[str]:
    lines = []
    if is_simulated(report):
        lines.append(SIMULATED)
    if _claims_nothing(report):
        return lines
    if forecast := sum(bool(gpu.get("forecast")) for gpu in report["gpus"]):
        which = f", for {forecast:,} of the {len(report['gpus']):,} GPUs" * (forecast < len(report["gpus"]))
        lines.append(f"The forecast is the model's, from a run at stock{which}. To measure it, use clfreq compare.")
    if report["switches"]:
        how = "set against stretches at stock in this same run"
        if not _is_compared(report):
            how = "estimates against a run at stock that did not happen"
        lines.append(f"Saving and slowdown are {how}; ranges are 90% intervals. To measure them, use clfreq compare.")
        if any(kernel.get("reason", "").startswith(TOO_BRIEF) for kernel in report["kernels"]):
            lines.append(f"What was {TOO_BRIEF} ran at stock: its clocks and saving are what the policy would choose.")
    elif any(kernel.get("choice") for kernel in report["kernels"]):
        lines.append("Everything ran at stock: the clocks and savings below are what the policy would choose.")
    return lines


def state(gpu: Entry) -> str:
    if not gpu.get("restored", True):
        return "NOT RESTORED: run `clfreq reset`"
    why_not = f": {gpu['why_not']}" if gpu.get("why_not") else ""
    return "controlled" if gpu["controlled"] else shorten(f"not controlled{why_not}")


def decision(subject: Entry, simulated: bool, all_s: float) -> Decision:
    """Of a kernel or a phase. ``all_s`` is the time of all kernels."""
    time_share = percent(
        min((busy_s(subject) if "launches" in subject else subject["time_s"]) / all_s, 1) if all_s else None
    )
    choice, saving, phase = subject.get("choice"), subject.get("saving"), subject.get("phase")
    reason = subject.get("reason") or ("" if subject.get("analysed", True) else "not analysed")
    reason = shorten(reason if phase is None else f"phase {phase + 1}: {reason}")
    if choice and choice == subject.get("stock"):
        return Decision(time_share, "stock", NONE, "", reason)
    if not saving:
        return Decision(time_share, clocks(choice), NONE, "", reason)
    low, high = (percent(end)[:-1] for end in saving["interval"])
    basis = measured(simulated) if saving["basis"] == "measured" else "predicted"
    return Decision(time_share, clocks(choice), f"{percent(saving['share'])} ({low} to {high})", basis, reason)


def evidence(kernel: Entry) -> list[str]:
    """The columns of ``EVIDENCE``: four readings, then the model's first guess."""
    seen, predicted = kernel.get("measured") or {}, kernel.get("predicted") or {}
    time_each = seconds(seen["time_ms"] / 1e3) if seen.get("time_ms") else NONE
    ratios = [percent(source.get(name)) for source in (seen, predicted) for name in ("speedup", "energy")]
    return [f"{kernel['launches']:,}", time_each, *ratios, shorten(predicted.get("basis", NONE), 12)]


def guessed_bounds(guesses: Mapping[str, float | None]) -> str:
    """No value means that no launch was given."""
    if None in guesses.values():
        return f"Guessed loop bounds: with no launch each loop counts once, but they depend on {', '.join(guesses)}"
    return "Guessed loop bounds: " + ", ".join(f"{name} = {value:.15g}" for name, value in guesses.items())
